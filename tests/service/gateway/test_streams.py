import asyncio
import itertools
import json
import random

import anthropic
import openai
import pytest
from aiohttp import ClientSession, TCPConnector, web

from service.gateway.proxy import sse
from tests.service.gateway.mock import (
    CHAT,
    COMPLETIONS,
    DONE,
    MESSAGES,
    PATHS,
    REPLY,
    RESPONSES,
    Mock,
    event,
    open_stream,
    writing,
)
from tests.service.gateway.support import body_for, events_in
from tests.service.http.support import PATIENCE, until
from tests.support import ids, text

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's client, of text completions.
PROMPT = text(ids(1, 100))
USAGE = {"stream_options": {"include_usage": True}}


async def texts_by_sdk(scene):
    """For each route, the joined stream or the exception."""
    root, messages = str(scene.client.make_url("")), [{"role": "user", "content": PROMPT}]
    options = {"api_key": scene.keys["a"], "max_retries": 0}

    async def joined(opening, read):
        return "".join([read(one) or "" async for one in await opening])

    async with (
        openai.AsyncOpenAI(base_url=f"{root}/v1", **options) as o,
        anthropic.AsyncAnthropic(base_url=root, **options) as a,
    ):
        asked = {"model": "tiny", "stream": True}
        return await asyncio.gather(
            joined(o.chat.completions.create(messages=messages, **asked), lambda c: c.choices[0].delta.content),
            joined(o.completions.create(prompt=PROMPT, **asked), lambda c: c.choices[0].text),
            joined(o.responses.create(input=PROMPT, **asked), lambda e: getattr(e, "delta", "")),
            joined(
                a.messages.create(messages=messages, max_tokens=8, **asked),
                lambda e: e.type == "content_block_delta" and e.delta.text,
            ),
            return_exceptions=True,
        )


def test_events_are_the_same_however_the_bytes_are_cut():
    events = [b"data: 1\n\n", b": note\r\ndata: 2\r\ndata:3\r\n\r\n", b"event: e\rdata: 4\r\r", "data: 犬\n\n".encode()]
    stream, generator = b"".join(events) + b"data: hal", random.Random(0)
    for _ in range(300):
        cuts, splitter = [0, *sorted(generator.sample(range(len(stream)), 20)), len(stream)], sse.EventSplitter()
        fed = [splitter.feed(stream[start:stop]) for start, stop in itertools.pairwise(cuts)]
        found = [one for whole in fed for one in sse.each_event(whole)]
        assert b"".join(found) + splitter.rest == stream
        assert [sse.data_of(one) for one in found] == [b"1", b"2\n3", b"4", "犬".encode()]


async def test_unknown_fields_and_events_pass_as_they_are(gateway):
    scene = await gateway()
    fields = {
        "zeta": {"b": [1.5, None, "é"], "a": 2**63},
        "tools": [{"z": 1, "a": 2}],
        "user": "u",
        "min_p": 0.1,
        **USAGE,
    }
    stream = b': ping\n\nid: 7\r\nevent: novel\r\ndata: {"x" :  1.0e0}\r\n\r\ndata: no JSON\n\n' + DONE
    scene.mock.script = writing([stream])
    assert await (await scene.a.post(CHAT, PROMPT, stream=True, **fields)).read() == stream
    sent = scene.mock.seen[0].body
    ours = {"model": "tiny", "cache_salt": sent["cache_salt"]}
    assert json.dumps(sent) == json.dumps(body_for(CHAT, PROMPT, stream=True, **fields) | ours)

    async def whole(request, body):
        return web.Response(body=b'{ "novel": 1.0e0, "choices": [] }', content_type="application/json")

    scene.mock.script = whole
    assert await (await scene.a.post(CHAT, PROMPT)).read() == b'{ "novel": 1.0e0, "choices": [] }'


@pytest.mark.parametrize("paths", [PATHS, PATHS[:3]], ids=["relayed", "translated"])
async def test_characters_that_arrive_a_byte_at_a_time_stay_whole(gateway, paths):
    scene = await gateway(Mock(paths=paths))
    scene.mock.script = writing(lambda *asked: [bytes([byte]) for byte in b"".join(scene.mock.reply(*asked)[1])])
    assert await texts_by_sdk(scene) == [REPLY] * 4
    await until(lambda: not scene.state.places.taken)
    assert [await scene.admin.metric(name) for name in ("replies_total", "failures_total")] == [4, 0]


@pytest.mark.parametrize("paths", [PATHS, PATHS[:3]], ids=["relayed", "translated"])
@pytest.mark.parametrize("then_break", [True, False], ids=["dropped", "ended early"])
async def test_a_broken_stream_ends_as_an_error(gateway, then_break, paths):
    scene = await gateway(Mock(paths=paths), Mock(paths=paths))
    for mock in scene.mocks:
        mock.script = writing(lambda *asked: [*scene.mock.reply(*asked)[1][:2], b'data: {"hal'], then_break, 0.01)
    for outcome in await texts_by_sdk(scene):
        assert isinstance(outcome, openai.APIError | anthropic.APIError)
        assert "broke off" in str(outcome)
    assert sum(len(mock.seen) for mock in scene.mocks) == 4  # None is tried again.
    *said, last = await scene.a.stream(CHAT, PROMPT)
    assert ([one["choices"][0]["finish_reason"] for one in said], last["error"]["code"]) == (
        [None] * 2,
        "backend_broke",
    )
    assert (await scene.admin.metric("failures_total", kind="error"), await scene.admin.metric("replies_total")) == (
        5,
        0,
    )


async def test_how_a_stream_may_end(gateway, monkeypatch):
    scene = await gateway()
    finish, failure = {"choices": [{"finish_reason": "stop"}]}, {"error": {"message": "out of memory"}}
    for pieces, fields, last, failures in (
        ([event(finish)], {}, finish, 0),
        ([event({}), b"data: [DONE]\n"], {}, "[DONE]", 0),
        ([event(finish)], {"n": 2}, "backend_broke", 1),
        ([event({}), event(failure)], {}, failure, 2),
    ):
        scene.mock.script = writing(pieces)
        ending = (await scene.a.stream(CHAT, PROMPT, **fields))[-1]
        assert (ending["error"]["code"] if last == "backend_broke" else ending) == last
        assert await scene.admin.metric("failures_total") == failures
    monkeypatch.setattr(sse, "MAX_EVENT_BYTES", 100)
    scene.mock.script = writing([b"data: " + b"x" * 200])
    assert (await scene.a.ask(CHAT, PROMPT, 502, stream=True))["code"] == "backend_broke"


@pytest.mark.parametrize("phase", ["mid-stream", "before the first token", "not streamed"])
async def test_a_client_that_leaves_closes_the_backends_connection(gateway, phase):
    scene, begun, closed = await gateway(), asyncio.Event(), asyncio.Event()

    async def slow(request, body):
        try:
            response = await open_stream(request) if body["stream"] else None
            if phase == "mid-stream":
                await response.write(event({}))
            begun.set()
            await asyncio.sleep(PATIENCE)
        finally:
            closed.set()

    async def ask():
        async with scene.a.post(CHAT, PROMPT, stream=phase != "not streamed") as response:
            await response.read()

    scene.mock.script = slow
    asking = asyncio.create_task(ask())
    await begun.wait()
    await until(lambda: phase != "mid-stream" or scene.client._responses)
    assert await scene.admin.metric("backend_running") == 1
    asking.cancel()
    await asyncio.wait_for(closed.wait(), PATIENCE / 2)
    await until(lambda: not scene.state.places.taken)
    assert await scene.admin.metric("backend_running") == 0
    assert await scene.admin.metric("failures_total", tenant="a", kind="disconnect") == 1


async def test_a_mebibyte_passes_in_one_event_and_in_one_request(gateway):
    scene, large = await gateway(), {"text": "x" * 2**20}
    scene.mock.script = writing([event(large), DONE])
    assert await scene.a.stream(CHAT, PROMPT, **large) == [large, "[DONE]"]
    assert scene.mock.seen[0].body["text"] == large["text"]


async def test_150_streams_with_one_request_id_run_at_once_and_keep_their_own_text(gateway):
    scene, everyone = await gateway(), asyncio.Barrier(150)

    async def together(request, body):
        await everyone.wait()
        return await writing([event({"text": body["prompt"]}), DONE])(request, body)

    scene.mock.script = together
    headers = scene.a.headers | {"X-Request-Id": "same"}
    async with ClientSession(scene.client.make_url(""), connector=TCPConnector(limit=0), headers=headers) as session:

        async def ask(marker):
            async with session.post(COMPLETIONS, json={"prompt": str(marker), "stream": True}) as response:
                return int(events_in(await response.read())[0]["text"])

        assert await asyncio.wait_for(asyncio.gather(*map(ask, range(150))), PATIENCE) == list(range(150))


async def test_the_timeout_measures_idleness(gateway):
    scene = await gateway(backend_idle_seconds=1)
    scene.mock.script = writing([event({})] * 30 + [DONE], pause=0.04)
    live = await scene.a.post(CHAT, PROMPT, stream=True)
    scene.mock.script = writing([event({})], pause=PATIENCE)
    silent = await scene.a.stream(CHAT, PROMPT)
    assert events_in(await live.read()) == [{}] * 30 + ["[DONE]"]
    assert silent[-1]["error"]["code"] == "backend_timeout"


async def test_cached_tokens_are_counted_alike_plain_and_streamed(gateway):
    scene = await gateway()
    for seed, path in enumerate(PATHS):
        prompt = text(ids(seed, 100))
        await scene.a.ask(path, prompt)
        assert [await scene.a.hits(path, prompt, stream) for stream in (False, True)] == [96, 96]
        unasked = await scene.a.stream(path, prompt)
        assert path in (MESSAGES, RESPONSES) or "usage" not in str(unasked)
        assert await scene.admin.metric("cached_tokens_total", tenant="a") == 3 * 96 * (seed + 1)
    assert await scene.admin.metric("generated_tokens_total") == 2 * 16
    assert await scene.admin.metric("prompt_tokens_total") == 8 * 100 + 8 * 105


async def test_a_cached_count_past_the_prompt_is_brought_down(gateway):
    scene = await gateway()
    usage = {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": 196}}
    scene.mock.script = writing([event({"choices": [], "usage": usage}), DONE])
    assert await scene.a.hits(COMPLETIONS, PROMPT, stream=True) == 100
    assert await scene.admin.metric("cached_tokens_total") == 100
