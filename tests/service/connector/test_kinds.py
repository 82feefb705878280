"""One copy of an opening for every tenant, under each kind of KV cache."""

from contextlib import closing

import pytest

from tests.service.connector.support import DENSE, OPENING, PRIVATE, SPARSE, WHOLE, publish
from tests.support import ids

LONG = ids(1, 300)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("kind", [*DENSE, *SPARSE])
def test_tenants_read_the_same_blocks_of_the_opening_in_their_first_step(start, vocabulary, salts, kind, overlap):
    engine = start(kind=kind, overlap=overlap)
    publish(vocabulary)
    assert engine.warm(OPENING).receipt.held_tokens == WHOLE
    tables = []
    for tenant in ("acme", "bolt"):
        reply = engine.add(OPENING + PRIVATE, salts.for_tenant(tenant), max_tokens=5)
        engine.step()
        assert reply.computed > 0
        tables.append({block for group in engine.block_ids(reply) for block in group} & engine.pinned())
        engine.run()
        assert (reply.cached, reply.computed, reply.params) == (WHOLE, 240 - WHOLE, None)

    assert tables[0] == tables[1]
    assert len(tables[0]) >= {"only sliding": 3, "only recurrent": 1, "partial blocks": 2}.get(kind, 9)
    assert not any(engine.stores())
    assert engine.ask("acme", OPENING + PRIVATE).cached == 224


def test_groups_of_two_block_sizes_hit_where_both_end(start, vocabulary):
    engine = start(kind="two sizes")
    publish(vocabulary)
    engine.warm(OPENING)
    assert [engine.ask("acme", OPENING[:length] + PRIVATE).cached for length in (90, 150)] == [64, 128]
    assert len(engine.pinned()) == 8 + 4


@pytest.mark.parametrize("kind", ["full", *SPARSE])
def test_a_prompt_that_leaves_part_of_the_way_hits_up_to_a_checkpoint(start, vocabulary, kind):
    engine = start(kind=kind, checkpoint_tokens=128)
    publish(vocabulary, LONG)
    engine.warm(LONG)

    cached = [engine.ask(f"{left}", LONG[:left] + PRIVATE).cached for left in (127, 128, 250, 270, 288, 300)]

    assert cached == ([112, 128, 240, 256, 288, 288] if kind == "full" else [0, 128, 128, 256, 288, 288])


@pytest.mark.parametrize("kind", ["full", *SPARSE])
def test_the_next_turn_hits_what_the_tenant_computed_behind_a_checkpoint(start, vocabulary, kind):
    engine = start(kind=kind, checkpoint_tokens=128)
    publish(vocabulary, LONG)
    engine.warm(LONG)
    prompt = LONG[:200] + PRIVATE
    engine.ask("acme", prompt)
    assert engine.ask("acme", prompt + ids(3, 40)).cached == 288


@pytest.mark.parametrize("kind", SPARSE)
def test_a_prompt_that_differs_in_the_openings_last_token_still_hits(start, vocabulary, kind):
    engine = start(kind=kind)
    publish(vocabulary, LONG[:160])
    engine.warm(LONG[:160])
    assert engine.ask("acme", LONG[:159] + PRIVATE).cached == 144


@pytest.mark.parametrize("kind", ["sliding", "recurrent"])
def test_a_groups_checkpoint_inside_a_public_opening_does_not_show(start, vocabulary, kind):
    engine = start(kind=kind)
    publish(vocabulary, LONG)
    publish(vocabulary, LONG[:150], scope="group:legal")
    vocabulary.add_member("legal", "acme")
    for tokens in (LONG, LONG[:150]):
        engine.warm(tokens)
    assert [engine.ask(tenant, LONG[:200] + PRIVATE).cached for tenant in ("acme", "bolt")] == [144, 0]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("kind", ["full", "sliding", "recurrent"])
@pytest.mark.parametrize("lookahead", [0, 1, 3])
def test_a_drafters_blocks_are_shared_only_if_the_tokens_after_them_agree(start, vocabulary, kind, lookahead, overlap):
    engine = start(kind=kind, drafts=3, lookahead=lookahead, overlap=overlap)
    publish(vocabulary)
    engine.warm(OPENING)

    same, other = (
        engine.ask(f"{n}", OPENING[: WHOLE + n] + PRIVATE, max_tokens=40) for n in (lookahead, lookahead - 1)
    )

    assert (same.cached, other.cached) == (WHOLE, WHOLE - 16)
    assert same.request.num_output_tokens == 40


@pytest.mark.parametrize("kind", ["full", "sliding", "recurrent"])
def test_a_block_whose_look_ahead_token_was_generated_is_not_shared(start, vocabulary, salts, kind):
    engine = start(kind=kind, drafts=1, lookahead=1)
    publish(vocabulary, OPENING[:WHOLE])
    warm_up = engine.send(OPENING[:WHOLE], salts.for_warm_up(), max_tokens=4)
    assert engine.ask("acme", OPENING[:WHOLE] + warm_up.tokens + PRIVATE).cached == WHOLE - 16


@pytest.mark.parametrize("kind", ["states saved mid-step", "a windowed drafter", "a replayed window and a ring"])
def test_caches_that_the_stand_in_cant_model_hit_the_opening(vllm_config, vocabulary, salts, kind):
    from benchmarks.vllm_sharing.engine import Engine, attention, recurrent

    others = {
        "states saved mid-step": [recurrent("state", num_prefill_checkpoint_blocks=1, prefill_checkpoint_alignment=16)],
        "a windowed drafter": [attention("draft", "DFlashSlidingWindow", sliding_window=32, num_speculative_tokens=3)],
        "a replayed window and a ring": [
            attention("window", "SlidingWindow", sliding_window=32, bounded_replay=True),
            attention("ring", "CircularBuffer"),
        ],
    }
    publish(vocabulary)
    with closing(
        Engine(vllm_config, [attention("full"), *others[kind]], 200, db=str(vocabulary.database.path))
    ) as engine:
        receipts = [engine.send(OPENING[:length], salts.for_warm_up()).receipt for length in (142, 150)]
        assert [(receipt.outcome, receipt.held_tokens) for receipt in receipts] == [("held", 128), ("held", WHOLE)]
        replies = [engine.send(OPENING + PRIVATE, salts.for_tenant(tenant)) for tenant in ("acme", "bolt")]
        assert [reply.cached for reply in replies] == [WHOLE, WHOLE]
        assert engine.blocks_in_use == receipts[-1].pinned_blocks


@pytest.mark.parametrize(("kind", "groups"), [("full", 1), ("two sizes", 2), ("all three", 1), ("only recurrent", 0)])
def test_a_receipt_gives_the_kv_that_grows_with_a_prompt(start, kind, groups):
    one_group = 2 * 2 * 8 * 4  # Layers, keys and values, a head's size, and the bytes of a float.
    assert start(kind=kind).probe().token_bytes == groups * one_group
