"""Opt-in, since each takes minutes and reads a real clock. They print the audit."""

import asyncio
import os
import subprocess
import sys
from contextlib import suppress

import aiohttp
import pytest

from benchmarks.loopback import free_port
from service.audit.plan import CHECKS
from tests.service.audit.mock import KEY_A, KEY_B
from tests.service.http.support import PATIENCE, running

SIZES = ("--trials", 20, "--prompt-tokens", 64)


@pytest.fixture
async def llama_cpp(tmp_path):
    """The URL of a llama.cpp server with two keys, and four slots of 1,024 tokens."""
    binary, model = os.environ.get("AUDIT_TEST_LLAMA_SERVER"), os.environ.get("AUDIT_TEST_GGUF")
    if not (binary and model):
        pytest.skip("needs llama-server's path in AUDIT_TEST_LLAMA_SERVER, and a chat model's in AUDIT_TEST_GGUF")
    port = free_port()
    flags = f"--host 127.0.0.1 --port {port} --offline --threads 1 --ctx-size 4096 --parallel 4"
    arguments = [binary, "--model", model, "--api-key", f"{KEY_A},{KEY_B}", *flags.split()]
    log = tmp_path / "llama.log"
    with log.open("w") as output, subprocess.Popen(arguments, stdout=output, stderr=output) as process:
        try:
            async with asyncio.timeout(PATIENCE):
                while not await healthy(url := f"http://127.0.0.1:{port}"):
                    assert process.poll() is None, log.read_text()
                    await asyncio.sleep(0.1)
            yield url
        finally:
            process.kill()


async def healthy(url):
    with suppress(aiohttp.ClientConnectionError):
        async with aiohttp.request("GET", f"{url}/health") as response:
            return response.ok
    return False


async def test_llama_cpp_fails_for_its_pooled_cache(llama_cpp, command, capsys):
    outcome = await command(llama_cpp, *SIZES)
    with capsys.disabled():
        sys.stdout.write(outcome.out)
    assert (outcome.code, outcome.statuses["usage"], outcome.statuses["timing"]) == (3, "fail", "fail")
    assert outcome.statuses["context"] == "pass"


@pytest.mark.skipif(not os.environ.get("AUDIT_TEST_MODEL"), reason="needs a chat model's name in AUDIT_TEST_MODEL")
async def test_dedup_serve_passes(command, db, add_tenant, monkeypatch, capsys):
    monkeypatch.setenv("AUDIT_KEY_A", add_tenant("acme"))
    monkeypatch.setenv("AUDIT_KEY_B", add_tenant("globex"))
    with running("--model", os.environ["AUDIT_TEST_MODEL"], "--db", db, "--kv-tokens", 2048) as process:
        outcome = await command(process.url, *SIZES)
    with capsys.disabled():
        sys.stdout.write(outcome.out)
    assert (outcome.code, outcome.statuses) == (0, dict.fromkeys(CHECKS, "pass"))
