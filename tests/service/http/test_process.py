"""The server as its own process."""

import asyncio
import json
import re
import shlex
import signal
from urllib.parse import urlsplit

import aiohttp
import pytest

from dedup import Vocabulary
from tests.service.http.support import PATIENCE, User, running
from tests.service.support import calibrate
from tests.support import ids, text

REPORTS_TORCH = "import sys; from service.cli import main; main(); print('torch:', bool(sys.modules.get('torch')))"


async def follow_suggestion(process):
    words = shlex.split(process.command)
    async with aiohttp.ClientSession() as session:
        return await (await session.post(words[1], data=words[-1])).json()


async def send(process, data):
    reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(process.url).port)
    writer.write(data)
    return reader, writer


async def until_draining(user):
    async with asyncio.timeout(PATIENCE):
        while (await user.client.get("/ready")).status == 200:
            await asyncio.sleep(0.005)


@pytest.mark.slow
async def test_with_a_tokenizer_it_plans_without_torch_logs_no_secret_and_stops_on_a_second_signal(
    smol, db, add_tenant
):
    with running("--tokenizer", smol, "--db", db, program=("-c", REPORTS_TORCH)) as process:
        assert len((await follow_suggestion(process))["tokens"]) == 3
        async with aiohttp.ClientSession(process.url) as session:
            user = User(session, key := add_tenant("acme"))
            await user.publish("secret", name="secret")
            await user.plan("secret \ud800", 400)
            await user.call("GET", "/secret", 404)
            head = f"POST /v1/plan HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {key}".encode()
            for malformed in (b"\x00\r\n\r\n", b"\r\nContent-Encoding: gzip\r\nContent-Length: 6\r\n\r\nsecret"):
                reader, writer = await send(process, head + malformed)
                assert b" 400 " in await reader.readline()
                writer.close()
            reader, writer = await send(process, head + b"\r\nContent-Length: 9\r\n\r\n{")
            await user.plan("so that the stalled one has been read")
            process.send_signal(signal.SIGTERM)
            await until_draining(user)
            process.send_signal(signal.SIGINT)
            assert await reader.read() == b""
            writer.close()
        out, errors = process.communicate(timeout=PATIENCE)
    assert (process.returncode, out.strip(), errors) == (0, "torch: False", f"Loading {smol}\n")


@pytest.mark.slow
async def test_it_follows_its_tolerance_and_built_blocks_and_on_sigterm_finishes_a_stream(tiny_folder, db, dedup):
    Vocabulary(db).publish(text(ids(2, 200)))
    flags = ("--model", tiny_folder, "--db", db, "--kv-tokens", 2048)
    dedup("vocab", "build", *flags, "--blend")
    calibrate(tiny_folder, f"{db}.calibration.json")
    with running(*flags, "--tolerance", 1) as process:
        async with aiohttp.ClientSession(process.url) as session:
            user = User(session)
            body = {
                "model": tiny_folder,
                "prompt": ids(3, 300) + ids(2, 200) + ids(4, 32),
                "max_tokens": 1,
                "reuse": "blend",
            }
            blended = await (await session.post("/v1/completions", json=body)).json()
            assert blended["usage"]["prompt_tokens_details"]["cached_tokens"] == 200  # By default, most are repaired.
            memory = (await user.call("GET", "/admin/stats"))["memory"]
            assert (memory["built_tokens"], memory["loaded_tokens"] >= 200) == (0, True)
            body = {"model": tiny_folder, "prompt": ids(1, 20), "max_tokens": 300, "stream": True}
            head = b'POST /v1/plan HTTP/1.1\r\nHost: localhost\r\nContent-Length: 15\r\n\r\n{"prompt"'
            reader, writer = await send(process, head)  # Holds the drain open, however fast the stream ends.
            stream = await session.post("/v1/completions", json=body)
            first = await stream.content.readline()
            process.send_signal(signal.SIGTERM)
            await until_draining(user)
            refusal = await user.plan([7], 503)
            assert (refusal["code"], refusal["retry_after"]) == ("draining", "1")
            assert await user.call("GET", "/health") == {"status": "ok"}
            *events, done = (first + await stream.read()).decode().removeprefix("data: ").split("\n\ndata: ")
            choices = [json.loads(event)["choices"][0] for event in events]
            assert len("".join(choice["text"] for choice in choices).split()) == 300
            assert (choices[-1]["finish_reason"], done.strip()) == ("length", "[DONE]")
            writer.write(b': "7"}')
            assert b'"tokens":[7]' in await reader.read()
            writer.close()
        assert process.wait(PATIENCE) == 0
        assert not re.search("Traceback|leaked", process.stderr.read())
