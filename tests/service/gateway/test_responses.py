from aiohttp import web

from tests.service.gateway.mock import REPLY, RESPONSES, Mock


async def test_a_stored_response_is_found_on_its_replica_by_any_sidecar(gateway):
    scene = await gateway(Mock(), Mock(), Mock())
    events = await scene.a.stream(RESPONSES, "10 11")
    given = events[0]["response"]["id"]
    assert events[-1]["response"]["id"] == given
    (home,) = [mock for mock in scene.mocks if mock.seen]
    other = await gateway(*reversed(scene.mocks))
    stored = await other.a.call("GET", f"{RESPONSES}/{given}")
    assert (stored["id"], stored["output"][0]["content"][0]["text"]) == (given, REPLY)
    for word in range(20, 26):
        reply = await other.a.ask(RESPONSES, str(word), previous_response_id=given)
        assert reply["previous_response_id"] == given
        given = reply["id"]
    assert [seen.body["previous_response_id"] in home.stored for seen in home.seen] == [True] * 6
    home.health = 503
    await other.check()
    assert (await other.a.ask(RESPONSES, "12", 503, previous_response_id=given))["code"] == "no_backend"


async def test_nobody_else_reaches_it_and_nobody_after_erasure(gateway):
    scene = await gateway()
    given = (await scene.a.ask(RESPONSES, "10 11"))["id"]
    own = (await scene.b.ask(RESPONSES, "10 11"))["id"]
    bare = next(name for name in scene.mock.stored if given.startswith(name))
    scene.forget_probes()

    async def refusals(tenant, name):
        calls = [("GET", name), ("DELETE", name), ("GET", f"{name}/input_items")]
        errors = [await tenant.call(method, f"{RESPONSES}/{path}", 404) for method, path in calls]
        return [*errors, await tenant.ask(RESPONSES, "12", 404, previous_response_id=name)]

    as_for_none = await refusals(scene.b, "resp_0")
    for name in (given, bare, bare + own[len(bare) :]):
        assert await refusals(scene.b, name) == as_for_none
    await scene.a.call("DELETE", "/v1/data")
    assert await refusals(scene.a, given) == as_for_none
    assert not scene.mock.seen


async def test_other_ways_to_name_stored_objects_are_refused(gateway):
    scene = await gateway()
    for field, value in (("conversation", "conv_1"), ("background", True)):
        assert (await scene.a.ask(RESPONSES, "10", 400, **{field: value}))["param"] == field
    for item in ({"type": "item_reference", "id": "msg_1"}, {"id": "msg_1"}):
        assert (await scene.a.ask(RESPONSES, [item], 400))["param"] == "input[0]"
    assert not scene.mock.seen


class OnlyReadsResponses(Mock):
    """Like vLLM and SGLang, it leaves DELETE and input_items to its web framework's errors."""

    def app(self):
        async def input_items(request):
            return web.json_response({"detail": "Not Found"}, status=404)

        app = super().app()
        app.router.add_get("/v1/responses/{id}/input_items", input_items)
        return app

    async def _stored(self, request):
        if request.method == "DELETE":
            return web.json_response({"detail": "Method Not Allowed"}, status=405)
        return await super()._stored(request)


async def test_a_route_that_the_backend_lacks_is_not_mistaken_for_a_missing_response(gateway):
    scene = await gateway(OnlyReadsResponses())
    path = f"{RESPONSES}/{(await scene.a.ask(RESPONSES, '10 11'))['id']}"
    deleting, listing = await scene.a.call("DELETE", path, 405), await scene.a.call("GET", f"{path}/input_items", 404)
    assert deleting["code"] == listing["code"] == "route_not_served"
    assert "does not serve DELETE /v1/responses/ID, so nothing was deleted" in deleting["message"]
    assert "does not serve GET /v1/responses/ID/input_items" in listing["message"]
    await scene.a.call("GET", path)
    scene.mock.stored.clear()
    assert (await scene.a.call("GET", path, 404))["message"] == "not found"


async def test_a_backend_that_can_delete_is_asked_to(gateway):
    scene = await gateway()
    given = (await scene.a.ask(RESPONSES, "10 11"))["id"]
    assert (await scene.a.call("DELETE", f"{RESPONSES}/{given}"))["id"] == given
