"""Loads that are slow, fail or are abandoned, and the order of copies and passes."""

import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from gpu import EngineError
from gpu.kvcache.tensors import KVTensors
from gpu.tiers import disk, loading
from gpu.tiers.copier import Copier
from tests.gpu.support import check_idle, check_reply, run_all
from tests.gpu.tiers import BLEND_POOL, POOL, ask, files, flush, places
from tests.support import HEADER, ids, text

SECRET = ids(1, 150)


@pytest.fixture
def barrier(monkeypatch):
    """Holds every read until it is set. With `fails`, the reads then raise."""
    barrier, read = threading.Event(), disk.read_page
    barrier.fails = False

    def held(*arguments):
        barrier.wait(30)
        if barrier.fails:
            raise OSError(5, "Input/output error")
        return read(*arguments)

    monkeypatch.setattr(disk, "read_page", held)
    yield barrier
    barrier.set()


@pytest.fixture
def engine(spilling):
    engine = spilling("disk")
    ask(engine, SECRET)
    flush(engine)
    return engine


@pytest.mark.parametrize("ending", ["finishes", "fails", "never returns"])
def test_a_request_that_is_cancelled_in_a_load_frees_its_slots_once_and_harms_no_other(model, engine, barrier, ending):
    loading_request = engine.submit(SECRET, tenant="a", max_tokens=1)
    engine.step()
    assert engine.stats().in_use_tokens == 149
    loading_request.cancel()
    assert engine.stats().free_tokens == POOL
    other = engine.submit(ids(2, 300), tenant="b", max_tokens=20)
    engine.step()
    barrier.fails = ending == "fails"
    if ending != "never returns":
        barrier.set()
        engine._storage.disk._readers.shutdown()
    run_all(engine)
    check_reply(model, ids(2, 300), other.result())
    check_idle(engine)


def test_others_are_served_during_a_load_and_a_chunk_is_not_seen_before_it_is_whole(model, vocabulary, engine, barrier):
    engine.warm(vocabulary.publish(text(ids(2, 100))))
    flush(engine)
    prompt = [*HEADER, *ids(2, 100), 7]
    waiting = [engine.submit(prompt, tenant=tenant, max_tokens=1) for tenant in "bc"]
    check_reply(model, ids(3, 50), ask(engine, ids(3, 50), "d"))
    assert (engine._store.published("public").size, [request.done for request in waiting]) == (0, [False] * 2)
    barrier.set()
    run_all(engine)
    for request in waiting:
        check_reply(model, prompt, request.result())
    assert engine.stats().loaded_tokens == 102


@pytest.mark.parametrize("cause", ["takes too long", "Input/output error"])
def test_a_read_that_hangs_or_fails_is_computed_instead(model, engine, barrier, monkeypatch, cause):
    if cause == "takes too long":
        monkeypatch.setattr(loading, "STALL_SECONDS", 0.01)
    else:
        barrier.fails = True
        barrier.set()
    with pytest.warns(UserWarning, match=cause):
        reply = ask(engine, SECRET)
    check_reply(model, SECRET, reply)
    assert (reply.usage.cached_tokens, reply.usage.computed_tokens) == (0, 150)


@contextmanager
def no_pinned_memory(monkeypatch):
    """It fails as CUDA's allocator of host memory does: with a plain RuntimeError."""
    empty = torch.empty

    def failing(*shape, **settings):
        if "pin_memory" in settings and sys._getframe(1).f_globals["__name__"] == Copier.__module__:
            raise RuntimeError("CUDA error: out of memory")
        return empty(*shape, **settings)

    with monkeypatch.context() as patches:
        patches.setattr(torch, "empty", failing)
        yield


@places
def test_without_pinned_memory_requests_evict_and_build_and_save_nothing(
    model, vocabulary, spilling, monkeypatch, place
):
    engine, chunk = spilling(place), vocabulary.publish(text(ids(3, 100)))
    ask(engine, SECRET)
    with no_pinned_memory(monkeypatch):
        assert engine.warm(chunk) == 102
        check_reply(model, ids(2, 390), ask(engine, ids(2, 390), "b"))
    assert (engine.stats().host_tokens, files(engine)) == (0, [])


@places
def test_without_pinned_memory_a_load_is_computed_and_its_pages_stay(model, spilling, monkeypatch, place):
    engine = spilling(place)
    ask(engine, SECRET)
    flush(engine)
    with no_pinned_memory(monkeypatch):
        check_reply(model, SECRET, reply := ask(engine, SECRET, keep=False))
    assert (reply.usage.cached_tokens, ask(engine, SECRET).usage.cached_tokens) == (0, 149)


def test_without_pinned_memory_blended_kv_is_not_replaced_by_other_values(vocabulary, spilling, monkeypatch):
    vocabulary.publish(text(ids(2, 200)))
    engine, prompt = spilling("host", repair=0.2, kv_tokens=BLEND_POOL), [7, 8, 9, *ids(2, 200), *ids(3, 40)]
    ask(engine, prompt, reuse="blend")
    flush(engine)
    with no_pinned_memory(monkeypatch), pytest.raises(EngineError, match="OutOfMemoryError"):
        ask(engine, [*prompt, 7, 7], reuse="blend")
    assert ask(engine, [*prompt, 7, 7], reuse="blend").usage.cached_tokens == len(prompt)


class Streams:
    """Stands in for `torch.cuda`, and notes who waits for whom."""

    def __init__(self):
        self.log, self._names = [], iter(["out", "in"])
        self.compute = self.Stream("compute")

    def Stream(self, name=None):
        log, name = self.log, name or next(self._names)
        return type("Stream", (), {"name": name, "wait_stream": lambda _, on: log.append(f"{name} after {on.name}")})()

    def Event(self):
        log = self.log

        class Event:
            def record(self, stream):
                self.name = stream.name

            def wait(self, stream):
                log.append(f"{stream.name} after {self.name}")

        return Event()

    def current_stream(self, _):
        return self.compute

    @contextmanager
    def stream(self, stream):
        self.log.append(f"copy on {stream.name}")
        yield


def test_each_copy_waits_for_compute_and_compute_for_a_load():
    streams, pools = Streams(), torch.randn(2, 3, 9, 2, 4)
    copier = Copier(KVTensors(*pools), streams)
    copier.admit(copier.load(copier.offload(np.array([1, 2, 3])), 1, np.array([7, 5])))
    offloading, loading_back = ["out after compute", "copy on out"], ["in after compute", "in after out", "copy on in"]
    assert streams.log == [*offloading, *loading_back, "compute after in"]
    assert torch.equal(pools[:, :, [7, 5]], pools[:, :, [2, 3]])


@pytest.mark.cuda
def test_copies_are_in_order_with_a_compute_stream_that_is_running_late():
    pools = torch.zeros(2, 32, 128, 8, 128, device="cuda", dtype=torch.bfloat16)
    copier, expected = Copier(KVTensors(*pools)), torch.randn_like(pools[:, :, :64])
    first, second = np.arange(64), np.arange(64, 128)
    for _ in range(3):  # The first round allocates, which waits for the device and would hide a race.
        expected.normal_()
        before = pools[:, :, 64:].clone()
        torch.cuda._sleep(200_000_000)
        pools[:, :, :64] = expected
        copy = copier.offload(first)
        pools[:, :, :64] = 0
        torch.cuda._sleep(200_000_000)
        still_read = pools[:, :, 64:].clone()
        copier.admit(loaded := copier.load(copy, 0, second))
        was_pending, after = not loaded.query(), pools[:, :, 64:].clone()
        assert torch.equal(still_read, before)
        assert torch.equal(after, expected)
    assert was_pending
    assert copy.kv.is_pinned()
