"""Chooses what leaves the pool."""

from collections import OrderedDict
from collections.abc import Callable

import numpy as np

from gpu.store.pool import SlotPool
from gpu.store.tree import Block, Tree

Rule = Callable[[Block, Tree], int]  # How many of a leaf's leading slots must stay.


def evict(pool: SlotPool, recency: OrderedDict[Block, Tree], count: int, first: list[Callable[[Tree], bool]]) -> None:
    """Trim the least recently used leaves until `count` slots are free, starting with the trees that `first` picks.

    Succeeds whenever that many slots are not in use.
    """

    def idle(leaf: Block, tree: Tree) -> int:
        held = pool.holds[leaf.slots] > 0
        # Dropping a published slot that a tenant's path keeps frees nothing, and invites a second copy.
        busy = held | (pool.keeps[leaf.slots] > 1) if tree.tenant is None else held & ~pool.shared[leaf.slots]
        return int(np.flatnonzero(busy)[-1]) + 1 if busy.any() else 0

    def idle_among(picks: Callable[[Tree], bool]) -> Rule:
        return lambda leaf, tree: idle(leaf, tree) if picks(tree) else len(leaf.slots)

    # A request may hold the middle of a path. Only giving up that path frees what stands before it.
    def any_private(leaf: Block, tree: Tree) -> int:
        return idle(leaf, tree) if tree.tenant is None else 0

    rules: list[Rule] = [*map(idle_among, first), idle, any_private, lambda *_: 0]
    for rule in rules:
        while pool.free < count and _sweep(pool, recency, count, rule):
            pass


def _sweep(pool: SlotPool, recency: OrderedDict[Block, Tree], count: int, rule: Rule) -> bool:
    trimmed = False
    for block, tree in list(recency.items()):
        if pool.free >= count:
            break
        if block.children or (floor := rule(block, tree)) == len(block.slots):
            continue
        from_end = block.slots[floor:][::-1]
        freed = np.cumsum((pool.holds[from_end] == 0) & (pool.keeps[from_end] == 1))
        enough = int(np.searchsorted(freed, count - pool.free)) + 1
        tree.trim(block, max(floor, len(block.slots) - enough))
        trimmed = True
    return trimmed
