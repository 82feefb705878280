"""The nodes of a radix tree."""

import math
from collections.abc import Iterator

import numpy as np

from dedup.tokens import Tokens
from gpu.kvcache.indices import Slots


class RadixNode:
    """A run of written slots with their tokens. It is split and trimmed, but its slots are never written."""

    __slots__ = ("children", "chunk", "estimated_kl", "parent", "rank", "slots", "start", "tokens", "uses")

    def __init__(self, tokens: Tokens, slots: Slots, parent: "RadixNode | None") -> None:
        self.tokens = tokens.copy()  # A view would keep its whole base array alive.
        self.slots = slots.copy()
        self.parent = parent
        self.children: dict[int, RadixNode] = {}
        self.start: int = parent.start + len(parent.tokens) if parent else 0
        self.chunk: str | None = None  # The last published chunk that was used through it.
        self.estimated_kl = 0.0  # In a blended tree: that of the request that computed it.
        self.uses, self.rank = -math.inf, (-math.inf, 0)  # The ranking's.

    def path(self) -> tuple[Tokens, Slots]:
        """From the root to its end."""
        nodes = self.ancestry()[::-1]
        return np.concatenate([n.tokens for n in nodes]), np.concatenate([n.slots for n in nodes])

    def ancestry(self) -> list["RadixNode"]:
        """This node and those above it, without the root."""
        node, nodes = self, []
        while node.parent:
            nodes.append(node)
            node = node.parent
        return nodes

    def descendants(self) -> Iterator["RadixNode"]:
        """All nodes below this one, each before its children."""
        pending = list(self.children.values())
        while pending:
            yield (node := pending.pop())
            pending += node.children.values()

    def split(self, length: int) -> "RadixNode":
        """Move the first `length` slots to a new parent, and return it. This node keeps the rest, and its rank."""
        upper = RadixNode(self.tokens[:length], self.slots[:length], self.parent)
        upper.uses, upper.rank, self.start = self.uses, self.rank, self.start + length
        upper.estimated_kl = self.estimated_kl
        if self.parent:
            self.parent.children[int(self.tokens[0])] = upper
        self.tokens, self.slots, self.parent = self.tokens[length:].copy(), self.slots[length:].copy(), upper
        upper.children[int(self.tokens[0])] = self
        return upper
