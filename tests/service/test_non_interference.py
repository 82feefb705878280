"""One tenant's requests run in two worlds. In one the others send random text, and in the other, guesses at its own."""

import asyncio
import random
import re
from contextlib import ExitStack
from unittest.mock import patch

import pytest

from dedup import Vocabulary
from gpu import merging
from service.tenancy.accounts import Accounts
from tests.gpu.support import before_each_preemption, check_idle, engine_of, tiny_model
from tests.support import ids, text

POOL, RESERVE = 1100, 500
PUBLISHED = [ids(1, 80), ids(2, 100)]
SECRETS = [ids(3, 70), ids(4, 90), ids(5, 66)]
DECOYS = [ids(10 + number, len(secret)) for number, secret in enumerate(SECRETS)]
MODEL_ROUTES = ("/v1/completions", "/v1/chat/completions", "/v1/messages")
OTHER_ROUTES = ("/v1/plan", "/v1/messages/count_tokens", "/v1/chunks")
LOOKS = ("/v1/models", "/v1/chunks", "/metrics", "/admin/stats", "/v1/audit")
# What differs between any two runs: IDs that the server draws, and the time of day.
INCIDENTAL = re.compile(r'"id":"(cmpl-|chatcmpl-|msg_)\w+"|"(created|created_at|published_at)":[^,}]+')


def any_request(rng, private):
    """It draws the same from `rng` whatever `private` holds, so two worlds get requests of the same lengths."""
    parts = rng.choices([*PUBLISHED, *private, *private], k=rng.choices([1, 2, 3, 12], [3, 5, 3, 1])[0])
    prompt = text([token for part in parts for token in part] + ids(rng.randrange(20, 23), rng.choice([1, 33])))
    path = rng.choices([*MODEL_ROUTES, *OTHER_ROUTES, "look", "erase"], [8, 8, 8, 5, 1, 1, 2, 0.3])[0]
    if path in ("look", "erase"):
        return ("GET", rng.choice(LOOKS), None) if path == "look" else ("DELETE", "/v1/data", None)
    if path == "/v1/chunks":
        return "POST", path, {"text": text(rng.choice(private))}
    body = {"prompt": prompt} if path == "/v1/completions" else {"messages": [{"role": "system", "content": prompt}]}
    if path in MODEL_ROUTES:
        reuse, stream = rng.choice(["off", "exact", "exact", "blend", "blend"]), rng.random() < 0.5
        body |= {"max_tokens": 3, "reuse": reuse, "stream": stream}
        sampled = {"seed": 1, "logprobs": 2 if path == "/v1/completions" else True}
        body |= {"temperature": 0} if path == "/v1/messages" else sampled
    return "POST", path, body


async def call(client, key, method, path, body):
    response = await client.request(method, path, json=body, headers={"Authorization": f"Bearer {key}"})
    differing = ("Date", "Content-Length", "X-Request-ID", "Request-Id")
    headers = {name: value for name, value in response.headers.items() if name not in differing}
    return path, response.status, headers, INCIDENTAL.sub("", await response.text())


async def live_in_a_world(serve, db, seed, theirs):
    """All that the watched tenant sees, and how many tokens merging freed."""
    rng, seen, merged, others = random.Random(seed), [], 0, []
    with ExitStack() as stack:
        vocabulary, accounts = stack.enter_context(Vocabulary(db)), Accounts(db)
        stack.callback(accounts.close)
        stack.enter_context(patch.object(merging, "PAGE", 32))
        vocabulary.publish_many(map(text, PUBLISHED))
        watched, *keys = (accounts.add(name, "test") for name in ("watched", "b", "c", "d"))
        engine = stack.enter_context(engine_of(tiny_model(), vocabulary, kv_tokens=POOL, step_tokens=96, seats=2))
        policy = {"reserved_tokens": RESERVE, "quota_tokens": RESERVE, "reply_cache_seconds": 600 * (seed % 2)}
        client = await serve(engine, db=db, tenants={"watched": policy})
        for _ in range(45):
            for _ in range(rng.randrange(4)):
                others.append(asyncio.create_task(call(client, rng.choice(keys), *any_request(rng, theirs))))
            if rng.random() < 0.5:  # Else they share passes with the watched request.
                await asyncio.gather(*others)
            seen.append(await call(client, watched, *any_request(rng, SECRETS)))
            merged += await asyncio.to_thread(engine.merge) if seed % 3 else 0
        assert {status for _, status, *_ in await asyncio.gather(*others)} <= {200, 400, 403}
        await client.close()
        assert engine.stats().peak_tokens == POOL  # So others did evict.
        check_idle(engine)
    return seen, merged


@pytest.mark.parametrize("seed", range(6))
async def test_within_its_reserve_a_tenant_sees_the_same_whatever_the_others_send(serve, tmp_path, seed):
    unrelated, merged_by_chance = await live_in_a_world(serve, tmp_path / "unrelated.db", seed, DECOYS)
    guessed, merged = await live_in_a_world(serve, tmp_path / "guessed.db", seed, SECRETS)
    for number, (one, other) in enumerate(zip(unrelated, guessed, strict=True)):
        assert one == other, f"request {number}"

    # The comparison means something only if the tenant was served, reused its own text and was refused too.
    everything = "".join(body for *_, body in guessed)
    assert {path for path, status, *_ in guessed if status == 200} >= {*MODEL_ROUTES, "/v1/plan"}
    for sign in ('"moved_tokens":[1-9]', '"cached_tokens":[1-9]', '"miss_reason":"evicted"|"diverged"', '"error"'):
        assert re.search(sign, everything), sign
    assert bool(merged and merged_by_chance) == bool(seed % 3)


def replies_in_a_world(seed, is_crowded):
    """The watched tenant's replies and cache sizes, and those of its replies that lost KV on the way."""
    rng, vocabulary, seen, cut, others = random.Random(seed), Vocabulary(), [], set(), []
    vocabulary.publish_many(map(text, PUBLISHED))
    engine = engine_of(tiny_model(), vocabulary, kv_tokens=POOL, step_tokens=192, seats=3)
    engine.set_limits("watched", quota_tokens=RESERVE, reserved_tokens=RESERVE)
    before_each_preemption(engine, lambda job, kept: kept < len(job.written_slots()) and cut.add(job.request))
    for number in range(14):
        parts = [*rng.choices([*PUBLISHED, *SECRETS], k=rng.choice([2, 3])), ids(rng.randrange(20, 23), 33)]
        options = {"reuse": rng.choice(["off", "exact", "blend", "blend"]), "max_tokens": 50, "temperature": 1}
        request = engine.submit([token for part in parts for token in part], tenant="watched", seed=1, **options)
        while not request.done:
            if is_crowded and sum(not other.done for other in others) < 3:
                prompt = ids(100 + len(others), [engine.context_limit - 5, 20, 300][len(others) % 3])
                others.append(engine.submit(prompt, tenant=str(len(others)), max_tokens=12, truncate_reply=True))
            engine.step()
        seen.append((number, request, request.result(), engine.tenant_tokens().get("watched")))
    engine.close()
    check_idle(engine)
    return [(number, *rest) for number, _, *rest in seen], [reply for _, request, reply, _ in seen if request in cut]


@pytest.mark.parametrize("seed", range(2))
def test_within_its_reserve_a_tenant_sees_the_same_however_often_it_is_preempted(seed):
    (alone, never), (crowded, preempted) = (replies_in_a_world(seed, is_crowded) for is_crowded in (False, True))
    assert crowded == alone
    assert not never
    assert {bool(reply.usage.moved_tokens) for reply in preempted} == {False, True}
