"""Measures a prompt's moved tokens: how stale each one is, and how much the prompt's end attends to it."""

from collections.abc import Generator, Sequence

import numpy as np

from dedup.blend.repair import MovedSpan, moved_positions
from dedup.blend.rules import probe_length
from dedup.blend.samples import sample_passes, staleness_of
from gpu.errors import NotFiniteError
from gpu.kvcache.indices import POSITION, Positions
from gpu.kvcache.pool import SlotPool
from gpu.kvcache.tensors import KVTensors
from gpu.model.drift import drift
from gpu.scheduler.request_kv import RequestKV
from gpu.scheduler.work import Work


class MoveGauge:
    """Its passes run before the literals between the moves are computed, so none of their KV is kept.

    Each borrows at most `TAIL` slots from those that the prompt's own last tokens are promised.
    """

    def __init__(self, pool: SlotPool, tensors: KVTensors, kv: RequestKV, moves: Sequence[MovedSpan]) -> None:
        self._pool, self._tensors, self._kv, self._moves = pool, tensors, kv, moves
        self.computed = 0

    def staleness(self) -> Generator[Work, None, np.ndarray]:
        """For each moved token. Most of a published chunk's was measured when it was built. The rest is sampled."""
        kv, pool = self._kv, self._pool
        sampled, errors = [np.empty(0, dtype=POSITION)], [np.empty(0)]
        for samples in sample_passes(self._moves):
            work = yield from self._trial(samples)
            sampled.append(samples)
            errors.append(drift(self._tensors, *(pool.physical[at[samples]] for at in (work.block_table, kv.slots))))
            kv.lease.give_back(work.block_table[samples])
        spread = pool.spread[kv.slots[moved_positions(self._moves)]]
        return staleness_of(self._moves, spread, np.concatenate(sampled), np.concatenate(errors))

    def attention(self) -> Generator[Work, None, np.ndarray]:
        """The probe: the share of its attention that the prompt's tail pays to each moved token."""
        moved = moved_positions(self._moves)
        tail = np.arange(self._kv.length - probe_length(len(moved)), self._kv.length, dtype=POSITION)
        work = yield from self._trial(tail)
        mass: np.ndarray = work.result.cpu().numpy().sum(0, dtype=np.float64)
        self._kv.lease.give_back(work.block_table[tail])
        if not np.isfinite(mass).all():
            raise NotFiniteError
        shares: np.ndarray = mass[moved] / mass.sum()
        return shares

    def values(self, layer: int) -> np.ndarray:
        """The moved tokens' cached values, as [tokens, kv heads, dim]."""
        index = self._tensors.index(self._pool.physical[self._kv.slots[moved_positions(self._moves)]])
        return self._tensors.gather(index, slice(layer, layer + 1))[1, 0].float().cpu().numpy()

    def _trial(self, positions: Positions) -> Generator[Work, None, Work]:
        """Compute some positions into slots of their own, over whatever the others have so far."""
        kv, block_table = self._kv, self._kv.slots.copy()
        block_table[positions] = kv.lease.allocate(kv.rope_positions[positions])
        yield (work := Work(kv.tokens, block_table, positions, is_probe=True))
        self.computed += len(positions)
        return work
