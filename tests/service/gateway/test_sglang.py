"""The gateway in front of SGLang."""

import pytest
from aiohttp import web

from tests.service.gateway.mock import CHAT, COMPLETIONS, MESSAGES, PATHS, RESPONSES, Mock
from tests.service.gateway.mock_sglang import MockSglang
from tests.service.gateway.test_backends import PROMPT, isolation
from tests.support import ids, text

SGLANG_FLAG, VLLM_FLAG = "--enable-cache-report", "--enable-prompt-tokens-details"


async def status(scene):
    return (await scene.admin.call("GET", "/admin/fleet"))["data"][0]


async def test_every_route_is_salted_and_nothing_is_warmed_or_at_fault(gateway):
    scene = await gateway(MockSglang())
    assert await isolation(scene) == ["salted"] * 4
    for number, path in enumerate(PATHS):
        prompt = f"{200 + number} {PROMPT}"
        assert [await tenant.hits(path, prompt) for tenant in (scene.a, scene.b, scene.a)] == [0, 0, 96]
    assert [seen.path for seen in scene.mock.seen[::3]] == list(PATHS)
    fleet = await scene.admin.call("GET", "/admin/fleet")
    assert (fleet["data"][0]["healthy"], fleet["data"][0]["warnings"], fleet["warming"]) == (True, [], [])


@pytest.mark.parametrize("options", [{"pools": (8192,) * 2}, {"pools": (8192,) * 8}, {"recurrent": True}])
async def test_the_probe_sees_a_hit_with_several_ranks_or_a_recurrent_model(gateway, options):
    scene = await gateway(MockSglang(**options))
    assert await isolation(scene) == ["salted"] * 4


async def test_a_route_that_ignores_salts_is_found_out_with_several_ranks(gateway):
    mock = MockSglang(pools=(8192,) * 8)
    mock.unsalted = {MESSAGES}
    assert await isolation(await gateway(mock)) == ["salted", "salted", "salted", "pooled"]


async def test_without_its_cache_report_only_responses_are_served(gateway):
    scene = await gateway(MockSglang(reports=False))
    assert await isolation(scene) == ["unverified", "unverified", "salted", "unverified"]
    assert (await scene.a.ask(CHAT, PROMPT, 503))["code"] == "backend_not_isolated"
    await scene.a.ask(RESPONSES, PROMPT)


@pytest.mark.parametrize(
    ("kind", "options", "flags"),
    [(MockSglang, {}, [SGLANG_FLAG]), (Mock, {}, [VLLM_FLAG]), (Mock, {"engine": "other"}, [])],
)
async def test_the_warning_names_the_flag_of_the_engine_at_hand(gateway, caplog, kind, options, flags):
    scene = await gateway(kind(reports=False, **options))
    for said in (caplog.text, " ".join((await status(scene))["warnings"])):
        assert [flag for flag in (SGLANG_FLAG, VLLM_FLAG) if flag in said] == flags


@pytest.mark.parametrize(("pools", "least"), [((3000, 2048, 2500), 2048), ((1_048_576,), 1_048_576)])
async def test_its_capacity_is_that_of_its_smallest_rank(gateway, pools, least):
    found = await status(await gateway(MockSglang(pools=pools)))
    assert (found["kv_tokens"], found["models"]["tiny"]) == (least, {"context": 4096, "limit": min(least, 4096)})


@pytest.mark.parametrize("value", ["NaN", "+Inf", "-5.0", "0.0", "1e+400", "9" * 400, "many"])
async def test_a_capacity_that_is_no_count_is_unknown(gateway, value):
    async def metrics(request):
        return web.Response(text=f'sglang:max_total_num_tokens{{tp_rank="0"}} {value}\n')

    mock = MockSglang()
    mock.pages["/metrics"] = metrics
    found = await status(await gateway(mock))
    assert (found["healthy"], found["kv_tokens"]) == (True, None)


async def test_it_serves_without_metrics(gateway):
    scene = await gateway(MockSglang(has_metrics=False))
    assert await isolation(scene) == ["salted"] * 4
    (warning,) = (await status(scene))["warnings"]
    assert "start SGLang with --enable-metrics" in warning


async def test_a_restart_between_two_checks_is_noticed_and_nothing_else_looks_like_one(gateway):
    scene = await gateway(MockSglang(pools=(8192, 8000, 7000)))
    for _ in range(8):
        await scene.check()
    assert not scene.mock.seen
    scene.mock.reports = False
    scene.mock.restart()
    await scene.check()
    assert (await isolation(scene))[0] == "unverified"


@pytest.mark.parametrize("sizes", [{"pools": (1024,)}, {"context": 1024}])
async def test_a_limit_on_the_reply_allows_for_tokens_that_only_sglang_counts(gateway, sizes):
    scene = await gateway(MockSglang(draft_tokens=8, **sizes))
    await scene.a.ask(CHAT, PROMPT)
    await scene.a.ask(CHAT, PROMPT, max_tokens=2000)
    await scene.a.ask(RESPONSES, PROMPT, max_output_tokens=2000)
    await scene.a.ask(MESSAGES, PROMPT, max_tokens=50)
    await scene.a.ask(MESSAGES, PROMPT, max_tokens=2000)
    await scene.a.ask(COMPLETIONS, PROMPT, max_tokens=2000)
    *left_out, fitting, message, completion = (seen.body.get("max_tokens") for seen in scene.mock.seen)
    assert (left_out, fitting) == ([None] * 3, 50)
    assert 650 < message <= completion == 1024 - 100 - 256


async def test_a_capacity_set_below_its_own_is_enforced_by_the_gateway(gateway):
    scene = await gateway(MockSglang(pools=(1024,)), backend={"kv_tokens": 500})
    await scene.a.ask(COMPLETIONS, PROMPT, max_tokens=600)
    assert scene.mock.seen[0].body["max_tokens"] == 400


async def test_a_prompt_past_its_kv_is_refused_before_it_is_sent(gateway):
    scene = await gateway(MockSglang(pools=(128,)))
    assert (await scene.a.ask(CHAT, text(ids(1, 200)), 400))["code"] == "context_length_exceeded"
    assert not scene.mock.seen


@pytest.mark.parametrize(
    ("said", "is_too_long"),
    [
        ("Input length (5000 tokens) exceeds the maximum allowed length (4090 tokens).", True),
        ("Requested token count exceeds the model's maximum context length.", True),
        ("Multimodal prompt is too long after expanding multimodal tokens.", True),
        ("Request prompt exceeds the KV memory budget: input_len=4000.", True),
        ("max_completion_tokens is too large: 9000.", False),
    ],
)
async def test_its_refusals_of_long_prompts_are_reworded(gateway, said, is_too_long):
    async def refuse(request, body):
        error = {"message": said, "type": "BadRequestError", "code": 400}
        nested = request.path in (MESSAGES, RESPONSES)
        return web.json_response({"error": error} if nested else {"object": "error", **error}, status=400)

    scene = await gateway(MockSglang())
    scene.mock.script = refuse
    for path in PATHS:
        response = await scene.a.post(path, "10")
        assert (response.status, "prompt is too long: " in await response.text()) == (400, is_too_long)
