"""The gateway arranges a request before it plans, routes and forwards it."""

import json

import orjson
import pytest
from transformers import AutoTokenizer

from dedup.requests.reader import read_chat
from tests.dedup.arranging.support import chat, family_of, in_api, system
from tests.service.gateway.mock import CHAT, MESSAGES, RESPONSES, Mock
from tests.service.http.support import until

PATHS = {"chat": CHAT, "messages": MESSAGES, "responses": RESPONSES}
MOVED = {"moved_lines": 5, "moved_characters": 98, "reordered_tools": False}


@pytest.fixture(scope="module")
def tokenizer(smol):
    return AutoTokenizer.from_pretrained(smol)


@pytest.fixture
def start(gateway, tokenizer):
    async def start(*mocks):
        scene = await gateway(*mocks, planner_tokenizer=tokenizer, tenants={"a": {"arrange": True}})
        family = family_of([chat(system(user)) for user in ("ann", "bob", "cy")])
        await scene.admin.call("POST", "/v1/chunks", scope="public", messages=family.messages, tools=family.tools)
        return scene

    return start


async def send(scene, api, body, tenant="a"):
    """The reply, and the body that the backend got, without its salt."""
    headers = getattr(scene, tenant).headers
    response = await scene.client.post(PATHS[api], json={"model": "tiny", "max_tokens": 8} | body, headers=headers)
    assert response.status == 200, await response.text()
    return response, {key: value for key, value in scene.mock.seen[-1].body.items() if key != "cache_salt"}


@pytest.mark.parametrize("api", PATHS)
async def test_the_backend_gets_the_fixed_text_first_in_the_same_api(start, api):
    scene, sent = await start(), []
    for user, stream in (("dee", False), ("eve", True)):
        body = in_api(api, system(user)) | {"their_own": [1], "arrange": True, "stream": stream}
        response, seen = await send(scene, api, body)
        assert json.loads(response.headers["X-Dedup-Arranged"]) == MOVED
        assert (seen["their_own"], seen["tools"], "arrange" in seen) == ([1], body["tools"], False)
        sent.append(read_chat(seen, api).messages)
    assert sent[0][0] == sent[1][0]
    assert "Folder: /home/eve" in json.dumps(sent[1][1])
    assert await scene.admin.metric("arranged_requests_total", tenant="a") == 2
    assert (await scene.a.call("POST", "/v1/plan", **body))["arranged"]["body"]["tools"] == body["tools"]


async def test_a_translated_reply_says_what_moved(start):
    scene = await start(Mock(paths=(CHAT,)))
    response, seen = await send(scene, "messages", in_api("messages", system("dee")))
    assert (await response.json())["dedup"]["arranged"] == MOVED
    assert "dee" not in seen["messages"][0]["content"]


async def test_what_is_declined_unmatched_or_another_tenants_passes_as_it_is(start):
    scene, body = await start(), chat(system("dee"))
    for tenant, given, more in (("a", body, {"arrange": False}), ("a", chat("Another agent."), {}), ("b", body, {})):
        _, seen = await send(scene, "chat", given | more, tenant)
        assert orjson.dumps(seen) == orjson.dumps({"model": "tiny", "max_tokens": 8} | given)


async def test_shadow_only_counts_what_arranging_would_save(start):
    scene, body = await start(), chat(system("dee"))
    await scene.admin.call("PUT", "/admin/modes", mode="shadow")
    response, seen = await send(scene, "chat", body)
    await until(lambda: not scene.gateway.planning._tasks)
    assert (seen["messages"], "X-Dedup-Arranged" in response.headers) == (body["messages"], False)
    assert await scene.admin.metric("would_hit_tokens_total") < 64

    await scene.admin.call("PUT", "/admin/modes", mode="on")
    sent, arranged = [await scene.a.call("POST", "/v1/plan", **body, arrange=choice) for choice in (False, True)]
    would_compute = len(arranged["tokens"]) - arranged["segments"][0]["stop"] // 16 * 16
    saved = await scene.admin.metric("would_hit_arranged_tokens_total", tenant="a")
    assert saved == len(sent["tokens"]) - would_compute > 800
