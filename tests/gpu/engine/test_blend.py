import numpy as np
import pytest
import torch
from transformers import DynamicCache

from gpu import Usage
from tests.gpu.support import DEVICE, assert_close, check_reply, head_cost, stock_logits, stock_movable
from tests.support import ids, text

DOCUMENT, QUESTION = ids(1, 200), ids(2, 40)


@pytest.fixture
def new_engine(new_engine):
    """At a fixed share, so that the counts can be worked out by hand."""
    return lambda **settings: new_engine(**{"repair": 0.15, **settings})


def blend(engine, prompt, tenant="a", max_tokens=1):
    return engine.generate(prompt, tenant=tenant, reuse="blend", max_tokens=max_tokens)


@torch.no_grad()
def stock_cache(model, tokens, start=0):
    cache, positions = DynamicCache(), torch.arange(start, start + len(tokens), device=DEVICE)[None]
    model(torch.tensor([tokens], device=DEVICE), position_ids=positions, past_key_values=cache)
    return cache


@torch.no_grad()
def stock_continuation(model, caches, tokens, start):
    """The stock model's output for `tokens` at `start`, over pieces of caches given as (cache, slice)."""
    joined = DynamicCache()
    for layer in range(model.config.num_hidden_layers):
        keys, values = (
            torch.cat([getattr(cache.layers[layer], name)[:, :, part] for cache, part in caches], 2)
            for name in ("keys", "values")
        )
        joined.update(keys, values, layer)
    positions = torch.arange(start, start + len(tokens), device=DEVICE)[None]
    inputs = torch.tensor([tokens], device=DEVICE)
    return model(inputs, position_ids=positions, past_key_values=joined, output_attentions=True)


def test_usage_counts_the_probe_and_the_repairs(vocabulary, engine):
    vocabulary.publish(text(DOCUMENT))
    usage = blend(engine, [*ids(3, 25), *DOCUMENT, *QUESTION]).usage
    assert usage == Usage(prompt_tokens=265, cached_tokens=170, moved_tokens=170, computed_tokens=25 + 30 + 40 + 11)


def test_without_repair_the_result_is_stock_attention_over_the_mean_of_the_chunks_builds(model, vocabulary, new_engine):
    vocabulary.publish(text(DOCUMENT))
    state = new_engine(repair=0).prefill([*ids(3, 25), *DOCUMENT[50:], *QUESTION], tenant="a", reuse="blend")
    pieces = [
        (stock_cache(model, ids(3, 25)), slice(None)),
        (stock_movable(model, DOCUMENT, -25)[0], slice(50, None)),
    ]
    assert_close(state.logits, stock_continuation(model, pieces, QUESTION, 175).logits[0, -1], 2e-4)


def test_the_repairs_follow_the_stock_models_attention_times_the_spread_of_its_builds(model, vocabulary, engine):
    vocabulary.publish(text(DOCUMENT))
    state = engine.prefill([*ids(3, 25), *DOCUMENT, *QUESTION], tenant="a", reuse="blend")
    mean, builds = stock_movable(model, DOCUMENT, 25)
    probe = stock_continuation(
        model, [(stock_cache(model, ids(3, 25)), slice(None)), (mean, slice(None))], QUESTION[-11:], 254
    )
    attended = sum(layer[0].sum((0, 1)) for layer in probe.attentions)[25:225]
    spread = sum(
        (getattr(one, name)[0, :, -200:] - getattr(both, name)[0]).square().sum((0, 2))
        / getattr(both, name)[0].square().sum((0, 2))
        for one, both in zip(builds[0].layers, mean.layers, strict=True)
        for name in ("keys", "values")
    )
    change = (state.cache.layers[1].values[0, :, 25:225] - mean.layers[1].values[0]).abs().amax((0, 2))
    assert (change > 1e-3).nonzero().flatten().tolist() == sorted((attended * spread).topk(30).indices.tolist())


def test_more_repair_comes_closer_to_a_full_prefill(model, vocabulary, new_engine):
    vocabulary.publish(text(DOCUMENT))
    prompts = [[*ids(seed, 60), *DOCUMENT, *ids(seed + 20, 32)] for seed in range(10, 20)]

    def error(engine):
        states = [engine.prefill(prompt, tenant=str(n), reuse="blend") for n, prompt in enumerate(prompts)]
        return sum(float((s.logits - stock_logits(model, p)[-1]).norm()) for s, p in zip(states, prompts, strict=True))

    none, some, most = (error(new_engine(repair=share)) for share in (0, 0.3, 0.9))
    assert none > some > most > 0


def test_eight_tenants_at_eight_offsets_hold_one_copy_and_their_repairs(vocabulary, engine):
    vocabulary.publish(text(DOCUMENT))
    offsets = [3 + 11 * tenant for tenant in range(8)]
    for tenant, offset in enumerate(offsets):
        blend(engine, [*ids(tenant + 10, offset), *DOCUMENT, *QUESTION], str(tenant))
    stats = engine.stats()
    assert stats.built_tokens == head_cost(200)
    assert stats.cached_tokens == 202 + sum(offset + 30 + 40 for offset in offsets)


def test_one_chunk_serves_two_places_in_one_prompt(model, vocabulary, new_engine):
    vocabulary.publish(text(DOCUMENT))
    prompt = [7, *DOCUMENT, 8, *DOCUMENT, *QUESTION]
    engine = new_engine()
    assert (blend(engine, prompt).usage.moved_tokens, engine.stats().built_tokens) == (340, head_cost(200))
    check_reply(model, prompt, blend(new_engine(repair=1), prompt, max_tokens=3))


def test_a_match_that_ends_the_prompt_leaves_the_tail_to_be_computed(vocabulary, new_engine):
    vocabulary.publish(text(DOCUMENT))
    assert blend(new_engine(repair=0), [7, *DOCUMENT]).usage == Usage(201, 168, 168, 33)


def test_a_next_turn_inherits_the_table_and_repairs_nothing_again(vocabulary, engine):
    vocabulary.publish(text(DOCUMENT))
    first = [7, *DOCUMENT, *QUESTION]
    reply = blend(engine, first, max_tokens=6)
    again = blend(engine, first + reply.tokens[:3], max_tokens=3)
    assert again.tokens == reply.tokens[3:]
    assert_close(again.logprobs, reply.logprobs[3:])
    assert blend(engine, [*first, *reply.tokens, *ids(3, 10)]).usage == Usage(257, 246, 245, 11)


def test_blended_kv_never_answers_an_exact_request(model, vocabulary, engine):
    vocabulary.publish(text(DOCUMENT))
    prompt = [*ids(3, 25), *DOCUMENT, *QUESTION]
    reply = blend(engine, prompt, max_tokens=4)
    blend(engine, prompt := [*prompt, *reply.tokens, 9])
    exact = engine.generate(prompt, tenant="a", max_tokens=3)
    assert (exact.usage.cached_tokens, exact.usage.moved_tokens) == (25, 0)
    check_reply(model, prompt, exact)


def test_history_moves_a_tenants_own_run_from_where_it_was_first_computed(model, new_engine):
    engine = new_engine(repair=0)
    engine.generate(first := [*ids(3, 70), *DOCUMENT], tenant="a", max_tokens=1)
    state = engine.prefill([*ids(4, 5), *DOCUMENT, *QUESTION], tenant="a", reuse="blend")
    assert (state.usage.moved_tokens, engine.stats().cached_tokens) == (200, 270 + 45)
    pieces = [(stock_cache(model, ids(4, 5)), slice(None)), (stock_cache(model, first, -65), slice(70, None))]
    assert_close(state.logits, stock_continuation(model, pieces, QUESTION, 205).logits[0, -1], 2e-4)


def test_history_dies_with_its_slots_and_what_is_left_still_serves(new_engine):
    engine = new_engine(kv_tokens=500, repair=0)
    blend(engine, DOCUMENT)
    engine.generate(ids(5, 380), tenant="b", max_tokens=1)  # Takes the last 80 of its slots.
    engine.forget("b")
    assert blend(engine, [7, *DOCUMENT, *QUESTION]).usage.moved_tokens == 120
    engine.generate(ids(6, 499), tenant="b", max_tokens=1)
    assert blend(engine, [8, *DOCUMENT, *QUESTION]).usage.moved_tokens == 0
    assert blend(engine, [9, *DOCUMENT, *ids(7, 40)]).usage.moved_tokens == 200


def test_a_move_that_cannot_fit_is_literal_whatever_is_resident(model, vocabulary, new_engine):
    long = vocabulary.publish(text(ids(8, 400)))
    prompt = [7, *ids(8, 400)[300:], *QUESTION]
    engine = new_engine(kv_tokens=977)  # One short of the chunk, 520 to build its head, 15 repairs and 41 literals.
    engine.warm(long)
    reply = blend(engine, prompt)
    assert reply.usage == Usage(141, 0, 0, 141)
    check_reply(model, prompt, reply)
    assert blend(new_engine(kv_tokens=978), prompt).usage.moved_tokens == 85


def test_one_off_traffic_does_not_flush_documents(vocabulary, new_engine):
    documents = [ids(seed, 70) for seed in range(10)]
    engine, random = new_engine(kv_tokens=3200), np.random.default_rng(0)
    engine.warm(vocabulary.publish_many(map(text, documents)), blend=True)
    built = engine.stats().built_tokens
    reused = []
    for turn in range(150):
        chosen = [token for number in random.permutation(10)[:3] for token in documents[number]]
        reused.append(blend(engine, [*ids(100 + turn, 5), *chosen, *ids(turn + 11, 32)]).usage.cached_tokens)
        engine.generate(ids(1000 + turn, 150), tenant="flood", max_tokens=1)
    assert sum(reused[-50:]) >= 0.98 * sum(reused[:50])
    assert engine.stats().built_tokens == built


def test_a_flooding_tenant_evicts_its_own_blocks_and_not_a_quiet_tenants(new_engine):
    engine = new_engine(kv_tokens=800)
    blend(engine, DOCUMENT, "quiet")
    for seed in range(10, 40):
        blend(engine, ids(seed, 150), "flood")
    assert blend(engine, DOCUMENT, "quiet").usage.cached_tokens == 199
