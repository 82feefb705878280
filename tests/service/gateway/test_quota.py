"""A tenant's quota holds without a tokenizer, without a plan, and for text that a plan leaves out."""

import pytest

from dedup import DedupError, Planner
from service.gateway import planners
from tests.service.gateway.mock import CHAT, COMPLETIONS, MESSAGES, PATHS, RESPONSES, Mock
from tests.service.http.support import held_plans, until
from tests.support import ids, text

QUOTA = {"tenants": {"a": {"quota_tokens": 128}}}
FITS, LONG = text(ids(1, 100)), text(ids(2, 200))
USER = {"role": "user", "content": "10"}


@pytest.mark.parametrize("failure", [DedupError("the hub is down"), OSError("too many open files")])
async def test_a_tokenizer_is_loaded_again_and_the_quota_holds_meanwhile(gateway, monkeypatch, failure):
    loads, faults = [], [failure]

    def load(*arguments):
        loads.append(arguments)
        if faults:
            raise faults[0]
        return Planner(*arguments)

    monkeypatch.setattr(planners, "Planner", load)
    monkeypatch.setattr(planners, "RETRY_SECONDS", 0.01)
    monkeypatch.setattr(planners, "MAX_RETRY_SECONDS", 0.05)
    scene = await gateway(**QUOTA)
    for path in PATHS:
        assert "tokenizer is not loaded" in (await scene.a.ask(path, LONG, 503))["message"]
    assert not scene.mock.seen
    await scene.a.ask(COMPLETIONS, "10 11", max_tokens=9999)
    await scene.a.ask(COMPLETIONS, ids(1, 100), max_tokens=9999)
    await scene.b.ask(COMPLETIONS, LONG, max_tokens=9999)
    assert [seen.body["max_tokens"] for seen in scene.mock.seen] == [128 - len('"10 11"'), 28, 4095]

    await until(lambda: len(loads) > 2)
    faults.clear()
    await until(lambda: scene.gateway.planners)
    assert (await scene.a.ask(CHAT, LONG, 400))["code"] == "context_length_exceeded"
    await scene.a.ask(CHAT, FITS)
    assert [entry["model"] for entry in scene.gateway.warmer.status()] == ["tiny"]


@pytest.mark.usefixtures("plans_in_threads")
async def test_a_late_plan_a_prompt_that_only_the_backend_reads_or_a_broken_file_lifts_no_quota(gateway):
    scene = await gateway(plan_seconds=0.01, **QUOTA)
    with held_plans(scene.client, "a"):
        assert "has 200 tokens" in (await scene.a.ask(COMPLETIONS, LONG, 400))["message"]
        await scene.a.ask(COMPLETIONS, FITS, max_tokens=9999)
    for prompt in ({"prompt_string": LONG}, [FITS, FITS, 10]):
        assert (await scene.a.ask(COMPLETIONS, prompt, 400))["code"] == "context_length_exceeded"
    scene.state.vocabulary.database.run("DROP TABLE gateway")
    assert "has 200 tokens" in (await scene.a.ask(COMPLETIONS, LONG, 400))["message"]
    assert [seen.body["max_tokens"] for seen in scene.mock.seen] == [28]


async def test_text_that_a_plan_leaves_out_counts(gateway):
    scene = await gateway(**QUOTA)
    thinking = {"type": "thinking", "thinking": LONG}
    for path, body in (
        (CHAT, {"messages": [USER], "documents": [{"text": LONG}]}),
        (CHAT, {"messages": [USER], "chat_template_kwargs": {"model_identity": LONG}}),
        (CHAT, {"messages": [USER, {"role": "assistant", "content": "10", "reasoning_content": LONG}]}),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "text", "text": "10"}, LONG]}]}),
        (COMPLETIONS, {"prompt": "10", "suffix": LONG}),
        (MESSAGES, {"messages": [USER, {"role": "assistant", "content": [thinking]}]}),
        (RESPONSES, {"input": "10", "previous_input_messages": [{"role": "user", "content": LONG}]}),
        (RESPONSES, {"input": [USER, {"type": "custom_tool_call_output", "output": LONG}]}),
    ):
        assert "length is 128 tokens" in (await scene.a.call("POST", path, 400, **body))["message"], body
    for field in ("prompt_embeds", "chat_template"):
        assert (await scene.a.ask(COMPLETIONS, "10", 400, **{field: "x"}))["param"] == field
    assert not scene.mock.seen
    await scene.b.ask(COMPLETIONS, "10", prompt_embeds="x")
    image = {"type": "image", "source": {"type": "base64", "data": LONG}, "cache_control": {"type": "ephemeral"}}
    await scene.a.ask(MESSAGES, [image, {"type": "text", "text": FITS}], max_tokens=9999)
    assert scene.mock.seen[-1].body["max_tokens"] == 128 - 105


async def test_a_previous_response_counts(gateway):
    scene = await gateway(**QUOTA)
    previous = {"previous_response_id": (await scene.a.ask(RESPONSES, FITS))["id"]}
    await scene.a.ask(RESPONSES, "10", **previous)
    assert scene.mock.seen[-1].body["max_output_tokens"] == 128 - (100 + 2) - 6
    assert (await scene.a.ask(RESPONSES, FITS, 400, **previous))["code"] == "context_length_exceeded"


@pytest.mark.parametrize(("engine", "status"), [("vllm", 200), ("llama", 400)])
async def test_truncation_counts_only_where_the_engine_does_it(gateway, engine, status):
    scene = await gateway(Mock(engine=engine), **QUOTA)
    await scene.a.ask(COMPLETIONS, LONG, status, truncate_prompt_tokens=100)
    await scene.a.ask(RESPONSES, LONG, 400, truncate_prompt_tokens=100)
    assert [seen.body["max_tokens"] for seen in scene.mock.seen] == [16] * (status == 200)


async def test_no_spelling_of_a_limit_lifts_it(gateway):
    scene = await gateway(Mock(engine="llama"), **QUOTA)
    await scene.a.ask(COMPLETIONS, FITS, max_tokens="many", n_predict=None, extra_params={"n_predict": -1})
    sent = scene.mock.seen[0].body
    assert (sent["max_tokens"], "n_predict" in sent, sent["extra_params"]) == (28, False, {"n_predict": 28})
