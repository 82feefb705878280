"""Prefetching predicted chunks in idle time."""

import pytest

from dedup.prediction.examples import Example
from dedup.prediction.learning import learn
from dedup.vocabulary.learned import save_learned
from tests.gpu.support import after_each_pass, check_reply, head_cost
from tests.gpu.tiers import ask, flush
from tests.support import HEADER, ids, text

TEXTS = [ids(seed, 150) for seed in range(1, 7)]


@pytest.fixture
def chunks(vocabulary):
    """Openings, of which the second follows the first, the fourth the third, and so on."""
    chunks = vocabulary.publish_many(map(text, TEXTS), opening=True)
    pairs = [
        Example(f"{tenant} {first}", (chunks[first + n],)) for tenant in range(9) for first in (0, 2, 4) for n in (0, 1)
    ]
    save_learned(vocabulary, learn(pairs, min_tenants=3, min_pair_tenants=3))
    return chunks


def then_idle(engine, number, tenant="a", **options):
    reply = ask(engine, [*TEXTS[number], 7], tenant, **options)
    engine._loop.wait_until_idle()
    engine._store.validate()
    return reply


def resident(engine, scope="public"):
    tree = engine._store.published(scope)
    return [len(tree.lookup(engine._core.planner.encoder.encode(tokens, None, "a", None, False))) for tokens in TEXTS]


def test_the_next_chunk_is_ready_and_the_reply_is_the_same(chunks, new_engine):
    plain, engine = new_engine(), new_engine(speculation=0.08)
    assert then_idle(engine, 0) == then_idle(plain, 0)
    assert (resident(engine), resident(plain)) == ([150, 150, 0, 0, 0, 0], [150, 0, 0, 0, 0, 0])
    assert then_idle(engine, 1) == then_idle(plain, 1)
    assert engine.stats().useful_prefetched_tokens == 150


def test_it_stays_within_its_share_and_counts_what_was_wasted(chunks, new_engine):
    engine = new_engine(speculation=0.08)
    for number in (0, 2, 4):
        then_idle(engine, number)
    stats = engine.stats()
    assert resident(engine)[5] == 150
    assert stats.cached_tokens - 3 * 151 == 300 + 150 - stats.wasted_prefetched_tokens == int(0.08 * 2048)
    assert stats.useful_prefetched_tokens == 0


def test_one_prefetch_does_not_evict_another_in_a_pool_of_busy_chunks(vocabulary, chunks, new_engine):
    engine, busy = new_engine(kv_tokens=800, speculation=0.4), ids(9, 600)
    vocabulary.publish(text(busy), opening=True)
    for _ in range(8):
        ask(engine, [*busy, 7], keep=False)
    then_idle(engine, 0)
    stats = engine.stats()
    assert (stats.built_tokens, stats.wasted_prefetched_tokens) == (600 + 3 * 150, 0)


def test_it_loads_what_a_tier_has(chunks, spilling):
    engine = spilling("host", speculation=0.4)
    engine.warm(chunks[:2])
    flush(engine)
    then_idle(engine, 0)
    assert (resident(engine)[1], engine.stats().built_tokens, engine.stats().loaded_tokens) == (150, 300, 300)


def test_it_never_evicts_a_reserved_share(chunks, new_engine):
    engine = new_engine(kv_tokens=400, speculation=0.5)
    engine.set_limits("b", reserved_tokens=200)
    ask(engine, ids(9, 200), "b")
    for number in (0, 2, 4):
        then_idle(engine, number)
        assert engine.tenant_tokens()["b"] == 200
    assert engine.stats().built_tokens > 3 * 150


def test_a_request_ends_a_speculative_pass_at_the_next_layer_and_gets_the_whole_pool(model, chunks, new_engine):
    engine, prompt = new_engine(kv_tokens=400, speculation=0.5), ids(9, 399)
    arrived, passes, runner = [], [], engine._core.runner
    run, runner._graphs = runner.run, None

    def run_with_an_arrival(batch, before_layer=None):
        def arrive_in_the_first_layer():
            before_layer()
            arrived[:] = arrived or [engine.submit(prompt, tenant="b", max_tokens=1, keep=False)]

        return run(batch, before_layer and arrive_in_the_first_layer)

    runner.run = run_with_an_arrival
    after_each_pass(engine, lambda batch: passes.append(batch.tokens.length))
    then_idle(engine, 0)
    assert passes[:3] == [150, 1, 399]
    check_reply(model, prompt, arrived[0].result())


def test_nothing_is_fetched_for_a_request_that_keeps_nothing_or_that_could_not_use_it(vocabulary, chunks, new_engine):
    engine = new_engine(speculation=0.08)
    then_idle(engine, 0, keep=False)
    then_idle(engine, 0, reuse="off")
    for tokens in TEXTS[1:]:
        vocabulary.publish(text(tokens), opening=False)
    then_idle(engine, 0)
    assert engine.stats().built_tokens == 150
    then_idle(engine, 0, reuse="blend")
    assert engine.stats().built_tokens == 150 + head_cost(150)


def test_under_exact_plain_chunks_are_fetched_for_a_prompt_that_starts_with_one(vocabulary, chunks, new_engine):
    for tokens in TEXTS:
        vocabulary.publish(text(tokens), opening=False)
    engine = new_engine(speculation=0.08)
    for tokens in TEXTS[:2]:
        ask(engine, [*HEADER, *tokens, 7])
        engine._loop.wait_until_idle()
    assert engine.stats().useful_prefetched_tokens == 150


def test_a_profile_learns_a_tenants_habit_and_is_erased_with_it(vocabulary, new_engine):
    vocabulary.publish_many(map(text, TEXTS), opening=True)
    engine = new_engine(kv_tokens=400, speculation=0.4)

    def follows_the_first():
        flush(engine)
        engine._loop.wait_until_idle()
        then_idle(engine, 0, profile=True)
        return resident(engine)[3]

    for number in (0, 3, 0, 3):
        then_idle(engine, number, profile=True)
    assert follows_the_first() == 150
    engine.forget("a")
    assert follows_the_first() == 0
