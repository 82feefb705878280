"""The openings past the budget, which are copied from host memory into each tenant's blocks."""

import pytest

from tests.service.connector.support import OPENING, PRIVATE, WHOLE, out_of_memory, publish
from tests.support import ids


def test_a_hit_goes_on_from_the_pinned_blocks_into_host_memory(start, vocabulary):
    engine = start(pinned_share=4.5 / 199)
    publish(vocabulary)
    receipt = engine.warm(OPENING).receipt
    assert (receipt.outcome, receipt.held_tokens, receipt.pinned_blocks, receipt.host_blocks) == ("held", WHOLE, 4, 5)
    assert engine.ask("acme", OPENING + PRIVATE).cached == WHOLE
    assert engine.ask("bolt", OPENING[:120]).cached == 64  # Three more blocks would not repay a step.


def test_a_reset_before_the_save_leaves_nothing(start, vocabulary, salts):
    engine = start(pinned_share=0)
    publish(vocabulary)
    warm_up = engine.add(OPENING, salts.for_warm_up())
    engine.run(until=warm_up.request.is_finished)
    assert engine.scheduler.reset_prefix_cache()
    assert (engine.ask("acme", PRIVATE + OPENING).cached, engine.holds_any()) == (0, False)


def test_a_copy_that_was_loading_at_the_removal_is_taken_back_too(start, vocabulary, salts):
    engine = start(pinned_share=0)
    chunk = publish(vocabulary)
    engine.warm(OPENING)
    loading = engine.add(OPENING, salts.for_tenant("acme"), max_tokens=3)
    engine.step()
    vocabulary.remove(chunk)
    engine.ask("bolt", PRIVATE)
    assert (loading.cached, len(loading.tokens)) == (WHOLE, 3)
    assert engine.ask("acme", OPENING).cached == 0


def test_a_block_that_has_been_put_to_another_use_is_left_alone(start, vocabulary):
    engine = start(blocks=12)
    chunk = publish(vocabulary)
    engine.warm(OPENING)
    engine.ask("acme", OPENING)
    engine.ask("bolt", ids(3, 170))
    vocabulary.remove(chunk)
    assert engine.ask("bolt", ids(3, 170)).cached == 160


@pytest.mark.parametrize("overlap", [False, True])
def test_a_block_that_one_worker_lost_is_computed_and_warmed_again(start, vocabulary, overlap):
    engine = start(ranks=2, overlap=overlap, pinned_share=0)
    publish(vocabulary)
    epoch = engine.warm(OPENING).receipt.epoch
    engine.stores()[1].popitem()

    reply = engine.ask("acme", OPENING + PRIVATE, max_tokens=2)

    assert (reply.cached, reply.computed, len(reply.tokens)) == (0, 240, 2)
    assert engine.ask("bolt", OPENING).cached == WHOLE - 16
    assert engine.probe().epoch != epoch
    engine.warm(OPENING)
    assert engine.ask("core", OPENING).cached == WHOLE


def test_a_load_that_always_fails_is_tried_once(start, vocabulary, monkeypatch):
    engine = start(pinned_share=0)
    publish(vocabulary)
    engine.warm(OPENING)
    with monkeypatch.context() as patch:
        patch.setattr("service.connector.worker.copier.BlockCopier.write", out_of_memory)
        assert engine.ask("acme", OPENING).computed == len(OPENING)
    assert engine.ask("bolt", OPENING).cached == WHOLE


def test_a_failed_save_is_never_offered(start, vocabulary, monkeypatch):
    engine = start(pinned_share=0)
    publish(vocabulary)
    monkeypatch.setattr("service.connector.worker.copier.BlockCopier.read", out_of_memory)
    before = engine.probe()
    engine.warm(OPENING)
    assert engine.ask("acme", OPENING).cached == 0
    assert engine.probe().epoch != before.epoch
