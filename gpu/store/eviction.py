"""Chooses what leaves the pool."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from gpu.store.pool import SlotMask, SlotPool
from gpu.store.ranking import Ranking
from gpu.store.tree import Block, Share, Tree

Rule = Callable[[Block, Tree], int]  # How many of a leaf's leading slots must stay.
Picker = Callable[[Tree], bool]
Spill = Callable[[Block, Tree, int], None]  # Told that a leaf is about to be cut to that length.


@dataclass
class Evictor:
    pool: SlotPool
    ranking: Ranking
    spill: Spill

    def evict(self, count: int, first: list[Picker], own: Share | None) -> None:
        """Trim the leaves that are worth least until `count` slots are free, first in the trees that `first` picks.

        Reserved shares go last, and the requester's `own` before another's: admission sees to it that those are never
        needed. Pinned chunks stay. Succeeds whenever that many slots are not in use.
        """

        def idle_among(picks: Picker) -> Rule:
            return lambda leaf, tree: self._idle(leaf, tree) if picks(tree) else len(leaf.slots)

        # A request may hold the middle of a path. Only giving up that path frees what stands before it.
        def unreserved_private(leaf: Block, tree: Tree) -> int:
            return self._idle(leaf, tree) if tree.is_published else _reserved(leaf, tree)

        def own_too(leaf: Block, tree: Tree) -> int:
            return 0 if tree.share is own else _reserved(leaf, tree)

        for rule in (*map(idle_among, first), self._idle, unreserved_private, _reserved):
            self._sweep(count, rule, self.ranking.by_worth)
        # Worth follows a clock that all tenants drive, so it must not decide what a reserve keeps.
        for rule in (own_too, lambda *_: 0):
            self._sweep(count, rule, self.ranking.recency)

    def drop_speculative(self, count: int) -> None:
        """Until `count` slots are free, or none is left that could go."""

        def speculative(leaf: Block, tree: Tree) -> int:
            return max(_through_last(~self.pool.speculative[leaf.slots]), self._idle(leaf, tree))

        self._sweep(count, speculative, self.ranking.recency)

    def trim(self, share: Share, size: int) -> None:
        """Bring a share down to `size`, as far as pins allow."""
        for block, tree in list(self.ranking.recency.items()):
            if tree.share is share and share.size > size and not block.children:
                tree.trim(block, max(len(block.slots) - (share.size - size), self._pinned_part(block, tree)))

    def _sweep(self, count: int, rule: Rule, order: Iterable[Block]) -> None:
        pool, has_trimmed = self.pool, True
        while pool.free < count and has_trimmed:  # Trimming one path can leave another's slots idle.
            has_trimmed = False
            for leaf in list(order):
                if pool.free >= count:
                    return
                tree = self.ranking.recency[leaf]
                if leaf.children or (floor := max(rule(leaf, tree), self._pinned_part(leaf, tree))) == len(leaf.slots):
                    continue
                freed = np.cumsum(pool.dropping_frees(leaf.slots[floor:][::-1]))
                length = max(floor, len(leaf.slots) - int(np.searchsorted(freed, count - pool.free)) - 1)
                self.spill(leaf, tree, length)
                tree.trim(leaf, length)
                has_trimmed = True

    def _idle(self, leaf: Block, tree: Tree) -> int:
        pool = self.pool
        held = pool.holds[leaf.slots] > 0
        # Dropping a published slot that a tenant's path keeps frees nothing, and invites a second copy.
        busy = held | (pool.keeps[leaf.slots] > 1) if tree.is_published else held & ~pool.shared[leaf.slots]
        return max(_through_last(busy), _reserved(leaf, tree))

    def _pinned_part(self, leaf: Block, tree: Tree) -> int:
        return _through_last(self.pool.pinned[leaf.slots]) if tree.is_published else 0


def _reserved(leaf: Block, tree: Tree) -> int:
    excess = tree.share.size - tree.share.reserved if tree.share else len(leaf.slots)
    return min(max(len(leaf.slots) - excess, 0), len(leaf.slots))


def _through_last(marked: SlotMask) -> int:
    return int(np.flatnonzero(marked)[-1]) + 1 if marked.any() else 0
