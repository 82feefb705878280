"""Quotas, reserved shares, pins, salts and fairness."""

import random

import numpy as np
import pytest

from dedup import DedupError, Planner, PromptError
from gpu.kvcache import block_store
from gpu.scheduler.pacing import Pacer
from tests.gpu.support import check_reply, run_all
from tests.support import HEADER, ids, numerals, shared_parts, text

SECRET = ids(1, 100)


def ask(engine, prompt, tenant="a", **options):
    return engine.generate(prompt, tenant=tenant, max_tokens=1, **options)


@pytest.mark.parametrize("seed", range(3))
def test_others_never_evict_a_reserved_share(model, vocabulary, new_engine, seed):
    random, engine = np.random.default_rng(seed), new_engine(kv_tokens=700, step_tokens=64)
    vocabulary.publish(text(ids(2, 150)))
    engine.set_limits("a", reserved_tokens=250)
    engine.set_limits("b", reserved_tokens=80)
    kept = [7, *ids(2, 150), *ids(3, 40)]
    before = ask(engine, kept, reuse="blend")
    assert (engine.context_limit, engine.context_limit_for("a"), engine.context_limit_for("b")) == (370, 620, 450)
    sent = []
    for number in range(30):
        tenant = random.choice(["b", "c", "d"])
        prompt = ids(10 + number, random.integers(20, engine.context_limit_for(tenant) - 2))
        sent.append((prompt, engine.submit(prompt, tenant=tenant, max_tokens=2)))
        for _ in range(random.integers(6)):
            engine.step()
    run_all(engine)
    for prompt, request in sent:
        check_reply(model, prompt, request.result())
    after = ask(engine, kept, reuse="blend")
    assert (after.usage.computed_tokens, after.tokens) == (1, before.tokens)
    check_reply(model, ids(5, 619), ask(engine, ids(5, 619)))  # What is advertised fits, over its own share.


def test_reserves_may_not_take_more_than_half_the_pool(engine):
    engine.set_limits("a", reserved_tokens=1000)
    with pytest.raises(DedupError, match="half of kv_tokens"):
        engine.set_limits("b", reserved_tokens=25)
    assert engine.context_limit == 1048


def test_a_quota_bounds_the_context_the_cache_and_what_runs_at_once(engine):
    engine.set_limits("a", quota_tokens=250)
    with pytest.raises(PromptError, match=r"250 \(the tenant's quota"):
        ask(engine, ids(1, 250))
    assert len(engine.generate(ids(1, 245), tenant="a", max_tokens=99, truncate_reply=True).tokens) == 5
    own = [engine.submit(ids(seed, 100), tenant="a", max_tokens=3) for seed in (2, 3, 4)]
    other = engine.submit(ids(5, 100), tenant="b", max_tokens=3)
    engine.step()
    assert [len(request.tokens) for request in (*own, other)] == [1, 1, 0, 1]
    run_all(engine)
    assert engine.tenant_tokens() == {"a": 250, "b": 102}


def test_a_pinned_chunk_stays_until_it_is_unpinned_or_removed(vocabulary, new_engine):
    engine = new_engine(kv_tokens=400)
    chunk, large = vocabulary.publish_many([text(SECRET), text(ids(2, 150))])
    engine.warm(chunk, pin=True)
    with pytest.raises(DedupError, match="half of kv_tokens"):
        engine.warm(large, pin=True)
    assert (engine.pinned, engine.context_limit) == ({chunk}, 298)
    ask(engine, ids(3, 297))
    assert engine.warm(chunk) == 0
    engine.unpin(chunk)
    assert engine.context_limit == 400
    engine.warm(chunk, pin=True)
    vocabulary.remove(chunk)
    assert (engine.stats().in_use_tokens, engine.pinned) == (0, set())


def test_a_pin_holds_while_a_tenant_evicts_its_own_reserve(vocabulary, new_engine):
    engine, chunk = new_engine(kv_tokens=1024), vocabulary.publish(text(ids(2, 200)))
    engine.warm(chunk, pin=True)
    engine.set_limits("a", reserved_tokens=256)
    for length in (250, engine.context_limit_for("a") - 1):
        ask(engine, ids(length, length))
    assert engine.warm(chunk) == 0
    engine.unpin(chunk)


def test_a_tenants_own_chunks_count_against_its_quota_and_are_safe_in_its_reserve(vocabulary, new_engine):
    rebuilt, own = [], [ids(seed, 110) for seed in range(2, 10)]
    vocabulary.publish_many(map(text, own), scope="tenant:a", opening=True)
    for others in (0, 5):
        engine = new_engine(kv_tokens=1024)
        engine.set_limits("a", quota_tokens=256, reserved_tokens=256)
        for tokens in own:
            ask(engine, [*tokens, 7], keep=False)
        assert engine.tenant_tokens() == {"a": engine.stats().cached_tokens} == {"a": 256}
        for number in range(others):
            ask(engine, ids(20 + number, 400), f"other{number}")
        rebuilt.append([engine.warm(chunk.id) for chunk in vocabulary.chunks() if chunk.text in map(text, own[-2:])])
    assert rebuilt == [[0, 0], [0, 0]]


def test_a_salt_only_narrows(vocabulary, engine):
    vocabulary.publish(text(ids(2, 100)))
    planner = Planner(vocabulary, numerals())
    for tenant, salt, hits in (("red", "17", 0), ("red1", "7", 0), ("red", None, 0), ("red", "", 0), ("red", "17", 1)):
        assert ask(engine, SECRET, tenant, salt=salt, reuse="blend").usage.cached_tokens == 99 * hits
        assert len(shared_parts(planner.plan(SECRET, tenant=tenant, salt=salt))) == hits
    assert ask(engine, [*HEADER, *ids(2, 100), 7], "red", salt="new").usage.cached_tokens == 102
    engine.forget("red")
    assert engine.tenant_tokens() == {"red1": 100}


def test_inventing_salts_gains_no_memory(vocabulary, engine, monkeypatch):
    monkeypatch.setattr(block_store, "MAX_SALTS", 4)
    planner = Planner(vocabulary, numerals(), history_tokens=2000)
    for salt in map(str, range(30)):
        ask(engine, SECRET, salt=salt)
        planner.plan(text(SECRET), tenant="a", salt=salt)
    assert engine.tenant_tokens() == {"a": 400}
    assert len(planner._histories._tenants["a"]) <= 4


def test_without_keep_nothing_of_a_request_stays_but_its_published_chunks(vocabulary, engine):
    vocabulary.publish(text(ids(2, 100)))
    planner = Planner(vocabulary, numerals())
    for _ in range(2):
        assert ask(engine, text([*HEADER, *ids(2, 100), *SECRET]), keep=False).usage.cached_tokens == 102
        assert shared_parts(planner.plan(text(SECRET), tenant="a", keep=False)) == []
    assert ask(engine, SECRET, keep=False).miss_reason == "not_kept"
    assert engine.stats().cached_tokens == engine.stats().built_tokens == 102
    assert engine._core.planner.encoder._caches._tenants == planner.encoder._caches._tenants == {}


def test_a_request_that_is_still_waiting_when_its_tenant_is_forgotten_keeps_nothing(engine):
    engine.submit(SECRET, tenant="a", max_tokens=2)
    engine.forget("a")
    run_all(engine)
    assert engine.stats().cached_tokens == 0


def test_a_miss_is_explained_from_the_tenants_own_history(new_engine):
    engine = new_engine(kv_tokens=300)
    ask(engine, SECRET, "b")
    prompts = [SECRET, SECRET, SECRET + ids(2, 20), [*SECRET[:50], 7, 8]]
    assert [ask(engine, prompt).miss_reason for prompt in prompts] == ["first_request", None, None, "diverged"]
    ask(engine, ids(3, 299), "b")
    assert (ask(engine, SECRET).miss_reason, ask(engine, SECRET, reuse="off").miss_reason) == ("evicted", "reuse_off")


def test_a_newcomer_does_not_wait_behind_another_tenants_queue(new_engine):
    engine = new_engine(kv_tokens=700, step_tokens=64)
    flood = [engine.submit(ids(seed, 300), tenant="flood", max_tokens=2) for seed in range(8)]
    engine.step()
    short = engine.submit(ids(9, 150), tenant="b", max_tokens=2)
    while not short.done:
        engine.step()
    assert sum(request.done for request in flood) <= 2
    run_all(engine)


def test_with_pacing_a_stream_gets_a_token_in_every_pass_and_the_prompt_still_finishes(model, new_engine):
    engine = new_engine(max_stall=2)
    stream = engine.submit(ids(1, 10), tenant="a", max_tokens=400)
    engine.step()
    long, passes = engine.submit(ids(2, 900), tenant="b", max_tokens=1), 0
    while not long.done:
        engine.step()
        passes += 1
    assert len(stream.tokens) == passes + 1 > 4
    check_reply(model, ids(2, 900), long.result())
    run_all(engine)


@pytest.mark.parametrize("token_cost", [0.0001, 0.005])
def test_the_pacer_settles_at_the_stall_that_it_may_cause(token_cost):
    pacer, seconds = Pacer(2.5), []
    for _ in range(50):
        tokens = pacer.allowance()
        seconds.append(0.1 + tokens * token_cost)
        pacer.observe(tokens, seconds[-1])
    assert max(seconds) <= 0.2501
    assert seconds[-1] >= 0.24


def test_a_flood_of_unique_text_does_not_flush_the_documents_that_another_tenant_uses(vocabulary, new_engine):
    documents, chance = [ids(seed, 64) for seed in range(1, 11)], random.Random(0)
    engine, built, reused = new_engine(kv_tokens=3072, repair=0), [], []
    engine.warm(vocabulary.publish_many(map(text, documents)), blend=True)
    for number in range(300):
        prompt = [7, *(token for document in chance.sample(documents, 2) for token in document), *ids(11, 32)]
        reply = engine.generate(prompt, tenant="reader", reuse="blend", max_tokens=1)
        engine.generate(ids(100 + number, 200), tenant="flooder", max_tokens=1)
        built.append(engine.stats().built_tokens)
        reused.append(reply.usage.cached_tokens)
    assert built[0] == built[-1]
    assert min(reused) >= 128
    assert sum(reused[-50:]) >= 0.95 * sum(reused[:50])
