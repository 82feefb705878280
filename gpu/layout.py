"""Decides where each position of a prompt gets its KV.

It looks at the vocabulary, the configuration and the tenant's own cache, and never at which published blocks are
resident: other tenants' traffic decides that, so it must not show in a plan or in usage.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from dedup.blending import MIN_MOVE, TAIL
from dedup.published import PublishedChunk
from gpu.intake import Order
from gpu.store.block_store import TenantCache
from gpu.store.pool import Slots


class Borrowed(NamedTuple):
    """Positions `start:stop` use a published chunk's slots, from its built position `source` on."""

    start: int
    stop: int
    chunk: PublishedChunk
    source: int


class Owned(NamedTuple):
    """Positions from `start` on use slots from the tenant's own cache."""

    start: int
    slots: Slots


@dataclass(frozen=True)
class Limits:
    capacity: int
    context: int
    repair: float

    def repairs(self, moved: int) -> int:
        return math.ceil(moved * self.repair)


@dataclass
class Layout:
    exact: int = 0  # The length of the prefix that is reused exactly.
    inherited: int = 0  # That, and what follows it on an earlier blended path.
    owned: list[Owned] = field(default_factory=list)
    borrowed: list[Borrowed] = field(default_factory=list)
    moves: list[tuple[int, int]] = field(default_factory=list)  # The (start, stop) of what is newly moved.
    builds: dict[PublishedChunk, int] = field(default_factory=dict)  # How much of each built form is needed.

    @property
    def moved(self) -> int:
        return sum(stop - start for start, stop in self.moves)

    def chunk_tokens(self) -> dict[str, int]:
        counts = dict.fromkeys((chunk.id for chunk in self.builds), 0)
        for part in self.borrowed:
            counts[part.chunk.id] += part.stop - part.start
        return counts

    def borrow(self, part: Borrowed) -> None:
        self.borrowed.append(part)
        self.builds[part.chunk] = max(self.builds.get(part.chunk, 0), part.source + part.stop - part.start)

    def exact_until(self, length: int) -> int:
        """How much of a sequence of `length` tokens has seen nothing approximate."""
        return self.exact if self.inherited > self.exact else min(self.moves, default=(length,))[0]


def lay_out(order: Order, own: TenantCache, length: int, limits: Limits) -> Layout:
    """`length` counts the prompt and what may be generated. The layout always fits an otherwise empty pool."""
    layout = Layout()
    reusable = order.prompt.tokens[:-1]  # The last token is always computed: it gives the logits.
    own_prefix = own.exact.lookup(reusable)
    opening_length = min(order.opening_length, len(reusable))
    if order.opening and opening_length > len(own_prefix):
        layout.borrow(Borrowed(0, opening_length, order.opening, 0))
    else:
        layout.owned.append(Owned(0, own_prefix))
    layout.exact = layout.inherited = max(opening_length, len(own_prefix))
    if order.reuse == "blend":
        inherited = own.blended.lookup(reusable)[layout.exact :]
        layout.owned.append(Owned(layout.exact, inherited))
        layout.inherited += len(inherited)
        _add_moves(layout, order, own, limits.capacity - length, limits)
    return layout


def _add_moves(layout: Layout, order: Order, own: TenantCache, spare: int, limits: Limits) -> None:
    """A move costs slots beyond the prompt's own: its chunk up to the match's end, and its repairs."""
    end, moved = len(order.prompt) - TAIL, 0
    counted: dict[PublishedChunk, int] = {}
    for match in order.matches:
        start = max(match.start, layout.inherited, match.start + match.chunk.built_from - match.offset)
        count = min(match.stop, end) - start
        source = match.chunk.built_position(match.offset + start - match.start)
        growth = max(source + count - counted.get(match.chunk, 0), 0)
        if count >= MIN_MOVE and source + count <= limits.context:
            left = spare - growth + count
            if left >= limits.repairs(moved + count):
                layout.borrow(Borrowed(start, start + count, match.chunk, source))
                layout.moves.append((start, start + count))
                counted[match.chunk] = counted.get(match.chunk, 0) + growth
                spare, moved = left, moved + count

    for low, high in list(_gaps(layout.moves, layout.inherited, len(order.prompt))):
        for found in own.history.match(order.prompt, low, high):
            count = min(found.stop, end) - found.start
            if count >= MIN_MOVE and spare >= limits.repairs(moved + count):
                layout.owned.append(Owned(found.start, found.chunk.slots[found.offset : found.offset + count]))
                layout.moves.append((found.start, found.start + count))
                moved += count


def _gaps(ranges: list[tuple[int, int]], start: int, stop: int) -> Iterator[tuple[int, int]]:
    for low, high in ranges:
        yield start, low
        start = high
    yield start, stop
