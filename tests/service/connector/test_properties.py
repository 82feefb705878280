"""What must hold for any traffic, in vLLM's real scheduler. The stand-in checks each read's KV, and who wrote it."""

import random

import pytest

from tests.service.connector.support import OPENING, PRIVATE, SPARSE, publish
from tests.support import ids

LONG = ids(1, 272)  # It ends with a block.
TEXTS = [LONG, LONG[:80] + PRIVATE, LONG[:150], ids(3, 130)]
ENGINES = [
    *({"kind": kind} for kind in ["full", "two sizes", *SPARSE]),
    *({"kind": kind, "overlap": True} for kind in ("full", "sliding", "recurrent", "partial blocks")),
    {"kind": "full", "drafts": 2, "lookahead": 1},
    {"kind": "all three", "drafts": 2, "lookahead": 1, "overlap": True},
]
each_engine = pytest.mark.parametrize("settings", ENGINES, ids=lambda settings: " ".join(map(str, settings.items())))


def prompt(rng):
    """It leaves a published text anywhere, often near a block's end, and goes on as other tenants' prompts do."""
    published = rng.choice(TEXTS)
    left = rng.choice([len(published), rng.randrange(1, len(published)), 16 * rng.randint(4, 9) + rng.randint(-1, 1)])
    return published[:left] + PRIVATE[: rng.choice([0, 0, 1, 15, 16, 17, 90])]


def crowd(engine, salts, rng, requests, between=lambda: None):
    """Other tenants' overlapping requests, some aborted, some with logprobs of the prompt, which skip the cache."""
    replies = []
    for _ in range(requests):
        between()
        salt = rng.choice([None, "a salt", *(salts.for_tenant(f"tenant {n}") for n in rng.sample(range(12), 4))])
        sampling = {"prompt_logprobs": 1} if rng.random() < 0.1 else {}
        replies.append(engine.add(prompt(rng), salt, max_tokens=rng.choice([1, 20, 70]), sampling=sampling))
        if rng.random() < 0.1:
            engine.abort(rng.choice(replies[-4:]))
        for _ in range(rng.randrange(8)):
            engine.step()
    engine.run()
    return replies


def tight(start, settings, **more):
    """An engine with room for the pins, and for little more than one longest request."""
    roomy = start(**settings, pinned_share=1)
    longest = roomy.blocks - roomy.probe().budget_blocks
    pins = {"only recurrent": 8, "partial blocks": 24, "recurrent": 45}.get(settings["kind"], 70)
    return start(**settings, blocks=longest + pins, pinned_share=1, checkpoint_tokens=96, **more)


@each_engine
def test_a_hit_never_depends_on_what_other_tenants_have_sent(start, vocabulary, salts, settings):
    from tests.service.connector.engine import next_token

    quiet, busy = tight(start, settings), tight(start, settings)
    for number, tokens in enumerate(TEXTS):
        publish(vocabulary, tokens, scope="group:legal" if number == 2 else "public")
    vocabulary.add_member("legal", "tenant 0")
    for engine in (quiet, busy):
        for tokens in TEXTS:
            engine.warm(tokens)
    rng, hits = random.Random(1), []
    for turn in range(12):
        # The newcomer sends another's very prompt, with the reply that it got.
        sent = list(crowd(busy, salts, rng, 4)[-1].request.prompt_token_ids)
        sent += [next_token(len(sent) + n) for n in range(rng.choice([0, 20]))]
        alone, beside = (engine.ask(f"newcomer {turn}", sent) for engine in (quiet, busy))
        assert (beside.cached, beside.computed) == (alone.cached, alone.computed)
        assert any(sent[: alone.cached] == tokens[: alone.cached] for tokens in TEXTS)
        hits.append(alone.cached)
    assert max(hits) >= 128


@each_engine
def test_no_tenant_reads_wrong_or_foreign_kv_while_text_comes_and_goes(start, vocabulary, salts, settings):
    engine, rng, published = tight(start, settings, ranks=2), random.Random(2), {}

    def change():
        which, action = rng.randrange(len(TEXTS)), rng.random()
        if which not in published:
            published[which] = publish(vocabulary, TEXTS[which])
            engine.add(TEXTS[which], salts.for_warm_up())
        elif action < 0.05:
            vocabulary.remove(published.pop(which))
        elif action < 0.2:
            engine.add(TEXTS[which][: rng.choice([104, 200, 300])], salts.for_warm_up())
        elif action < 0.3 and not engine._in_flight and engine.scheduler.running:
            engine.scheduler._preempt_request(engine.scheduler.running.pop(), 0)

    replies = crowd(engine, salts, rng, 60, change)
    for chunk in published.values():
        vocabulary.remove(chunk)

    assert sum(bool(reply.cached) for reply in replies) > 10
    assert all(reply.request.is_finished() for reply in replies)
    assert engine.ask("newcomer", LONG).cached == engine.blocks_in_use == 0


@pytest.mark.parametrize("overlap", [False, True])
def test_blocks_from_host_memory_are_right_under_preemption_and_loss(start, vocabulary, salts, overlap):
    engine, rng = start(blocks=40, ranks=2, overlap=overlap), random.Random(5)
    for tokens in TEXTS:
        publish(vocabulary, tokens)

    def change():
        if (action := rng.random()) < 0.3:
            engine.add(rng.choice(TEXTS), salts.for_warm_up())
        elif action < 0.35 and engine.stores()[1]:
            engine.stores()[1].popitem()

    replies = crowd(engine, salts, rng, 80, change)
    engine.scheduler.reset_prefix_cache(reset_connector=True)

    assert sum((reply.cached or 0) > 16 * 7 for reply in replies) > 10  # Past the budget of seven blocks.
    assert any(reply.request.num_preemptions for reply in replies)


@pytest.mark.parametrize("kind", ["full", *SPARSE])
@pytest.mark.parametrize("length", [143, 144, 145, 150])
def test_a_reply_to_published_text_alone_stays_under_its_salt_after_preemption(start, vocabulary, salts, kind, length):
    engine = start(kind=kind)
    publish(vocabulary)
    engine.warm(OPENING)
    first = engine.add(OPENING[:length], salts.for_tenant("acme"), max_tokens=80)
    engine.run(until=lambda: len(first.tokens) == 40)
    engine.scheduler._preempt_request(engine.scheduler.running.pop(), 0)
    engine.run()

    conversation = OPENING[:length] + first.tokens
    assert engine.ask("bolt", conversation).cached == min(length, 144) // 16 * 16
    assert engine.ask("acme", conversation).cached >= 176 or kind == "only sliding"  # vLLM keeps no reply's window.


@pytest.mark.parametrize("kind", ["full", *SPARSE])
def test_traffic_that_fills_the_pool_evicts_no_pinned_block(start, vocabulary, kind):
    engine = tight(start, {"kind": kind})
    publish(vocabulary)
    engine.warm(OPENING)
    for seed in range(3, 12):
        assert len(engine.ask("acme", ids(seed, 510)).tokens) == 1  # As long as vLLM accepts.
    assert engine.ask("bolt", OPENING).cached == 144


@pytest.mark.parametrize("kind", ["full", *SPARSE])
def test_a_tenant_that_had_a_hit_and_then_computes_the_opening_writes_no_public_hash(start, vocabulary, salts, kind):
    engine = start(kind=kind)
    chunk = publish(vocabulary)
    engine.warm(OPENING)
    resumed = engine.add(OPENING, salts.for_tenant("acme"), max_tokens=40)
    engine.run(until=lambda: len(resumed.tokens) == 20)
    vocabulary.remove(chunk)
    engine.scheduler._preempt_request(engine.scheduler.running.pop(), 0)
    engine.probe()
    assert (resumed.cached, resumed.request.is_finished()) == (144, True)

    publish(vocabulary)
    engine.warm(OPENING)  # The stand-in fails if it reads a block of the tenant's.

    assert engine.ask("bolt", OPENING + resumed.tokens).cached == 144
