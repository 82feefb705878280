"""Opt-in, since each needs an engine that serves SmolLM2-135M-Instruct."""

import os
import secrets
from types import SimpleNamespace

import pytest

from tests.service.gateway.mock import CHAT, COMPLETIONS, MESSAGES, PATHS, RESPONSES
from tests.service.gateway.support import real_server

SHORT = {path: {"max_output_tokens" if path == RESPONSES else "max_tokens": 2, "temperature": 0} for path in PATHS}


def fresh_prompt(words=64):
    return " ".join(secrets.choice("abcdefghijklmnopqrstuvwxyz") for _ in range(words))


async def described(scene):
    return (await scene.admin.call("GET", "/admin/fleet"))["data"][0]


async def test_llama_cpp_is_found_to_ignore_salts(gateway, smol, tmp_path):
    binary, model = os.environ.get("AUDIT_TEST_LLAMA_SERVER"), os.environ.get("AUDIT_TEST_GGUF")
    if not (binary and model):
        pytest.skip("needs llama-server's path in AUDIT_TEST_LLAMA_SERVER, and a chat model's in AUDIT_TEST_GGUF")
    flags = ["--offline", "--no-ui", "--threads", "1", "--ctx-size", "1024", "--parallel", "2"]
    async with real_server([binary, "--model", model, *flags], tmp_path) as url:
        scene = await gateway(SimpleNamespace(url=url, seen=[]), planner_tokenizer=smol)
        found = await described(scene)
        assert found["isolation"] == dict.fromkeys(PATHS, "uncached") | {MESSAGES: "pooled"}
        assert "a context of 8,192 tokens" in found["warnings"][0]
        assert (await scene.a.ask(COMPLETIONS, fresh_prompt(512), 400))["code"] == "context_length_exceeded"
        assert found["kv_tokens"] == 512
        prompt = fresh_prompt(16)
        for path in PATHS:
            assert [await one.hits(path, prompt, one is scene.b, **SHORT[path]) for one in (scene.a, scene.b)] == [0, 0]
        message, chat = [await scene.a.ask(path, "Say hello.", **SHORT[path]) for path in (MESSAGES, CHAT)]
        assert message["content"][0]["text"] == chat["choices"][0]["message"]["content"] != ""
        assert [await scene.admin.metric(name) for name in ("replies_total", "failures_total")] == [10, 0]


@pytest.mark.skipif(not os.environ.get("GATEWAY_TEST_VLLM"), reason="needs a running vLLM's URL in GATEWAY_TEST_VLLM")
async def test_vllm_keeps_tenants_apart_on_every_route(gateway, smol):
    """It must run with --enable-prompt-tokens-details and VLLM_ENABLE_RESPONSES_API_STORE=1."""
    scene = await gateway(SimpleNamespace(url=os.environ["GATEWAY_TEST_VLLM"], seen=[]), planner_tokenizer=smol)
    found = await described(scene)
    assert (found["isolation"], found["warnings"]) == (dict.fromkeys(PATHS, "salted"), [])
    assert scene.fleet.replicas[0].found.process
    for path in PATHS:
        prompt = fresh_prompt()
        await scene.a.ask(path, prompt, **SHORT[path])
        own, other = [await tenant.hits(path, prompt, stream=True, **SHORT[path]) for tenant in (scene.a, scene.b)]
        assert (own >= 32, other) == (True, 0), path
    assert await scene.admin.metric("planned_tokens_total") == await scene.admin.metric("prompt_tokens_total")

    first = await scene.a.ask(RESPONSES, prompt, **SHORT[RESPONSES])
    assert (await scene.a.call("GET", f"{RESPONSES}/{first['id']}"))["output"] == first["output"]
    following = {"previous_response_id": first["id"], **SHORT[RESPONSES]}
    second = await scene.a.ask(RESPONSES, "Go on.", **following)
    assert second["usage"]["input_tokens"] > first["usage"]["input_tokens"]
    assert (await scene.b.ask(RESPONSES, "Go on.", 404, **following))["code"] == "response_not_found"
    complaint = await scene.a.call("POST", CHAT, 400, temperature=0)  # It quotes the body.
    assert "d1-" not in str(complaint)
    for unfit in ("", [-1], [49_152]):
        await scene.a.ask(COMPLETIONS, unfit, 400, stream=True)
    await scene.a.call("DELETE", "/v1/data")
    assert await scene.a.hits(CHAT, prompt, **SHORT[CHAT]) == 0
    assert await scene.admin.metric("failures_total") == 0
