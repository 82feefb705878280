"""Decides where each position of a prompt gets its KV.

It looks at the vocabulary, the configuration and the tenant's own cache, and never at which published blocks are
resident: other tenants' traffic decides that, so it must not show in a plan or in usage.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dedup.blend.layout import Borrowed, MoveLayout
from dedup.blend.repair import MovedSpan
from gpu.inputs import ProcessedPrompt
from gpu.kvcache.block_store import ChunkCopy, TenantCache
from gpu.kvcache.history import ResidentRun
from gpu.kvcache.indices import Slots
from gpu.kvcache.tree import RadixTree
from gpu.tiers.loading import Stored
from gpu.tiers.storage import TieredStorage


class Owned(NamedTuple):
    """Positions from `start` on use slots from the tenant's own cache."""

    start: int
    slots: Slots


@dataclass
class Layout:
    """The sources of a prompt's KV: exact and blended prefixes, stored pages and moved spans."""

    exact: int = 0  # The length of the prefix that is reused exactly.
    inherited: int = 0  # That, and what follows it on an earlier blended path.
    inherited_kl: float = 0.0  # The estimate with which that path was computed.
    owned: list[Owned] = field(default_factory=list)
    borrowed: list[Borrowed] = field(default_factory=list)
    stored: list[Stored] = field(default_factory=list)  # The tenant's own, in the tiers.
    moves: list[MovedSpan] = field(default_factory=list)
    builds: dict[ChunkCopy, int] = field(default_factory=dict)  # How much of each copy is needed.

    @property
    def moved(self) -> int:
        return sum(move.stop - move.start for move in self.moves)

    def chunk_tokens(self, computed: np.ndarray) -> dict[str, int]:
        """Without the repairs, which `computed` marks among all the positions."""
        counts = dict.fromkeys((copy.chunk.id for copy in self.builds), 0)
        for part in self.borrowed:
            counts[part.chunk.id] += int(np.count_nonzero(~computed[part.start : part.stop]))
        return counts

    def borrow(self, part: Borrowed) -> None:
        self.borrowed.append(part)
        copy = copy_for(part)
        self.builds[copy] = max(self.builds.get(copy, 0), part.source + part.stop - part.start)

    def exact_until(self, length: int) -> int:
        """How much of a sequence of `length` tokens has seen nothing approximate."""
        return self.exact if self.inherited > self.exact else min((m.start for m in self.moves), default=length)

    def add_moves(
        self, prompt: ProcessedPrompt, own: TenantCache, new_moves: Callable[[], MoveLayout[ResidentRun]]
    ) -> None:
        """Move what matches behind the prefix."""
        runs = own.history.match(prompt.run, self.inherited, len(prompt.run))
        if not runs and not prompt.matches:
            return
        placed = new_moves()
        if placed.place(self.inherited, prompt.matches, runs):
            self.moves = placed.moves
            self.owned += [Owned(start, run.slots[offset:][: stop - start]) for start, stop, run, offset in placed.own]
            for part in placed.borrowed:
                self.borrow(part)


def copy_for(part: Borrowed) -> ChunkCopy:
    return ChunkCopy(part.chunk, is_movable=not part.is_opening)


def match_prefix(
    prompt: ProcessedPrompt, own: TenantCache, storage: TieredStorage | None, tolerance: float, loosest: float
) -> Layout:
    """The layout of the longest reusable prefix: an opening or the tenant's exact cache, and then its blended one.

    Blended KV must have been computed within `tolerance`. The tiers keep no estimate, so theirs counts as `loosest`.
    """
    layout = Layout()
    reusable = prompt.run.tokens[:-1]  # The last token is always computed: it gives the logits.

    def continue_from_storage(tree: RadixTree) -> bool:
        if storage and (stored := storage.find(tree.owner, reusable, layout.inherited)):
            layout.stored.append(stored)
            layout.inherited = stored.stop
            return True
        return False

    own_prefix = own.exact.lookup(reusable)
    opening_length = min(prompt.opening_length, len(reusable))
    if prompt.opening and opening_length > len(own_prefix):
        layout.borrow(Borrowed(0, opening_length, prompt.opening, 0, is_opening=True))
    else:
        layout.owned.append(Owned(0, own_prefix))
    layout.inherited = max(opening_length, len(own_prefix))
    continue_from_storage(own.exact)
    layout.exact = layout.inherited
    if prompt.reuse == "blend":
        path, estimated_kl = own.blended.lookup_within(reusable, tolerance)
        if len(inherited := path[layout.exact :]):
            layout.owned.append(Owned(layout.exact, inherited))
            layout.inherited, layout.inherited_kl = len(path), estimated_kl
        if tolerance >= loosest and continue_from_storage(own.blended):
            layout.inherited_kl = loosest
    return layout
