"""Who gets which blocks, from vLLM's real scheduler."""

import pytest

from service.tenancy.modes import Modes
from tests.service.connector.support import OPENING, PRIVATE, WHOLE, each_place, publish
from tests.support import HEADER, text


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("ranks", [1, 2])
@each_place
def test_a_second_tenant_hits_the_opening_and_not_the_first_ones_text(start, vocabulary, ranks, overlap, place):
    engine = start(ranks=ranks, overlap=overlap, **place)
    publish(vocabulary)
    receipt = engine.warm(OPENING).receipt
    assert (receipt.outcome, receipt.held_tokens, receipt.built_tokens) == ("held", WHOLE, WHOLE)

    first, second, again = (engine.ask(tenant, OPENING + PRIVATE) for tenant in ("acme", "bolt", "acme"))

    assert (first.cached, first.computed, first.params) == (WHOLE, 240 - WHOLE, None)
    assert (second.cached, second.computed) == (WHOLE, 240 - WHOLE)
    assert again.cached == 224


@pytest.mark.parametrize("salt", [None, "any salt"])
def test_public_blocks_go_to_any_salt(start, vocabulary, salt):
    engine = start()
    publish(vocabulary)
    engine.warm(OPENING)
    assert engine.send(OPENING + PRIVATE, salt).cached == WHOLE


def test_a_chunk_that_is_no_opening_is_built_behind_the_header(start, vocabulary):
    engine = start()
    vocabulary.publish(text(OPENING))
    assert engine.warm(OPENING).receipt.outcome == "unpublished"
    assert engine.warm(HEADER + OPENING).receipt.outcome == "held"
    assert engine.ask("acme", HEADER + OPENING + PRIVATE).cached == WHOLE


def test_nothing_is_kept_from_a_tenant_whatever_it_sends(start, vocabulary, salts):
    engine = start()
    publish(vocabulary)
    claims = {"extra_args": {"kv_transfer_params": {"token_dedup": {"version": 1}, "do_remote_decode": True}}}
    almost = salts.for_warm_up()[:-32] + "0" * 32

    replies = [engine.send(OPENING, salt, sampling=claims) for salt in (salts.for_tenant("acme"), almost, None)]

    assert [(reply.cached, reply.params) for reply in replies] == [(0, None)] * 3
    assert not engine.holds_any()


@pytest.mark.parametrize("tokens", [PRIVATE, [*OPENING, 11], [*OPENING[:-1], 9], OPENING + PRIVATE])
def test_nothing_is_kept_from_a_warm_up_with_any_other_token(start, vocabulary, tokens):
    engine = start()
    publish(vocabulary)
    assert engine.warm(tokens).receipt.outcome == "unpublished"
    assert not engine.holds_any()


@pytest.mark.parametrize(
    ("length", "cached"), [(1, 0), (17, 16), (64, 48), (65, 64), (127, 112), (128, 112), (129, 128)]
)
def test_the_last_token_is_always_computed(start, vocabulary, length, cached):
    engine = start()
    publish(vocabulary)
    engine.warm(OPENING)
    reply = engine.ask("acme", OPENING[:length])
    assert (reply.cached, reply.computed) == (cached, length - cached)


def test_a_hit_ends_at_the_block_with_the_first_other_token(start, vocabulary):
    engine = start()
    publish(vocabulary)
    engine.warm(OPENING)
    assert engine.ask("acme", [*OPENING[:100], 9, *OPENING[101:]]).cached == 96


def test_a_hit_goes_on_from_what_vllm_has_itself(start, vocabulary):
    engine = start()
    engine.ask("acme", OPENING[:40])
    publish(vocabulary)
    engine.warm(OPENING)
    assert engine.ask("acme", OPENING + PRIVATE).cached == WHOLE


@each_place
def test_a_groups_blocks_go_to_its_members_alone(start, vocabulary, salts, place):
    engine = start(**place)
    extended = OPENING + PRIVATE
    publish(vocabulary)
    publish(vocabulary, extended, scope="group:legal")
    vocabulary.add_member("legal", "acme")
    vocabulary.add_member("sales", "bolt")
    engine.warm(extended)
    rotated = salts.for_tenant("acme")
    salts.rotate("acme")
    others = [salts.for_tenant("bolt"), "acme", rotated, None]

    assert [engine.send([*extended, 11], salt).cached for salt in others] == [WHOLE] * 4
    assert engine.send([*extended, 11], salts.for_tenant("acme", "one user")).cached == 240


def test_a_tenants_own_chunk_takes_no_memory(start, vocabulary):
    engine = start()
    publish(vocabulary, scope="tenant:acme")
    assert engine.warm(OPENING).receipt.outcome == "unpublished"
    assert not engine.holds_any()


@pytest.mark.parametrize("mode", ["bypass", "shadow"])
@each_place
def test_a_tenant_that_is_not_rolled_out_gets_nothing(start, vocabulary, mode, place):
    engine = start(**place)
    publish(vocabulary)
    Modes(vocabulary).set(None, mode, "admin")
    Modes(vocabulary).set("bolt", "on", "admin")
    engine.warm(OPENING)
    assert [engine.ask(tenant, OPENING).cached for tenant in ("acme", "bolt")] == [0, WHOLE]


def test_prompt_logprobs_are_computed_in_full(start, vocabulary):
    engine = start()
    publish(vocabulary)
    engine.warm(OPENING)
    assert engine.ask("acme", OPENING, sampling={"prompt_logprobs": 1}).computed == len(OPENING)


def test_the_warm_ups_own_salt_reaches_no_public_block(start, vocabulary, salts):
    engine = start()
    publish(vocabulary)
    engine.warm(OPENING)
    assert engine.send(OPENING + PRIVATE, salts.for_warm_up()).cached == 0


def test_cache_aware_admission_sees_the_hit(start, vocabulary, salts):
    engine = start()
    publish(vocabulary)
    engine.warm(OPENING)
    waiting = engine.add(OPENING + PRIVATE, salts.for_tenant("acme"))
    assert engine.scheduler.kv_cache_manager.get_num_cached_tokens(waiting.request) == WHOLE
