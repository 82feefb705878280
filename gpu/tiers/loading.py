"""Brings stored pages back into a request's slots, while other requests' passes go on."""

import time
from collections import deque
from collections.abc import Generator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from gpu.kvcache.indices import POSITION, Positions, Slots
from gpu.kvcache.pool import SlotPool
from gpu.tiers.copier import Copier, HostCopy
from gpu.tiers.costs import Costs
from gpu.tiers.disk import READERS, DiskTier, Read
from gpu.tiers.files import BadPageError
from gpu.tiers.pages import Page

STALL_SECONDS = 10.0  # A read that takes longer is given up.


class HostPage(NamedTuple):
    """A page in the host tier, with the RoPE position of each key."""

    copy: HostCopy
    rope_positions: Positions


@dataclass(frozen=True)
class Stored:
    """Positions `start:stop` of a path, as the tiers had them when they were looked up."""

    start: int
    stop: int
    pages: list[tuple[Page, HostPage | None]]  # None for one on disk.

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def rope_positions(self) -> Positions:
        rope_positions = np.arange(self.start, self.stop, dtype=POSITION)
        for page, held in self.pages:
            if held:
                part = held.rope_positions[max(self.start - page.start, 0) : self.stop - page.start]
                rope_positions[max(page.start - self.start, 0) :][: len(part)] = part
        return rope_positions


class Loader:
    """Loads pages into the pool. Reading threads fill only their own buffers, so a load can be abandoned safely."""

    def __init__(self, pool: SlotPool, copier: Copier, disk: DiskTier | None, costs: Costs) -> None:
        self.loaded_tokens = 0
        self.costs = costs
        self._pool, self._copier, self._disk = pool, copier, disk

    def load(self, stored: Stored, block_table: Slots) -> Generator[None, None, int]:
        """Fill the table's slots from `stored.start` on, and return how far. The caller computes the rest."""
        on_disk = deque(page for page, held in stored.pages if held is None)
        # Blended KV can't be computed again to the same effect, and a reply must not follow the clock.
        may_compute = stored.pages and stored.pages[0][0].owner.kind != "blended"
        if may_compute and not self.costs.favour_loading(len(stored), len(stored.pages), len(on_disk)):
            return stored.start
        self._pool.require_writable(block_table[stored.start : stored.stop])
        reads: deque[Read] = deque()
        reached, copied, at_once = stored.start, None, min(len(on_disk), READERS)
        try:
            for page, held in stored.pages:
                while self._disk and on_disk and len(reads) < 4 * READERS:
                    reads.append(self._disk.read(on_disk.popleft()))
                copy = held.copy if held else (yield from self._finish(page, reads.popleft(), at_once))
                if copy is None:
                    break
                stop = min(page.start + len(page.tokens), stored.stop)
                copied = self._copier.load(copy, reached - page.start, self._pool.physical[block_table[reached:stop]])
                if page.spread is not None:
                    self._pool.spread[block_table[reached:stop]] = page.spread[reached - page.start : stop - page.start]
                reached = stop
            while copied and not copied.query():
                yield None
        except torch.OutOfMemoryError:  # Of a buffer on the way. Computing needs none.
            if not may_compute:
                raise
        finally:
            for read in reads:
                read.cancel()
            if copied:
                self._copier.admit(copied)
        self._pool.written[block_table[stored.start : reached]] = True
        self.loaded_tokens += reached - stored.start
        return reached

    def _finish(self, page: Page, read: Read, at_once: int) -> Generator[None, None, HostCopy | None]:
        deadline = time.monotonic() + STALL_SECONDS
        while not read.done() and time.monotonic() < deadline:
            yield None
        try:
            copy, seconds = read.result(timeout=0)
        except (OSError, BadPageError) as error:
            if self._disk:
                self._disk.reject(page, error if read.done() else "reading it takes too long")
            return None
        if seconds:
            self.costs.read(seconds / at_once)
        return copy
