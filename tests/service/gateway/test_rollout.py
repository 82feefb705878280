import asyncio
import threading

import pytest
from aiohttp import web

from dedup import Vocabulary
from service.http.workers import THREADS_PER_TENANT
from service.tenancy.modes import Modes
from tests.service.gateway.mock import CHAT, COMPLETIONS, PATHS, Mock
from tests.service.http.support import held_plans, until
from tests.support import ids, text

PROMPT = text(ids(1, 100))


async def test_modes_switch_live_and_keep_the_tenants_cache(gateway, dedup):
    scene = await gateway(Mock(kv_tokens=256))
    too_long, outcomes = text(ids(0, 300)), []
    await scene.a.ask(COMPLETIONS, PROMPT)
    for mode in ("bypass", "shadow", "on"):
        assert mode in dedup("tenant", "mode", mode, "a").splitlines()[-1]
        before = await scene.admin.metric("plans_total", tenant="a")
        assert await scene.a.hits(COMPLETIONS, PROMPT) == 96
        await until(lambda: not scene.gateway.planning._tasks)
        planned = await scene.admin.metric("plans_total", tenant="a") - before
        outcomes.append((planned, (await scene.a.post(COMPLETIONS, too_long)).status))
        await until(lambda: not scene.gateway.planning._tasks)
    assert outcomes == [(0, 200), (1, 200), (1, 400)]


async def test_only_the_admin_switches_and_each_switch_is_logged(gateway):
    scene = await gateway()
    for method, path in (("PUT", "/admin/modes"), ("GET", "/admin/modes"), ("GET", "/admin/fleet")):
        assert (await scene.a.call(method, path, 403))["code"] == "admin_only"
    for status, wrong in (
        (400, {"mode": "off"}),
        (400, {"tenant": "", "mode": "on"}),
        (404, {"tenant": "c", "mode": "on"}),
        (400, {"name": "a", "mode": "bypass"}),
    ):
        await scene.admin.call("PUT", "/admin/modes", status, **wrong)
    await scene.admin.call("PUT", "/admin/modes", mode="shadow")
    assert await scene.admin.call("PUT", "/admin/modes", tenant="a", mode="on") == {
        "default": "shadow",
        "tenants": {"a": "on"},
    }
    assert (await scene.admin.call("PUT", "/admin/modes", tenant="a", mode=None))["tenants"] == {}
    log = [(entry["action"], entry["subject"]) for entry in (await scene.admin.call("GET", "/v1/audit"))["data"]]
    assert log[-3:] == [("mode:shadow", "default"), ("mode:on", "a"), ("mode:default", "a")]


def test_the_command_never_switches_everyone_by_mistake(dedup, db):
    assert "--default" in dedup("tenant", "mode", "bypass", fails=True)
    dedup("tenant", "mode", "shadow", "--default")
    dedup("tenant", "mode", "on", "typo")
    assert "has no account" in dedup.errors
    assert dedup("tenant", "mode").split()[-4:] == ["(default)", "shadow", "typo", "on"]
    with Vocabulary(db) as vocabulary:
        assert [Modes(vocabulary).of(name) for name in ("typo", "other")] == ["on", "shadow"]


@pytest.mark.parametrize("chunk", [{"messages": [{"role": "system", "content": PROMPT}]}, {"text": PROMPT}])
async def test_shadow_counts_what_a_published_opening_would_have_saved(gateway, chunk):
    scene = await gateway()
    await scene.admin.call("PUT", "/admin/modes", mode="shadow")
    await scene.admin.call("POST", "/v1/chunks", scope="public", **chunk)
    messages = [{"role": "system", "content": PROMPT}, {"role": "user", "content": "10 11"}]
    with held_plans(scene.client, "a"):  # A shadow holds no reply up.
        await scene.a.call("POST", CHAT, messages=messages)
    await scene.a.call("POST", CHAT, messages=messages)  # Its own cache has it now.
    await scene.b.ask("/v1/messages", "12", system=PROMPT)
    await scene.admin.ask("/v1/responses", "12", instructions=PROMPT)
    await until(lambda: not scene.gateway.planning._tasks)
    assert [await scene.admin.metric("would_hit_tokens_total", tenant=name) for name in scene.keys] == [96] * 3


async def test_shadow_counts_in_the_unit_of_a_hybrid_models_hits(gateway):
    async def metrics(_):
        return web.Response(
            text='vllm:cache_config_info{block_size="256",num_gpu_blocks="99",prefix_match_unit="32"} 1\n'
        )

    mock = Mock()
    mock.pages["/metrics"] = metrics
    scene = await gateway(mock)
    await scene.admin.publish(PROMPT, scope="public")
    await scene.admin.call("PUT", "/admin/modes", mode="shadow")
    await scene.b.ask("/v1/messages", "12", system=PROMPT)
    await until(lambda: not scene.gateway.planning._tasks)
    assert await scene.admin.metric("would_hit_tokens_total", tenant="b") == 96


async def test_relayed_requests_teach_the_profile_of_a_tenant_that_has_opted_in(gateway):
    scene = await gateway(tenants={"a": {"profile": True}})
    chunk = (await scene.admin.publish(PROMPT, scope="public"))["id"]

    async def predicted_after(tenant, **fields):
        for _ in range(3):
            await tenant.ask(CHAT, PROMPT, **fields)
        return [prediction["chunk"] for prediction in (await tenant.plan("10"))["predictions"]]

    assert await predicted_after(scene.a, reuse="off") == []
    assert [await predicted_after(tenant) for tenant in (scene.a, scene.b)] == [[chunk], []]


@pytest.mark.usefixtures("plans_in_threads")
async def test_a_planner_that_fails_or_hangs_leaves_the_request_salted(gateway, monkeypatch):
    scene = await gateway(plan_seconds=0.05)

    def fail(*_, **__):
        raise RuntimeError

    with monkeypatch.context() as patch:
        patch.setattr(scene.state.planner_for(None), "plan", fail)
        for seed, path in enumerate(PATHS):
            assert [await one.hits(path, text(ids(seed + 2, 100))) for one in (scene.a, scene.b, scene.a)] == [0, 0, 96]
    assert await scene.admin.metric("unplanned_total", cause="fault") > 0
    with held_plans(scene.client, "a"):
        assert [await scene.a.hits(CHAT, PROMPT) for _ in range(6)] == [0] + [96] * 5
        await until(lambda: len(scene.gateway.planning._tasks) <= THREADS_PER_TENANT)  # The last has timed out too.
    await until(lambda: not scene.gateway.planning._tasks)
    assert await scene.admin.metric("unplanned_total") == 12 + 6


async def test_a_short_prompt_is_planned_on_the_event_loop_unless_it_could_wait(gateway, monkeypatch):
    scene = await gateway()
    planner, in_threads = scene.state.planner_for(None), []
    plan = planner.plan
    monkeypatch.setattr(planner, "plan", lambda **asked: in_threads.append(asked["tenant"]) or plan(**asked))

    async def takes_a_thread(tenant, prompt):
        in_threads.clear()
        await tenant.ask(COMPLETIONS, prompt)
        return bool(in_threads)

    published = text(ids(7, 100))
    for tenant in (scene.a, scene.b):  # A tenant's first request writes to the file.
        await tenant.ask(COMPLETIONS, PROMPT)
    assert not await takes_a_thread(scene.a, PROMPT)
    assert await takes_a_thread(scene.a, [PROMPT, PROMPT])
    assert await takes_a_thread(scene.a, ids(8, 1000))
    await scene.admin.publish(published, scope="public")
    assert await takes_a_thread(scene.a, published)  # The chunk must be indexed first.
    assert not await takes_a_thread(scene.b, published)
    assert await scene.admin.metric("matched_tokens_total", tenant="b") == 100

    release = threading.Event()
    busy = asyncio.create_task(scene.state.workers.run("a", release.wait))
    try:
        assert [await takes_a_thread(tenant, PROMPT) for tenant in (scene.a, scene.b)] == [True, False]
    finally:
        release.set()
    await busy


async def test_a_file_that_gives_no_salt_leaves_the_request_sharing_nothing(gateway):
    scene = await gateway()
    scene.state.vocabulary.database.run("DROP TABLE gateway")
    assert [await tenant.hits(CHAT, PROMPT) for tenant in (scene.a, scene.b, scene.a)] == [0, 0, 0]
    assert len({seen.body["cache_salt"] for seen in scene.mock.seen}) == 3


@pytest.mark.parametrize(
    "odd", [None, 7, "words", [], [None, 7], [[]], {}, [{"role": 1, "content": [{"uuid": 1}, 2], "tool_calls": [{}]}]]
)
async def test_a_body_that_makes_no_sense_is_the_backends_to_refuse(gateway, odd):
    async def refuse(request, body):
        return web.json_response({"error": {"message": "the backend's words"}}, status=400)

    scene = await gateway(defaults={"normalise": True, "quota_tokens": 999})
    scene.mock.script = refuse
    fields = dict.fromkeys(("messages", "input", "system", "tools", "n", "max_tokens", "stream_options"), odd)
    for path in PATHS:
        body = fields | ({"prompt": odd} if path == COMPLETIONS else {}) | {"stream": True}
        assert (await scene.a.call("POST", path, 400, **body))["message"] == "the backend's words"
    assert await scene.admin.metric("unplanned_total", cause="fault") == 0
