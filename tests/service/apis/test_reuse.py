"""Cached tokens, and who can cause them."""

import asyncio

import pytest

from tests.service.apis.support import (
    EVERY_WAY,
    IGNORE_DEPRECATION,
    ROUTES,
    body_of,
    words,
)

pytestmark = IGNORE_DEPRECATION
SECRET = words(1)


@pytest.mark.parametrize("route", ROUTES)
async def test_a_warm_prompt_counts_the_same_streamed_or_not(start, route):
    served = await start()
    cold, plain, streamed = [await served.red.ask(route, stream, SECRET) for stream in (False, False, True)]
    assert (cold.cached_tokens, cold.dedup["miss_reason"]) == (0, "first_request")
    assert plain == streamed
    assert (plain.cached_tokens, plain.dedup["miss_reason"]) == (plain.prompt_tokens - 1, None)
    assert served.state.metrics.by_tenant()["red"]["cached_tokens"] == 2 * plain.cached_tokens
    assert (await served.red.ask(route, True, words(2))).dedup["miss_reason"] == "diverged"
    off = await served.red.ask(route, True, SECRET, reuse="off")
    assert (off.text, off.cached_tokens, off.dedup["miss_reason"]) == (cold.text, 0, "reuse_off")


async def test_several_choices_count_their_prompt_once(start):
    red = (await start()).red
    await red.ask("chat", False, SECRET)
    answer = await red.ask("chat", True, SECRET, n=3)
    assert answer.cached_tokens == answer.prompt_tokens - 1


@EVERY_WAY
async def test_a_tenant_sees_no_trace_of_another(start, route, stream):
    async def seen_by_blue(served):
        naming_red = {"user": "red", "cache_salt": "red", "prompt_cache_key": "red"}
        answers = [await served.blue.ask(route, stream, SECRET, reuse="blend", **extra) for extra in ({}, naming_red)]
        response = await served.blue.post(route, body_of(route, SECRET, stream=stream))
        await response.read()
        differing = ("Date", "X-Request-ID", "Request-Id")
        return answers, {name: value for name, value in response.headers.items() if name not in differing}

    alone = await seen_by_blue(await start())
    served = await start()
    await served.red.ask(route, stream, SECRET)
    assert await seen_by_blue(served) == alone
    assert (await served.red.ask(route, stream, SECRET)).cached_tokens > 90


@pytest.mark.parametrize("route", ROUTES)
async def test_a_salt_narrows_the_cache(start, route):
    red = (await start()).red
    await red.ask(route, False, SECRET)
    for salt in ({"user": "a"}, {"cache_salt": "b"}, {"prompt_cache_key": "c"}, {"metadata": {"user_id": "d"}}):
        first, again = [await red.ask(route, False, SECRET, 1, reuse="blend", **salt) for _ in range(2)]
        assert (first.cached_tokens, again.cached_tokens) == (0, again.prompt_tokens - 1)


@EVERY_WAY
async def test_a_published_text_is_moved_for_a_tenant_that_may_blend(start, route, stream):
    served, document = await start(tenants={"blue": {"reuse": ["exact"]}}), words(3, 300)
    served.vocabulary.publish(document)
    served.engine.warm([chunk.id for chunk in served.vocabulary.chunks()])
    text = f"Read this: {document} {words(4, 60)}"
    answer = await served.red.ask(route, stream, text, reuse="blend")
    assert 200 < answer.dedup["moved_tokens"] <= answer.cached_tokens < answer.prompt_tokens
    strict = await served.red.ask(route, stream, text, reuse="blend", tolerance=0.005, user="another")
    assert 0 < strict.dedup["estimated_kl"] <= 0.005 < answer.dedup["estimated_kl"] <= 0.02
    assert "estimated_kl" not in (await served.red.ask(route, stream, "Hello")).dedup
    assert (await served.red.post(route, body_of(route, text, tolerance=0, stream=stream))).status == 400
    refused = await served.blue.post(route, body_of(route, text, reuse="blend", stream=stream))
    assert "reuse: 'blend' is not allowed" in (await refused.json())["error"]["message"]


async def test_requests_with_one_request_id_get_their_own_replies(start):
    served, texts = await start(), [words(seed, 40) for seed in range(8)]
    expected = [served.engine.generate(text, tenant="reference", max_tokens=4, reuse="off").text for text in texts]
    served.red.headers["X-Request-Id"] = "same"
    responses = await asyncio.gather(*(served.red.post("completions", body_of("completions", text)) for text in texts))
    replies = [await response.json() for response in responses]
    assert [reply["choices"][0]["text"] for reply in replies] == expected
    assert len({reply["id"] for reply in replies}) == 8


async def test_no_retention_keeps_nothing(start):
    served = await start(defaults={"retention_seconds": 0, "reply_cache_seconds": 60})
    assert [(await served.red.ask("chat", False, SECRET)).cached_tokens for _ in range(2)] == [0, 0]
    assert "red" not in served.engine.tenant_tokens()
