"""What each block is worth keeping: how often it was used lately, times what a token of it costs to compute again."""

import math
from collections import OrderedDict
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpu.store.tree import Block, Tree

HALF_LIFE = 2.0  # A use counts half once so many pools' worth of tokens has been computed since.
ATTENTION_DOUBLES_AT = 32_768  # About the position where attention costs as much as the rest of a token.


class Ranking:
    """Uses are kept as log2 of their sum, each weighed by 2 to the power of its time. So they never need ageing."""

    def __init__(self, capacity: int) -> None:
        # Least recently used first, and a block always before its parent.
        self.recency: OrderedDict[Block, Tree] = OrderedDict()
        self._half_life, self._now = HALF_LIFE * capacity, 0.0
        self._chunk_uses: dict[str, float] = {}  # They outlast eviction, or a chunk could never earn its place.

    def advance(self, tokens: int) -> None:
        self._now += tokens / self._half_life

    def touch(self, path: list["Block"], tree: "Tree", chunk: str | None, is_use: bool) -> None:
        """`path` runs from a block up to the root. Without `is_use`, it counts as recent and no more."""
        least = self._now
        if chunk is not None:
            earlier = self._chunk_uses.get(chunk, -math.inf)
            self._chunk_uses[chunk] = self._with_use(earlier) if is_use else earlier
            least = max(least, self._chunk_uses[chunk])
        for block in path:
            block.uses = max(self._with_use(block.uses) if is_use else block.uses, least)
            block.chunk = chunk
            self.recency[block] = tree
            self.recency.move_to_end(block)

    def keep_only(self, chunk_ids: frozenset[str]) -> None:
        self._chunk_uses = {chunk: uses for chunk, uses in self._chunk_uses.items() if chunk in chunk_ids}

    @staticmethod
    def worth(block: "Block") -> float:
        return block.uses + math.log2(1 + block.start / ATTENTION_DOUBLES_AT)

    def _with_use(self, uses: float) -> float:
        return max(uses, self._now) + math.log2(1 + 2 ** -abs(uses - self._now))
