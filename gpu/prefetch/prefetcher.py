"""Loads or builds predicted chunks while no request needs the device, within a share of the pool."""

import time
from collections.abc import Callable, Generator
from contextlib import ExitStack

import numpy as np

from dedup.blend.movable import HEAD
from dedup.tokens import Tokens
from gpu.attention.batch import Batch
from gpu.errors import REQUEST_FAILURES
from gpu.kvcache.block_store import ChunkCopy
from gpu.kvcache.indices import Slots
from gpu.prefetch.queue import PrefetchQueue
from gpu.scheduler.jobs import EngineContext
from gpu.scheduler.work import LOAD_POLL_SECONDS, Work

PIECE = 128  # Tokens at a time. A recorded pass can't be given up, and this many take little longer than one.
_LOOKS_PER_STEP = 8

_Steps = Generator[Work | None, None, None]


class _GiveWayError(Exception):
    pass


class Prefetcher:
    """Fetches predicted chunks in short steps under the engine's lock, and releases all when a request arrives."""

    def __init__(
        self, context: EngineContext, batch: Batch, queue: PrefetchQueue, budget: int, is_wanted: Callable[[], object]
    ) -> None:
        """`budget` is in slots, and `is_wanted` tells whether a request is waiting for the device."""
        self._store, self._builder, self._runner = context.store, context.builder, context.runner
        self._context_limit, self._batch, self._queue = context.context_limit, batch, queue
        self._budget, self._is_wanted, self._piece = budget, is_wanted, min(PIECE, batch.max_tokens)
        self._candidates: list[ChunkCopy] = []
        self._planned = self._candidates  # Those that the steps are for.
        self._steps: _Steps | None = None

    @property
    def has_work(self) -> bool:
        return bool(self._candidates or self._steps) or self._queue.has_unread

    def prepare(self) -> bool:
        """Outside the engine's lock. Returns whether it is time to step."""
        if not self._queue.has_unread:
            return True
        self._queue.read_one()
        if not self._queue.has_unread:
            self._candidates = self._queue.candidates()
        return False

    def step(self) -> None:
        if self._planned is not self._candidates:
            self.stand_down()
        self._steps, self._planned = self._steps or self._fetch_all(self._candidates), self._candidates
        try:
            if work := next(self._steps):
                self._run(work)
            else:
                time.sleep(LOAD_POLL_SECONDS)
        except _GiveWayError:
            self.stand_down()
        except (StopIteration, *REQUEST_FAILURES):  # A chunk that can't be built fails the request that needs it.
            self.stand_down()
            self._candidates = []

    def stand_down(self) -> None:
        if self._steps:
            self._steps.close()
            self._steps = None

    def _fetch_all(self, candidates: list[ChunkCopy]) -> _Steps:
        store, room, lacking = self._store, self._budget, []
        with ExitStack() as held:  # Or making room for one chunk would evict another.
            for number, copy in enumerate(candidates):
                lead = self._builder.recipe.longest_lead if copy.is_movable else 0
                tokens = copy.chunk.built_tokens(max(self._context_limit - lead, 0))
                resident = self._resident(copy, tokens)
                if 0 < (needed := len(tokens) - int(np.count_nonzero(~store.pool.prefetched[resident]))) <= room:
                    room -= needed
                    self._hold(resident, held)
                    if len(resident) < len(tokens):
                        lacking.append((copy, tokens))
                    if len(tokens) - len(resident) < needed:  # So that former candidates are evicted before it.
                        store.tree_of(copy).insert(tokens[: len(resident)], resident, copy.chunk.id, is_use=False)
                if number % _LOOKS_PER_STEP == 0:
                    yield None
            for copy, tokens in lacking:
                yield from self._fetch(copy, tokens)
                self._hold(self._resident(copy, tokens), held)

    def _hold(self, slots: Slots, held: ExitStack) -> None:
        if lease := self._store.lease(None, slots, 0):
            held.callback(lease.release)

    def _fetch(self, copy: ChunkCopy, tokens: Tokens) -> _Steps:
        least = HEAD if copy.is_movable else 0  # Each piece of a head would be built from the first token again.
        while self._builder.is_published(copy.chunk) and len(resident := self._resident(copy, tokens)) < len(tokens):
            build = self._builder.find({copy: min(max(len(resident) + self._piece, least), len(tokens))})[copy]
            if (lease := self._store.lease(None, resident, build.missing + build.scratch)) is None:
                return
            try:
                if not self._store.make_prefetch_room(build.missing, self._budget):
                    return
                yield from self._builder.complete(build, lease, is_use=False)
                self._store.pool.prefetched[build.slots[len(resident) :]] = True
            finally:
                lease.release()
            yield None

    def _resident(self, copy: ChunkCopy, tokens: Tokens) -> Slots:
        return self._store.tree_of(copy).lookup(tokens)

    def _run(self, work: Work) -> None:
        def give_way() -> None:
            if self._is_wanted():
                raise _GiveWayError

        for start in range(0, len(work.positions), self._piece):
            if start:
                give_way()
            self._batch.clear()
            positions = work.positions[start : start + self._piece]
            self._batch.add(work.tokens, work.block_table, positions, logits=False, probe=False)
            self._runner.run(self._batch, give_way)
            self._runner.finish()  # Or a queue of passes could stand before the next request's.
