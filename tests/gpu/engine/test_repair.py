"""How much of what is moved gets recomputed, and which copy of a text is moved."""

import numpy as np
import pytest

from dedup import DedupError
from gpu import Usage
from tests.gpu.support import assert_close, check_reply, engine_of, stock_logits, tiny_model
from tests.support import ids, text

DOCUMENT, QUESTION = ids(1, 200), ids(2, 40)


def blend(engine, prompt, tenant="a"):
    return engine.generate(prompt, tenant=tenant, reuse="blend", max_tokens=1)


@pytest.mark.slow
def test_a_lower_tolerance_computes_more_and_comes_closer(model, vocabulary, new_engine):
    vocabulary.publish(text(DOCUMENT))
    prompts = [[*ids(seed, 150), *DOCUMENT, *ids(seed + 20, 32)] for seed in range(10, 18)]

    def outcome(engine):
        states = [engine.prefill(prompt, tenant=str(n), reuse="blend") for n, prompt in enumerate(prompts)]
        errors = [(s.logits - stock_logits(model, p)[-1]).norm() for s, p in zip(states, prompts, strict=True)]
        return sum(state.usage.computed_tokens for state in states), float(sum(errors))

    work, errors = zip(*(outcome(new_engine(tolerance=tolerance)) for tolerance in (1, 0.03, 1e-9)), strict=True)
    assert 8 * (150 + 32 + 11) == work[0] < work[1] < work[2] == 8 * 382
    assert errors[0] > errors[1] > 1e-2 > errors[2]


def test_what_a_sliding_window_hides_from_the_probe_is_repaired_too(vocabulary):
    vocabulary.publish(text(DOCUMENT))
    model, prompt = tiny_model("mistral", sliding_window=100, num_hidden_layers=4), [*ids(3, 99), *DOCUMENT, *QUESTION]
    reply = blend(engine_of(model, vocabulary, tolerance=1e-6), prompt)
    assert 0 < reply.usage.moved_tokens < 20  # The probe sees only the last 70.
    assert_close(reply.logprobs, stock_logits(model, prompt)[-1].log_softmax(-1)[reply.tokens], 1e-3)


def test_an_own_passage_is_repaired_as_far_as_its_samples_show_it_to_be_stale(new_engine):
    def behind(before):
        engine = new_engine()
        blend(engine, [*ids(3, 60), *DOCUMENT])
        return blend(engine, [*before, *DOCUMENT, *QUESTION]).usage

    edited, replaced = behind([*ids(3, 30), 7, *ids(3, 60)[31:]]), behind(ids(4, 200))
    assert edited.moved_tokens > 200 > 100 > replaced.moved_tokens
    assert replaced.computed_tokens == 440 - replaced.moved_tokens + (1 + 200 // 32) + 11


def test_the_tokens_right_after_an_edit_are_recomputed_at_any_tolerance(model, new_engine):
    engine, edited = new_engine(tolerance=1), [*ids(3, 59), 8, *DOCUMENT, *QUESTION]
    blend(engine, [*ids(3, 59), 7, *DOCUMENT])
    blended, full = (engine.prefill(edited, tenant="a", reuse=reuse) for reuse in ("blend", "off"))
    errors = (blended.cache.layers[-1].values - full.cache.layers[-1].values).abs().amax((0, 1, 3))
    assert errors[:76].max() < 1e-4 < errors[76]
    assert blended.usage.moved_tokens == 200 - 16
    assert 0 < blended.estimated_kl <= 1


@pytest.mark.parametrize(("lengths", "gap"), [([96], 0), ([300], 0), ([64, 64], 9), ([64, 64, 64], 0), ([70] * 5, 20)])
@pytest.mark.parametrize("is_published", [False, True])
def test_at_no_tolerance_does_blend_compute_a_twentieth_more_than_exact(
    vocabulary, new_engine, lengths, gap, is_published
):
    engine, passages = new_engine(tolerance=1), [ids(10 + n, length) for n, length in enumerate(lengths)]
    prompt = [7, *(token for n, passage in enumerate(passages) for token in (*passage, *ids(30 + n, gap))), *ids(2, 32)]
    if is_published:
        vocabulary.publish_many(map(text, passages))

    def computed(tolerance):
        engine.forget("a")
        for n, passage in enumerate([] if is_published else passages):
            blend(engine, [8 + n, *passage])
        return engine.generate(
            prompt, tenant="a", reuse="blend", max_tokens=1, tolerance=tolerance
        ).usage.computed_tokens

    costs = [computed(tolerance) / len(prompt) for tolerance in np.geomspace(1e-7, 1, 15).tolist()]
    assert costs[-1] < 0.8 < 1 <= max(costs) <= 1.05


def test_a_published_passage_that_the_prompt_has_already_said_is_sampled(vocabulary, new_engine):
    vocabulary.publish(text(DOCUMENT))
    fresh, repeated = (
        blend(new_engine(tolerance=1), [7, *before, 8, *DOCUMENT, *QUESTION]).usage
        for before in (ids(3, 50), DOCUMENT[70:120])
    )
    assert (fresh.computed_tokens, repeated.computed_tokens) == (92 + 11, 92 + 11 + 5)


@pytest.mark.parametrize(("moved", "probe"), [(96, 6), (200, 11), (607, 31), (700, 32)])
def test_a_probe_costs_at_most_a_twentieth_of_a_full_prefill(vocabulary, new_engine, moved, probe):
    vocabulary.publish(text(document := ids(1, moved)))
    usage = blend(new_engine(tolerance=1, kv_tokens=3000), [7, *document, *ids(2, 32)]).usage
    assert usage.computed_tokens - (usage.prompt_tokens - usage.cached_tokens) == probe <= usage.prompt_tokens / 20


def test_where_the_tolerance_leaves_nothing_to_save_no_probe_is_run(model, vocabulary, new_engine):
    vocabulary.publish(text(DOCUMENT))
    reply = blend(new_engine(tolerance=1e-9), prompt := [*ids(3, 50), *DOCUMENT, *QUESTION])
    assert (reply.usage, reply.estimated_kl) == (Usage(290, 0, 0, 290), 0)
    check_reply(model, prompt, reply)


def test_a_request_may_lower_the_tolerance_and_is_told_the_estimate(vocabulary, engine):
    vocabulary.publish(text(DOCUMENT))
    prompt, asked = [*ids(3, 50), *DOCUMENT, *QUESTION], (None, 1, 0.01)
    usual, higher, lower = (
        engine.generate(prompt, tenant=str(t), reuse="blend", max_tokens=1, tolerance=t) for t in asked
    )
    assert usual == higher
    assert 0.009 < lower.estimated_kl <= 0.01 < 0.018 < usual.estimated_kl <= 0.02
    assert 0 < lower.usage.moved_tokens < usual.usage.moved_tokens
    assert engine.generate(prompt, tenant="a", max_tokens=1).estimated_kl == 0


def test_a_lower_tolerance_inherits_no_looser_turn_and_its_own_path_takes_that_ones_place(vocabulary, engine):
    vocabulary.publish(text(DOCUMENT))
    prompt = [*ids(3, 50), *DOCUMENT, *QUESTION]
    loose, inherited, strict, again, usual = (
        engine.generate([*prompt, *[7] * turn], tenant="a", reuse="blend", max_tokens=1, tolerance=tolerance)
        for turn, tolerance in enumerate((None, None, 0.01, 0.01, None))
    )
    assert (inherited.usage.computed_tokens, inherited.estimated_kl) == (1, loose.estimated_kl)
    assert strict.estimated_kl <= 0.01 < loose.estimated_kl
    assert [reply.miss_reason for reply in (inherited, strict, again)] == [None, "diverged", None]
    assert [(r.usage.computed_tokens, r.estimated_kl) for r in (again, usual)] == [(1, strict.estimated_kl)] * 2


def test_a_fixed_share_gives_no_estimate(vocabulary, new_engine):
    vocabulary.publish(text(DOCUMENT))
    assert blend(new_engine(repair=0.2), [7, *DOCUMENT, *QUESTION]).estimated_kl is None


def test_a_move_too_short_to_pay_for_its_probe_is_declined_and_the_reply_is_exact(model, vocabulary, engine):
    vocabulary.publish(text(DOCUMENT[:95]))
    reply = blend(engine, prompt := [7, *DOCUMENT[:95], *QUESTION])
    assert (reply.usage, reply.chunk_tokens, engine.stats().built_tokens) == (Usage(136, 0, 0, 136), {}, 0)
    check_reply(model, prompt, reply)
    assert engine.generate(prompt, tenant="a", max_tokens=1).usage.cached_tokens == 135


def test_slots_that_the_probe_finds_unneeded_go_to_other_requests(vocabulary, new_engine):
    engine = new_engine(kv_tokens=900, tolerance=1)
    vocabulary.publish(text(DOCUMENT))
    first = engine.submit([7, *DOCUMENT, *QUESTION], tenant="a", reuse="blend", max_tokens=30)
    second = engine.submit(ids(3, 600), tenant="b", max_tokens=30)
    while engine.step() and not second.tokens:
        pass
    assert 0 < len(first.tokens) < 10
    assert engine.stats().preemptions == 0
    while engine.step():
        pass


def test_a_move_that_was_computed_whole_serves_the_next_turn_as_the_tenants_own(vocabulary, new_engine):
    chunk, engine = vocabulary.publish(text(DOCUMENT)), new_engine()
    first = engine.generate(
        [*ids(3, 300), *DOCUMENT, *QUESTION], tenant="a", reuse="blend", max_tokens=1, tolerance=1e-9
    )
    assert (first.usage.moved_tokens, first.chunk_tokens) == (0, {chunk: 0})
    prompt = [*ids(3, 300), *ids(4, 20), *DOCUMENT, *QUESTION]
    own, others = blend(engine, prompt), blend(engine, prompt, "b")
    assert (own.chunk_tokens, others.chunk_tokens) == ({}, {chunk: others.usage.moved_tokens})
    assert own.usage.moved_tokens > 64


def test_an_own_copy_that_stood_as_a_repeat_yields_to_the_published_one(vocabulary, new_engine):
    chunk, engine = vocabulary.publish(text(DOCUMENT)), new_engine(repair=0)
    pieces = [token for start in range(0, 200, 50) for token in (*DOCUMENT[start : start + 50], 9)]
    engine.generate([*pieces, *DOCUMENT, *ids(5, 100)], tenant="a", max_tokens=1)
    reply = blend(engine, [7, *DOCUMENT, *ids(5, 100), *QUESTION])
    assert (reply.chunk_tokens, reply.usage.moved_tokens) == ({chunk: 200}, 300)


def test_a_published_match_fills_in_around_the_tenants_own_copy_of_its_middle(vocabulary, new_engine):
    chunk, engine = vocabulary.publish(text(DOCUMENT)), new_engine(repair=0)
    engine.generate([8, *DOCUMENT[60:130]], tenant="a", max_tokens=1)
    reply = blend(engine, prompt := [7, *DOCUMENT, *QUESTION])
    assert (reply.chunk_tokens, reply.usage.moved_tokens) == ({chunk: 130}, 200)
    # The first layer's KV follows from a token and its position alone, so it shows any slot that is out of place.
    moved, full = (engine.prefill(prompt, tenant="a", reuse=reuse).cache.layers[0] for reuse in ("blend", "off"))
    assert_close(moved.keys, full.keys, 5e-4)


@pytest.mark.parametrize("tolerance", [0, -1, 2, float("nan"), "0.1", None, True])
def test_a_bad_tolerance_is_refused(new_engine, tolerance):
    with pytest.raises(DedupError, match="tolerance must be above 0"):
        new_engine(tolerance=tolerance)
    if tolerance is not None:
        with pytest.raises(DedupError, match="tolerance must be above 0"):
            new_engine().generate([7], tenant="a", tolerance=tolerance)
