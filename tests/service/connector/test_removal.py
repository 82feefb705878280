"""Removal, resets, and warm-ups that meet."""

import pytest

from tests.files import back_up, each_restore
from tests.service.connector.support import OPENING, PRIVATE, WHOLE, each_place, out_of_memory, publish
from tests.service.sharing.support import wait_until


@each_place
def test_removal_frees_the_blocks_and_ends_hits_on_them(start, vocabulary, place):
    engine = start(ranks=2, **place)
    chunk = publish(vocabulary)
    engine.warm(OPENING)
    engine.ask("acme", OPENING + PRIVATE)

    vocabulary.remove(chunk)

    assert [engine.ask(tenant, OPENING + PRIVATE).cached for tenant in ("acme", "bolt")] == [0, 0]
    assert not engine.holds_any()
    assert engine.ask("acme", OPENING + PRIVATE).cached == 224  # What it computed itself.


def test_the_thread_notices_a_removal_by_itself(start, vocabulary):
    chunk = publish(vocabulary)
    watcher = start().connector_scheduler.watcher
    assert len(watcher.openings.blocks) == 9
    vocabulary.remove(chunk)
    wait_until(lambda: not watcher.openings.blocks)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_nothing_is_supplied_once_removals_can_no_longer_be_noticed(start, vocabulary, monkeypatch):
    engine = start()
    publish(vocabulary)
    engine.warm(OPENING)
    watcher = engine.connector_scheduler.watcher
    with monkeypatch.context() as patch:
        patch.setattr(watcher, "refresh", out_of_memory)
        wait_until(lambda: not watcher._thread.is_alive())
    assert engine.ask("acme", OPENING).cached == 0


@each_place
def test_blocks_that_another_chunk_holds_too_stay(start, vocabulary, place):
    engine = start(**place)
    publish(vocabulary, OPENING[:100])
    longer = publish(vocabulary)
    engine.warm(OPENING)
    engine.ask("acme", OPENING)
    vocabulary.remove(longer)
    assert [engine.ask(tenant, OPENING).cached for tenant in ("acme", "bolt")] == [96, 96]


@each_place
def test_a_tenant_that_leaves_a_group_loses_its_hits(start, vocabulary, place):
    engine = start(**place)
    publish(vocabulary, scope="group:legal")
    for tenant in ("acme", "bolt"):
        vocabulary.add_member("legal", tenant)
    engine.warm(OPENING)
    assert engine.ask("acme", OPENING).cached == WHOLE
    vocabulary.remove_member("legal", "acme")
    assert [engine.ask(tenant, OPENING).cached for tenant in ("acme", "bolt")] == [0, WHOLE]


def test_a_removal_during_a_warm_up_leaves_nothing(start, vocabulary, salts):
    engine = start()
    chunk = publish(vocabulary)
    warm_up = engine.add(OPENING, salts.for_warm_up())
    engine.run(until=lambda: warm_up.computed)
    vocabulary.remove(chunk)
    engine.probe()
    assert (warm_up.receipt.outcome, engine.holds_any()) == ("unpublished", False)


@pytest.mark.parametrize("overlap", [False, True])
def test_two_warm_ups_of_one_text_compute_it_once(start, vocabulary, salts, overlap):
    engine = start(overlap=overlap)
    publish(vocabulary)
    replies = [engine.add(OPENING, salts.for_warm_up()) for _ in range(2)]
    engine.run()
    assert [(reply.computed, reply.receipt.built_tokens) for reply in replies] == [(150, WHOLE), (6, 0)]


def test_a_warm_up_waits_for_its_text_and_holds_nobody_up(start, vocabulary, salts, monkeypatch):
    monkeypatch.setattr("service.connector.scheduler.warmup.PUBLICATION_WAIT_SECONDS", 60)
    engine = start()
    early, other = engine.add(OPENING, salts.for_warm_up()), engine.add(PRIVATE, None)
    engine.run(until=other.request.is_finished)
    assert early.computed == 0
    publish(vocabulary)
    engine.run()
    assert early.receipt.held_tokens == WHOLE


@each_restore
def test_a_restored_backup_is_followed(start, vocabulary, salts, restore):
    salts.for_warm_up()
    backup = back_up(vocabulary.database.path)
    publish(vocabulary)
    engine = start()
    engine.warm(OPENING)
    assert engine.ask("acme", OPENING).cached == WHOLE
    restore(backup, vocabulary.database.path)
    assert engine.ask("bolt", OPENING).cached == 0
    assert not engine.holds_any()


@pytest.mark.parametrize("kind", ["full", "all three"])
def test_a_request_that_is_reading_a_removed_opening_finishes(start, vocabulary, salts, kind):
    engine = start(kind=kind, blocks=120, pinned_share=1)
    chunk = publish(vocabulary)
    engine.warm(OPENING)
    reading = engine.add(OPENING, salts.for_tenant("acme"), max_tokens=30)
    engine.step()
    waiting = engine.add(OPENING, salts.for_tenant("bolt"))
    vocabulary.remove(chunk)
    engine.ask("core", PRIVATE * 5)
    assert (reading.cached, len(reading.tokens), waiting.cached) == (WHOLE, 30, 0)


@pytest.mark.parametrize(("running", "connector"), [(False, False), (False, True), (True, False), (True, True)])
def test_pins_let_vllm_reset_its_cache_as_sleep_mode_does(start, vocabulary, salts, running, connector):
    engine = start(kind="recurrent")
    publish(vocabulary)
    before = engine.warm(OPENING).receipt
    assert engine.probe().epoch == before.epoch
    if running:
        engine.add(OPENING, salts.for_tenant("bolt"), max_tokens=9)
        engine.step()

    assert engine.scheduler.reset_prefix_cache(running, connector)

    assert engine.ask("acme", OPENING).cached == 0
    assert engine.probe().epoch != before.epoch
    engine.warm(OPENING)
    assert engine.ask("core", OPENING).cached == WHOLE


def test_a_warm_up_that_began_under_other_weights_is_not_kept(start, vocabulary, salts):
    engine = start()
    publish(vocabulary)
    warm_up = engine.add(OPENING, salts.for_warm_up())
    engine.run(until=lambda: warm_up.computed)
    assert not engine.scheduler.reset_prefix_cache(reset_connector=True)  # vLLM keeps its cache while a request runs.
    engine.run()
    assert (warm_up.receipt.outcome, engine.holds_any()) == ("lost", False)
    assert engine.warm(OPENING).computed == len(OPENING)


def test_a_pinned_block_that_vllm_evicted_is_warmed_again(start, vocabulary):
    engine = start()
    publish(vocabulary)
    before = engine.warm(OPENING).receipt
    engine.scheduler.kv_cache_manager.evict_blocks({max(engine.pinned())})
    assert engine.probe().epoch != before.epoch
    engine.warm(OPENING)
    assert engine.ask("acme", OPENING).cached == WHOLE


def test_a_reset_that_vllm_refuses_changes_nothing(start, vocabulary, salts):
    engine = start()
    publish(vocabulary)
    before = engine.warm(OPENING).receipt
    engine.add(PRIVATE, salts.for_tenant("bolt"), max_tokens=9)
    engine.step()
    assert not engine.scheduler.reset_prefix_cache()
    assert (engine.ask("acme", OPENING).cached, engine.probe().epoch) == (WHOLE, before.epoch)
