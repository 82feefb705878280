import asyncio
import json
from itertools import product

import pytest
from aiohttp import web

from tests.service.gateway.mock import CHAT, COMPLETIONS, MESSAGES, PATHS, RESPONSES, Mock
from tests.service.gateway.support import Tenant
from tests.support import ids, text

PROMPT = text(ids(1, 100))


@pytest.mark.parametrize("paths", [PATHS, PATHS[:3]], ids=["relayed", "translated"])
async def test_no_route_or_mode_lets_one_tenant_hit_anothers_prompt(gateway, paths):
    scene = await gateway(Mock(paths=paths))
    for seed, (mode, path, stream) in enumerate(product(("on", "shadow", "bypass"), PATHS, (False, True))):
        await scene.admin.call("PUT", "/admin/modes", mode=mode)
        prompt = text(ids(seed, 100))
        hits = [await tenant.hits(path, prompt, stream) for tenant in (scene.a, scene.b, scene.a)]
        assert hits == [0, 0, 96], (mode, path, stream)
    assert len({seen.body["cache_salt"] for seen in scene.mock.seen}) == 2


async def test_a_callers_values_only_narrow_its_own_salt(gateway):
    scene = await gateway()
    await scene.a.ask(CHAT, PROMPT)
    salt_of_a = scene.mock.seen[0].body["cache_salt"]
    for fields in ({"cache_salt": salt_of_a}, {"user": "a"}, {"prompt_cache_key": "a"}, {"metadata": {"user_id": "a"}}):
        assert [await scene.b.hits(CHAT, PROMPT, **fields) for _ in range(2)] == [0, 96]
    assert await scene.b.hits(CHAT, PROMPT, tenant="a", Cache_Salt=salt_of_a) == 0
    assert all(salt_of_a not in json.dumps(seen.body) for seen in scene.mock.seen[1:])
    assert await scene.b.hits(CHAT, PROMPT, reuse="off") == 0
    assert (await scene.b.ask(CHAT, PROMPT, 400, reuse="blend"))["param"] == "reuse"


async def test_a_second_sidecar_on_the_same_file_sends_the_same_salt(gateway):
    first = await gateway()
    await first.a.ask(CHAT, PROMPT)
    assert await (await gateway(first.mock)).a.hits(CHAT, PROMPT) == 96


async def test_nothing_that_names_shared_state_reaches_the_backend(gateway):
    mock = Mock()
    mock.key = "backend-key"
    scene = await gateway(mock, backend_key=mock.key)
    headers = dict.fromkeys(("Cookie", "X-Api-Key", "X-Request-Id", "X-Session-Id", "X-Data-Parallel-Rank"), "MINE")
    caller = Tenant(scene.client, scene.keys["a"], **headers, **{"Anthropic-Version": "2023-06-01"})
    fields = dict.fromkeys(
        ("cache_salt", "prompt_cache_key", "request_id", "session_id", "id_slot", "priority"), "MINE"
    )
    fields |= {"kv_transfer_params": {"remote": "MINE"}, "vllm_xargs": {"kv_transfer_params": "MINE", "kept": 1}}
    await asyncio.gather(*(caller.ask(path, PROMPT, **fields) for path in PATHS))
    for seen in mock.seen:
        assert "MINE" not in str(seen)
        assert scene.keys["a"] not in str(seen)
        assert (seen.headers["Anthropic-Version"], seen.body["vllm_xargs"]) == ("2023-06-01", {"kept": 1})
    assert len({seen.headers["X-Request-Id"] for seen in mock.seen}) == len(PATHS)


async def test_a_name_for_media_is_the_tenants_own(gateway):
    scene = await gateway()
    content = [{"type": "text", "text": PROMPT}, {"type": "image_url", "image_url": None, "uuid": "logo"}]
    for tenant in (scene.a, scene.a, scene.b):
        await tenant.ask(CHAT, content)
    first, again, other = (seen.body["messages"][0]["content"] for seen in scene.mock.seen)
    assert first == again == [content[0], {**content[1], "uuid": first[1]["uuid"]}]
    assert len({"logo", first[1]["uuid"], other[1]["uuid"]}) == 3


async def test_a_backends_cookies_and_an_echoed_salt_go_nowhere(gateway):
    async def complain(request, body):
        return web.json_response({"error": {"input": body}}, status=400, headers={"Set-Cookie": "who=a", "X-Host": "h"})

    scene = await gateway()
    scene.mock.script = complain
    for tenant in (scene.a, scene.b):
        response = await tenant.post(CHAT, PROMPT)
        assert (response.status, (await response.json())["error"]["input"]["cache_salt"]) == (400, "hidden")
        assert not {"Set-Cookie", "X-Host"} & set(response.headers)
    assert "Cookie" not in scene.mock.seen[1].headers


async def test_erasure_rotates_the_salt_and_says_what_is_only_unreachable(gateway):
    scene = await gateway()
    other_sidecar = await gateway(scene.mock)
    await scene.a.publish(text(ids(2, 80)))
    for tenant in (scene.a, scene.b, other_sidecar.a):
        await tenant.ask(COMPLETIONS, PROMPT)
    assert (await scene.b.call("DELETE", "/v1/data?tenant=a", 403))["code"] == "admin_only"
    assert await scene.a.hits(COMPLETIONS, PROMPT) == 96
    receipt = await scene.a.call("DELETE", "/v1/data")
    assert (receipt["erased"], receipt["chunks_removed"], receipt["still_reachable"]) == (True, 1, [])
    assert "KV" in receipt["unreachable"][0]
    assert "KV" not in str(receipt["deleted"])
    assert await scene.a.matched(PROMPT) == []
    assert [await tenant.hits(COMPLETIONS, PROMPT) for tenant in (other_sidecar.a, scene.a, scene.b)] == [0, 96, 96]


async def test_a_tenant_that_keeps_nothing_never_hits_or_stores(gateway):
    scene = await gateway(tenants={"a": {"retention_seconds": 0}})
    assert [await scene.a.hits(RESPONSES, PROMPT) for _ in range(2)] == [0, 0]
    assert scene.mock.seen[0].body["store"] is False
    assert (await scene.a.ask(RESPONSES, PROMPT, 400, store=True))["param"] == "store"


async def test_the_tenants_header_counts_only_with_the_proxys_key(gateway):
    scene = await gateway(tenant_header="X-Team", proxy_key="proxy-key")

    def as_team(team, key):
        return Tenant(scene.client, key, **({"X-Team": team} if team else {}))

    assert [await as_team(team, "proxy-key").hits(MESSAGES, PROMPT) for team in ("red", "blue", "red")] == [0, 0, 96]
    assert await as_team("red", scene.keys["b"]).hits(MESSAGES, PROMPT) == 0
    assert await scene.b.hits(MESSAGES, PROMPT) == 96
    refused = {None: "missing_api_key", "proxy-ke": "invalid_api_key"}
    for key, code in refused.items():
        assert (await as_team("red", key).ask(CHAT, PROMPT, 401))["code"] == code
    assert (await as_team(None, "proxy-key").ask(CHAT, PROMPT, 401))["code"] == "missing_tenant"
    assert "admin" in (await as_team("admin", "proxy-key").call("GET", "/admin/fleet", 403))["message"]
