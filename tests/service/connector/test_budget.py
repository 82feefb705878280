"""How many blocks are pinned, and which."""

import pytest

from tests.service.connector.support import BLOCK_BYTES, OPENING, WHOLE, publish
from tests.support import HEADER, ids, text

LATER = ids(3, 150)


def pinning(blocks):
    """Settings under which this many are pinned, and none goes to host memory."""
    return {"pinned_share": (blocks + 0.5) / 199, "memory_bytes": 1}


def test_the_budget_leaves_room_for_the_longest_request(start, vocabulary):
    engine = start(blocks=40, pinned_share=1, memory_bytes=1)
    publish(vocabulary)
    receipt = engine.warm(OPENING).receipt
    assert (receipt.outcome, receipt.pinned_blocks, receipt.budget_blocks) == ("full", 7, 39 - 512 // 16)
    assert len(engine.ask("acme", ids(4, 500), max_tokens=12).tokens) == 12


@pytest.mark.parametrize(
    "settings", [pinning(14), {"pinned_share": 0, "memory_bytes": 14 * BLOCK_BYTES + 1}], ids=["pinned", "host"]
)
def test_memory_is_bounded_and_goes_to_the_oldest_opening(start, vocabulary, settings):
    engine = start(**settings)
    chunk = publish(vocabulary)
    publish(vocabulary, LATER)

    receipts = [engine.warm(tokens).receipt for tokens in (LATER, OPENING)]

    assert [(receipt.outcome, receipt.held_tokens) for receipt in receipts] == [("full", 80), ("held", WHOLE)]
    stored = sum(block.untyped_storage().nbytes() for block in engine.stores()[0].values())
    assert stored + engine.blocks_in_use * BLOCK_BYTES == 14 * BLOCK_BYTES
    assert engine.ask("acme", LATER).cached == 80
    vocabulary.remove(chunk)
    assert engine.probe().epoch != receipts[0].epoch
    assert engine.warm(LATER).receipt.held_tokens == WHOLE


@pytest.mark.parametrize(("kind", "blocks"), [("full", 9), ("sliding", 12), ("recurrent", 11)])
def test_an_opening_takes_the_place_of_another_chunk(start, vocabulary, kind, blocks):
    engine = start(kind=kind, **pinning(blocks))
    vocabulary.publish(text(LATER))
    before = engine.warm(HEADER + LATER).receipt
    assert before.outcome == "held"
    publish(vocabulary)
    assert engine.warm(OPENING).receipt.outcome == "held"
    after = engine.warm(HEADER + LATER).receipt
    assert (after.outcome, engine.ask("acme", OPENING).cached) == ("full", WHOLE)
    assert after.epoch != before.epoch
    assert engine.probe().epoch == after.epoch


def test_an_opening_in_host_memory_is_pinned_once_there_is_room(start, vocabulary):
    engine = start(pinned_share=9.5 / 199)
    chunk = publish(vocabulary)
    publish(vocabulary, LATER)
    before = [engine.warm(tokens).receipt for tokens in (OPENING, LATER)][-1]
    assert (before.pinned_blocks, before.host_blocks) == (9, 9)

    vocabulary.remove(chunk)

    assert engine.probe().epoch != before.epoch
    after = engine.warm(LATER).receipt
    assert (after.built_tokens, after.pinned_blocks, after.host_blocks) == (0, 9, 0)


def test_nothing_makes_way_for_a_checkpoint_that_would_still_not_fit(start, vocabulary):
    engine = start(kind="sliding", **pinning(16))
    older = ids(4, 170)
    publish(vocabulary, older)  # Its checkpoint needs ten blocks, and a window of two.
    publish(vocabulary, LATER[:80])
    engine.warm(LATER[:80])
    engine.connector_scheduler._pins.budget = 11
    before = engine.probe()
    assert engine.warm(older).receipt.outcome == "full"
    assert (engine.probe().epoch, engine.ask("acme", LATER).cached) == (before.epoch, 80)
