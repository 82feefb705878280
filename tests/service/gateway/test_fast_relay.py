"""Events that are passed on unparsed, or spliced, give what parsing every event gives, however a stream is cut."""

import asyncio
import itertools
import json
import random
import re

import pytest
from aiohttp import ClientSession, HttpVersion10, web

from service.gateway.endpoints import ENDPOINTS
from service.gateway.proxy.readers import ReplyReader
from service.gateway.proxy.response_ids import ResponseIds
from service.gateway.proxy.sse import EventSplitter, data_of, each_event
from service.protocol.events import EventStream
from service.tenancy.salts import SaltMaker
from tests.service.gateway.mock import CHAT, DONE, PATHS, RESPONSES, event, open_stream, writing
from tests.service.gateway.support import body_for
from tests.service.http.support import until

PROMPT = "10 11 12"
USAGE = {"prompt_tokens": 9, "completion_tokens": 3, "input_tokens": 7, "output_tokens": 2}
TOO_MANY = {"prompt_tokens_details": {"cached_tokens": 99}, "input_tokens_details": {"cached_tokens": 99}}
ENDINGS = ("message_stop", "response.completed", "response.incomplete", "response.failed", "error")
SIGNIFICANT = [
    {"choices": [], "usage": USAGE},
    {"choices": [{"finish_reason": None}], "usage": USAGE | TOO_MANY},
    {"choices": [{"finish_reason": None}, {"finish_reason": "stop"}]},
    {"message": {"usage": USAGE}},
    {"response": {"id": "resp_1"}},
    {"response": {"usage": USAGE | TOO_MANY}},
    {"response_id": "resp_2"},
    {"previous_response_id": "resp_3"},
    {"object": "response", "id": "resp_4"},
    {"object": "response.deleted", "id": "resp_5"},
    {"error": {"message": "out of memory"}},
    {"error": "out of memory"},
    *({"type": name} for name in ENDINGS),
]
TEXTS = [
    "word",
    "犬 🙂",
    "usage",
    "error",
    "[DONE]",
    '"usage": {"prompt_tokens": 5}',
    '"finish_reason":"stop"}\n\n',
    "<",
]
HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


def ordinary(said):
    return {"choices": [{"delta": {"content": said}, "finish_reason": None}], "usage": None, "error": None}


def spelled(data, generator):
    """An event in any of the ways that JSON and SSE allow."""
    separators = generator.choice([(",", ":"), (", ", ": "), (" ,", "  :  "), (",\n", "\n:")])
    written = json.dumps(data, separators=separators, ensure_ascii=generator.random() < 0.5)
    if generator.random() < 0.3:
        at = generator.choice(
            [m.start() + n for m in re.finditer(r'(?<=")[a-z_.]+(?=")', written) for n in range(len(m[0]))]
        )
        written = f"{written[:at]}\\u{ord(written[at]):04{generator.choice('xX')}}{written[at + 1 :]}"
    lines = generator.choice([[], ["event: e"], [": note", "id: 7"]])
    lines += [generator.choice(["data: ", "data:"]) + line for line in written.split("\n")]
    return generator.choice(["\n", "\n", "\r\n", "\r"]).join([*lines, "", ""]).encode()


def random_events(generator, count, salt="", unusual=0.3):
    for _ in range(count):
        draw = generator.random() / unusual
        if draw < 0.5:
            yield spelled(generator.choice(SIGNIFICANT), generator)
        elif draw < 0.8:
            yield spelled(ordinary(generator.choice([*TEXTS, salt])), generator)
        elif draw < 1:
            yield generator.choice([b": ping\n\n", b"\n", b"data: {}}\n\n", event(ordinary("x" * 70_000)), DONE])
        else:
            yield event(ordinary(generator.choice(["word"] * 9 + [salt])))


def cut(pieces, generator, share=0.3):
    """The same bytes, with some pieces joined and some cut."""
    stream, ends = b"".join(pieces), list(itertools.accumulate(map(len, pieces)))
    kept = {end for end in ends if generator.random() > share}
    added = {max(end - generator.choice([1, 2, 3, 4, 9, 60]), 0) for end in ends if generator.random() < share}
    added |= {min(end + generator.choice([1, 2, 3]), len(stream)) for end in ends if generator.random() < share / 3}
    return [stream[a:b] for a, b in itertools.pairwise(sorted({0, len(stream)} | kept | added))]


def chunk(payload):
    return b"%x\r\n%b\r\n" % (len(payload), payload)


@pytest.fixture
def spliced(monkeypatch):
    """The events that went from socket to socket."""
    events, send_chunks = [], EventStream.send_chunks

    def recording(self, chunks, payload):
        if was_sent := send_chunks(self, chunks, payload):
            events.append(payload)
        return was_sent

    monkeypatch.setattr(EventStream, "send_chunks", recording)
    return events


@pytest.mark.parametrize("path", PATHS)
def test_a_reader_learns_and_sends_the_same_without_parsing(path):
    sealing = (ResponseIds(SaltMaker.one_off()), "0" * 8) if path == RESPONSES else None
    unparsed = 0
    for seed in range(400):
        generator = random.Random(seed)
        events = list(random_events(generator, 6, unusual=0.7))
        fast, parsing, uncut = (ReplyReader(ENDPOINTS[path], 2, seed % 2 == 0, sealing) for _ in range(3))
        splitter, sent = EventSplitter(), b""
        for piece in cut(events, generator):
            whole = splitter.feed(piece)
            expected = b"".join(map(parsing.event, each_event(whole)))
            assert (fast.events(whole), vars(fast)) == (expected, vars(parsing)), seed
            sent += expected
            unparsed += bool(whole) and fast.ignores(whole)
        expected = b"".join(map(uncut.event, each_event(b"".join(events))))
        assert (data_of(sent), vars(fast)) == (data_of(expected), vars(uncut)), seed
    assert unparsed > 400


@pytest.mark.parametrize("path", PATHS)
async def test_a_client_gets_the_same_and_is_charged_the_same_however_the_socket_is_read(
    gateway, spliced, monkeypatch, path
):
    scene = await gateway()

    async def script(request, body):
        generator = random.Random(body["seed"])
        events = [
            event({}),
            *random_events(generator, 30, body["cache_salt"], 0.2),
            DONE[: generator.choice([0, 9, 99])],
        ]
        chunks = [chunk(payload) for payload in cut(events, generator, 0.1)]
        for piece in cut([HEAD, *chunks, chunk(b"")[: generator.choice([0, 9])]], generator, 0.15):
            request.transport.write(piece)
            for _ in range(4):  # So that the gateway reads each piece by itself.
                await asyncio.sleep(0)
        request.transport.close()
        return web.Response()

    async def outcome(seed):
        before = dict(scene.state.metrics.totals)
        received = await (await scene.a.post(path, PROMPT, stream=True, seed=seed)).read()
        await until(lambda: not scene.state.places.taken)
        assert scene.mock.seen[-1].body["cache_salt"].encode() not in received
        return received, {name: count - before[name] for name, count in scene.state.metrics.totals.items()}

    scene.mock.script = script
    fast = [await outcome(seed) for seed in range(25)]
    assert len(spliced) > 100
    monkeypatch.setattr(ReplyReader, "ignores", lambda *_: False)
    for seed, (received, counts) in enumerate(fast):
        expected, expected_counts = await outcome(seed)
        assert (data_of(received), counts) == (data_of(expected), expected_counts), seed
    assert {counts["replies"] for _, counts in fast} == {0, 1}


async def test_text_that_looks_like_a_chunk_is_not_taken_for_one(gateway, spliced):
    scene, word = await gateway(), event(ordinary("word"))
    lookalike = chunk(word)

    async def script(request, body):
        outer = chunk(word + lookalike + b"\n").partition(lookalike)
        pieces = [HEAD, *[chunk(word)] * 3, *outer, chunk(DONE), chunk(b"")]
        for piece in pieces:
            request.transport.write(piece)
            await asyncio.sleep(0.002)
        return web.Response()

    scene.mock.script = script
    received = await (await scene.a.post(CHAT, PROMPT, stream=True)).read()
    assert received == word * 4 + lookalike + b"\n" + DONE
    assert spliced


async def test_a_connection_carries_the_next_request_after_a_spliced_one(gateway, spliced):
    scene, ports = await gateway(), set()
    events = [event(ordinary(str(number))) for number in range(8)] + [DONE]

    async def script(request, body):
        ports.add(request.transport.get_extra_info("peername"))
        return await writing(events, pause=0.002)(request, body)

    scene.mock.script = script
    for _ in range(3):
        spliced.clear()
        assert await (await scene.a.post(CHAT, PROMPT, stream=True)).read() == b"".join(events)
        assert spliced
    assert len(ports) == 1


async def test_a_client_without_chunks_gets_plain_events(gateway, spliced):
    scene, events = await gateway(), [event(ordinary("word"))] * 8 + [DONE]
    scene.mock.script = writing(events, pause=0.002)
    async with ClientSession(scene.client.make_url(""), version=HttpVersion10, headers=scene.a.headers) as session:
        response = await session.post(CHAT, json=body_for(CHAT, PROMPT, stream=True))
        assert (await response.read(), spliced) == (b"".join(events), [])


async def test_a_client_that_stops_reading_holds_a_spliced_stream_back(gateway, spliced, monkeypatch):
    monkeypatch.setattr("service.protocol.events.WRITE_SECONDS", 0.05)
    scene, word = await gateway(), event(ordinary("x" * 8000))

    async def endless(request, body):
        response = await open_stream(request)
        while True:
            await response.write(word)
            for _ in range(4):
                await asyncio.sleep(0)

    scene.mock.script = endless
    async with scene.a.post(CHAT, PROMPT, stream=True):
        await until(lambda: not scene.state.places.taken)
    assert spliced
    assert await scene.admin.metric("failures_total", kind="disconnect") == 1
