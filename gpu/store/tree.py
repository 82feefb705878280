"""A radix tree from token sequences to slots. It is keyed by the tokens themselves, so nothing can collide."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from dedup.identity import scope_owner
from dedup.tokens import Tokens, common_prefix
from gpu.store.pool import SlotMask, SlotPool, Slots, no_slots
from gpu.store.ranking import Ranking


class Owner(NamedTuple):
    """Whose a tree's paths are."""

    scope: str
    kind: Literal["published", "exact", "blended"]
    salt: str | None = None

    @property
    def tenant(self) -> str | None:
        return scope_owner(self.scope)

    @property
    def is_private(self) -> bool:
        return self.tenant is not None


class Block:
    """A run of written slots with their tokens. It is split and trimmed, but its slots are never written."""

    __slots__ = ("children", "chunk", "parent", "rank", "slots", "start", "tokens", "uses")

    def __init__(self, tokens: Tokens, slots: Slots, parent: "Block | None") -> None:
        self.tokens = tokens.copy()  # A view would keep its whole base array alive.
        self.slots = slots.copy()
        self.parent = parent
        self.children: dict[int, Block] = {}
        self.start: int = parent.start + len(parent.tokens) if parent else 0
        self.chunk: str | None = None  # The last published chunk that was used through it.
        self.uses, self.rank = -math.inf, (-math.inf, 0)  # The ranking's.

    def path(self) -> tuple[Tokens, Slots]:
        """From the root to its end."""
        blocks = _ancestry(self)[::-1]
        return np.concatenate([b.tokens for b in blocks]), np.concatenate([b.slots for b in blocks])


@dataclass(eq=False)
class Share:
    """A tenant's part of the pool, by logical size: a slot counts once for each place where its paths have it."""

    size: int = 0
    reserved: int = 0  # Up to this size, only the tenant's own traffic evicts its blocks.
    quota: int | None = None


class Tree:
    """Keeps each slot once for each place where it stands."""

    def __init__(self, pool: SlotPool, ranking: Ranking, owner: Owner, share: Share | None) -> None:
        self.owner = owner
        self.share = share  # None for chunks that are published beyond one tenant.
        self.is_published = owner.kind == "published"
        self.size = 0
        self._pool = pool
        self._ranking = ranking
        self._root = Block(no_slots(), no_slots(), None)

    @property
    def may_spill(self) -> bool:
        """A quota bounds all that is kept for a tenant. Past it, other tenants' traffic would decide what stays."""
        return self.share is None or self.share.quota is None

    def lookup(self, tokens: Tokens) -> Slots:
        """The slots of the longest stored prefix of `tokens`. Changes nothing."""
        return np.concatenate([no_slots(), *(block.slots[:length] for block, length in self._walk(tokens))])

    def insert(self, tokens: Tokens, slots: Slots, chunk: str | None = None, *, is_use: bool = True) -> None:
        """Store a path and mark it used. Where a prefix is stored already, its slots stay."""
        block, depth = self._descend(tokens)
        if depth < len(tokens):
            self._pool.keep(slots[depth:])
            leaf = Block(tokens[depth:], slots[depth:], block)
            block.children[int(tokens[depth])] = leaf
            block = leaf
            self._grow(len(leaf.slots))
        self._ranking.touch(_ancestry(block), self, chunk, is_use)

    def trim(self, leaf: Block, length: int) -> None:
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
            block = pending.pop()
            marked = doomed[block.slots]
            if marked.any():
                for descendant in reversed(list(_below(block))):
                    self.trim(descendant, 0)
                self.trim(block, int(marked.argmax()))
            else:
                pending += block.children.values()

    def blocks(self) -> Iterator[Block]:
        return _below(self._root)

    def slots(self) -> Slots:
        return np.concatenate([no_slots(), *(block.slots for block in self.blocks())])

    def paths(self) -> Iterator[tuple[Tokens, Slots]]:
        """From the root to each leaf."""
        return (leaf.path() for leaf in self.blocks() if not leaf.children)

    def _grow(self, count: int) -> None:
        self.size += count
        if self.share:
            self.share.size += count

    def _walk(self, tokens: Tokens) -> Iterator[tuple[Block, int]]:
        block, depth = self._root, 0
        while depth < len(tokens) and (child := block.children.get(int(tokens[depth]))):
            length = common_prefix(child.tokens, tokens[depth:])
            whole = length == len(child.tokens)
            yield child, length
            if not whole:
                return
            block, depth = child, depth + length

    def _descend(self, tokens: Tokens) -> tuple[Block, int]:
        """The block at whose end `tokens` leave the tree, split there if need be, and its depth."""
        last, depth = self._root, 0
        for block, length in self._walk(tokens):
            last, depth = block if length == len(block.tokens) else _split(block, length), depth + length
        return last, depth


def _split(block: Block, length: int) -> Block:
    """Give the first `length` slots to a new parent. The rest keeps its identity, and so its age."""
    upper = Block(block.tokens[:length], block.slots[:length], block.parent)
    upper.uses, upper.rank, block.start = block.uses, block.rank, block.start + length
    if block.parent:
        block.parent.children[int(block.tokens[0])] = upper
    block.tokens, block.slots, block.parent = block.tokens[length:].copy(), block.slots[length:].copy(), upper
    upper.children[int(block.tokens[0])] = block
    return upper


def _below(block: Block) -> Iterator[Block]:
    """All descendants, each before its children."""
    pending = list(block.children.values())
    while pending:
        descendant = pending.pop()
        yield descendant
        pending += descendant.children.values()


def _ancestry(block: Block) -> list[Block]:
    blocks = []
    while block.parent:
        blocks.append(block)
        block = block.parent
    return blocks
