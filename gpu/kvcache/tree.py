"""A radix tree from token sequences to slots. It is keyed by the tokens themselves, so nothing can collide."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal, NamedTuple

import numpy as np

from dedup.identity import scope_owner
from dedup.tokens import Tokens, common_prefix
from gpu.kvcache.indices import SlotMask, Slots, no_slots
from gpu.kvcache.node import RadixNode
from gpu.kvcache.pool import SlotPool
from gpu.kvcache.ranking import Ranking


class Owner(NamedTuple):
    """The scope, kind of KV and salt that a tree's paths belong to. A movable copy's salt names its recipe."""

    scope: str
    kind: Literal["published", "movable", "exact", "blended"]
    salt: str | None = None

    @property
    def tenant(self) -> str | None:
        return scope_owner(self.scope)

    @property
    def is_private(self) -> bool:
        return self.tenant is not None

    @property
    def holds_chunks(self) -> bool:
        return self.kind in ("published", "movable")


@dataclass(eq=False)
class TenantQuota:
    """A tenant's part of the pool, by logical size: a slot counts once for each place where its paths have it."""

    size: int = 0
    reserved: int = 0  # Up to this size, only the tenant's own traffic evicts its blocks.
    limit: int | None = None


class RadixTree:
    """One owner's cached token sequences. It holds a reference to a slot for each place where the slot stands."""

    def __init__(self, pool: SlotPool, ranking: "Ranking[RadixTree]", owner: Owner, quota: TenantQuota | None) -> None:
        self.owner = owner
        self.quota = quota  # None for chunks that are published beyond one tenant.
        self.is_published = owner.holds_chunks
        self.size = 0
        self._pool, self._ranking = pool, ranking
        self._root = RadixNode(no_slots(), no_slots(), None)

    @property
    def may_spill(self) -> bool:
        """A quota bounds all that is kept for a tenant. Past it, other tenants' traffic would decide what stays."""
        return self.quota is None or self.quota.limit is None

    def lookup(self, tokens: Tokens) -> Slots:
        """The slots of the longest stored prefix of `tokens`. Changes nothing."""
        return np.concatenate([no_slots(), *(node.slots[:length] for node, length in self._walk(tokens))])

    def lookup_within(self, tokens: Tokens, tolerance: float) -> tuple[Slots, float]:
        """`lookup`, as far as no estimated KL on the way is past `tolerance`, with the highest that is not."""
        steps = list(takewhile(lambda step: step[0].estimated_kl <= tolerance, self._walk(tokens)))
        slots = np.concatenate([no_slots(), *(node.slots[:length] for node, length in steps)])
        return slots, max((node.estimated_kl for node, _ in steps), default=0.0)

    def drop_past(self, tokens: Tokens, tolerance: float) -> None:
        """Cut the path of `tokens` where `lookup_within` stops, so that a closer one can take its place."""
        if node := next((node for node, _ in self._walk(tokens) if node.estimated_kl > tolerance), None):
            self._cut_at(node, 0)

    def insert(
        self, tokens: Tokens, slots: Slots, chunk: str | None = None, *, is_use: bool = True, estimated_kl: float = 0.0
    ) -> None:
        """Store a path and mark it used. Where a prefix is stored already, its slots stay."""
        node, depth = self._descend(tokens)
        if depth < len(tokens):
            self._pool.keep(slots[depth:])
            leaf = RadixNode(tokens[depth:], slots[depth:], node)
            leaf.estimated_kl = estimated_kl
            node.children[int(tokens[depth])] = leaf
            node = leaf
            self._grow(len(leaf.slots))
        self._ranking.touch(node.ancestry(), self, chunk, is_use)

    def trim(self, leaf: RadixNode, length: int) -> None:
        """Shorten a leaf to `length` slots; at 0 it goes."""
        self._pool.drop(leaf.slots[length:])
        self._grow(length - len(leaf.slots))
        if length:
            leaf.tokens, leaf.slots = leaf.tokens[:length].copy(), leaf.slots[:length].copy()
        elif leaf.parent:
            del leaf.parent.children[int(leaf.tokens[0])]
            self._ranking.remove(leaf)

    def cut(self, doomed: SlotMask) -> None:
        """End every path just before its first slot that `doomed` marks."""
        pending = list(self._root.children.values())
        while pending:
            node = pending.pop()
            marked = doomed[node.slots]
            if marked.any():
                self._cut_at(node, int(marked.argmax()))
            else:
                pending += node.children.values()

    def nodes(self) -> Iterator[RadixNode]:
        return self._root.descendants()

    def slots(self) -> Slots:
        return np.concatenate([no_slots(), *(node.slots for node in self.nodes())])

    def paths(self) -> Iterator[tuple[Tokens, Slots]]:
        """From the root to each leaf."""
        return (leaf.path() for leaf in self.nodes() if not leaf.children)

    def _cut_at(self, node: RadixNode, length: int) -> None:
        for descendant in reversed(list(node.descendants())):
            self.trim(descendant, 0)
        self.trim(node, length)

    def _grow(self, count: int) -> None:
        self.size += count
        if self.quota:
            self.quota.size += count

    def _walk(self, tokens: Tokens) -> Iterator[tuple[RadixNode, int]]:
        node, depth = self._root, 0
        while depth < len(tokens) and (child := node.children.get(int(tokens[depth]))):
            length = common_prefix(child.tokens, tokens[depth:])
            whole = length == len(child.tokens)
            yield child, length
            if not whole:
                return
            node, depth = child, depth + length

    def _descend(self, tokens: Tokens) -> tuple[RadixNode, int]:
        """The node at whose end `tokens` leave the tree, split there if need be, and its depth."""
        last, depth = self._root, 0
        for node, length in self._walk(tokens):
            last, depth = node if length == len(node.tokens) else node.split(length), depth + length
        return last, depth
