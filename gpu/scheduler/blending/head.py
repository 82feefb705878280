"""Builds the head of a chunk's movable copy: once behind each lead, and then the mean of those builds."""

from collections.abc import Generator

import numpy as np

from dedup.blend.movable import Variant
from gpu.kvcache.block_store import Lease
from gpu.kvcache.indices import POSITION, Slots
from gpu.kvcache.pool import SlotPool
from gpu.kvcache.tree import RadixTree
from gpu.model.drift import average
from gpu.model.runner import ModelRunner
from gpu.scheduler.work import Work


class HeadBuild:
    """The variants of one head, each in slots that no other job holds, so that all can be given back to the lease.

    A variant is an exact prefill of shareable text. So `tree`, the scope's exact tree, can keep what a preempted
    job has computed of it.
    """

    def __init__(self, pool: SlotPool, runner: ModelRunner, tree: RadixTree, variants: list[Variant]) -> None:
        self._pool, self._runner, self._tree, self._variants = pool, runner, tree, variants
        self._tables: list[Slots] = []
        self._copied = 0

    @property
    def computed(self) -> int:
        return sum(map(self._written, self._tables)) - self._copied

    def prefill(self, lease: Lease) -> Generator[Work, None, None]:
        for tokens, _ in self._variants:
            self._tables.append(lease.allocate(np.arange(len(tokens), dtype=POSITION), shared=True))
            self._copy(self._tree.lookup(tokens), self._tables[-1])
        for (tokens, _), table in zip(self._variants, self._tables, strict=True):
            if (start := self._written(table)) < len(table):
                yield Work(tokens, table, np.arange(start, len(table), dtype=POSITION))

    def finish(self, lease: Lease, start: int) -> Slots:
        """The slots of the mean from position `start` on. The lease is promised the others again."""
        pool, built = self._pool, np.arange(start, len(self._variants[0].head_positions), dtype=POSITION)
        places = [variant.head_positions[start:] for variant in self._variants]
        copies: list[Slots] = [table[at] for table, at in zip(self._tables, places, strict=True)]
        physical, shifts = [pool.physical[slots] for slots in copies], [built - at for at in places]
        pool.spread[copies[0]] = average(self._runner.kv, self._runner.ropes, physical, shifts)
        pool.rope_position[copies[0]] = built
        everything = np.concatenate(self._tables)
        lease.give_back(everything[~np.isin(everything, copies[0])])
        return copies[0]

    def keep_unfinished(self) -> None:
        for (tokens, _), table in zip(self._variants, self._tables, strict=False):
            if length := self._written(table):
                self._tree.insert(tokens[:length], table[:length], is_use=False)

    def _copy(self, cached: Slots, table: Slots) -> None:
        if len(cached):
            kv, physical, slots = self._runner.kv, self._pool.physical, table[: len(cached)]
            kv.scatter(kv.index(physical[slots]), kv.gather(kv.index(physical[cached])))
            self._pool.written[slots] = True
            self._copied += len(cached)

    def _written(self, table: Slots) -> int:
        return int(np.count_nonzero(self._pool.written[table]))
