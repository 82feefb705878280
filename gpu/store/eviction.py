"""Chooses what leaves the pool."""

from collections import OrderedDict
from collections.abc import Callable

import numpy as np

from gpu.store.pool import SlotMask, SlotPool
from gpu.store.tree import Block, Share, Tree

Rule = Callable[[Block, Tree], int]  # How many of a leaf's leading slots must stay.
Picker = Callable[[Tree], bool]


def evict(
    pool: SlotPool,
    recency: OrderedDict[Block, Tree],
    count: int,
    first: list[Picker],
    own: Share | None,
    pinned: SlotMask,
) -> None:
    """Trim the least recently used leaves until `count` slots are free, starting with the trees that `first` picks.

    Reserved shares go last, and the requester's `own` before another's: admission sees to it that those are never
    needed. Pinned chunks stay. Succeeds whenever that many slots are not in use.
    """

    def reserved(leaf: Block, tree: Tree) -> int:
        excess = tree.share.size - tree.share.reserved if tree.share else len(leaf.slots)
        return min(max(len(leaf.slots) - excess, 0), len(leaf.slots))

    def idle(leaf: Block, tree: Tree) -> int:
        held = pool.holds[leaf.slots] > 0
        # Dropping a published slot that a tenant's path keeps frees nothing, and invites a second copy.
        busy = held | (pool.keeps[leaf.slots] > 1) if tree.is_published else held & ~pool.shared[leaf.slots]
        return max(_through_last(busy), reserved(leaf, tree))

    def idle_among(picks: Picker) -> Rule:
        return lambda leaf, tree: idle(leaf, tree) if picks(tree) else len(leaf.slots)

    # A request may hold the middle of a path. Only giving up that path frees what stands before it.
    def unreserved_private(leaf: Block, tree: Tree) -> int:
        return idle(leaf, tree) if tree.is_published else reserved(leaf, tree)

    def own_too(leaf: Block, tree: Tree) -> int:
        return 0 if tree.share is own else reserved(leaf, tree)

    rules: list[Rule] = [*map(idle_among, first), idle, unreserved_private, reserved, own_too, lambda *_: 0]
    for rule in rules:
        while pool.free < count and _sweep(pool, recency, count, rule, pinned):
            pass


def trim(recency: OrderedDict[Block, Tree], share: Share, size: int, pinned: SlotMask) -> None:
    """Bring a share down to `size`, as far as pins allow."""
    for block, tree in list(recency.items()):
        if tree.share is share and share.size > size and not block.children:
            tree.trim(block, max(len(block.slots) - (share.size - size), _pinned_part(block, tree, pinned)))


def _pinned_part(leaf: Block, tree: Tree, pinned: SlotMask) -> int:
    return _through_last(pinned[leaf.slots]) if tree.is_published else 0


def _through_last(marked: SlotMask) -> int:
    return int(np.flatnonzero(marked)[-1]) + 1 if marked.any() else 0


def _sweep(pool: SlotPool, recency: OrderedDict[Block, Tree], count: int, rule: Rule, pinned: SlotMask) -> bool:
    trimmed = False
    for block, tree in list(recency.items()):
        if pool.free >= count:
            break
        if block.children or (floor := max(rule(block, tree), _pinned_part(block, tree, pinned))) == len(block.slots):
            continue
        from_end = block.slots[floor:][::-1]
        freed = np.cumsum(pool.dropping_frees(from_end))
        enough = int(np.searchsorted(freed, count - pool.free)) + 1
        tree.trim(block, max(floor, len(block.slots) - enough))
        trimmed = True
    return trimmed
