"""Lays out a blended prompt: decides which matched spans are moved, and which copy of a text each one uses."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from dedup.blend.movable import MovableRecipe
from dedup.blend.policy import RepairPolicy
from dedup.blend.repair import MovedSpan
from dedup.blend.repeats import ComputedRun, first_sightings
from dedup.blend.rules import MIN_MOVE, TAIL
from dedup.matching.scan import Match
from dedup.planning.published import PublishedChunk
from dedup.tokens import Tokens, true_runs

_MOST_REPEATS_CHANGED = 0.4
RunT = TypeVar("RunT", bound=ComputedRun)


class Borrowed(NamedTuple):
    """Positions `start:stop` use a published chunk's KV, from position `source` of its built form on."""

    start: int
    stop: int
    chunk: PublishedChunk
    source: int
    is_opening: bool = False  # Then it uses the exact copy, and otherwise the movable one.


class MoveLayout(Generic[RunT]):
    """The spans of one prompt that are moved, within a budget of `spare` slots beyond the prompt's own.

    A move costs its repairs, and its chunk's movable copy up to the match's end, which must fit `context_limit` behind
    a lead. The chunks are built in turn, so only the largest scratch counts.
    """

    def __init__(
        self, prompt: Tokens, policy: RepairPolicy, recipe: MovableRecipe, spare: int, context_limit: int
    ) -> None:
        self.moves: list[MovedSpan] = []  # Ascending. Each is also in one of the next two.
        self.borrowed: list[Borrowed] = []
        self.own: list[Match[RunT]] = []
        self.moved = 0
        self._sightings = first_sightings(prompt)
        self._policy, self._recipe, self._spare, self._scratch = policy, recipe, spare, 0
        self._longest_copy = context_limit - recipe.longest_lead
        self._counted: dict[PublishedChunk, int] = {}

    def place(self, start: int, published: Sequence[Match[PublishedChunk]], own: Sequence[Match[RunT]]) -> bool:
        """Place ascending matches from position `start` on, and return whether enough is moved to be worth it.

        The tenant's own copy of a text is preferred, unless it was a repeat there and is not here, or the reverse.
        """
        alike = [run for run in own if self._repeats_changed(run) < _MOST_REPEATS_CHANGED]
        for matches, add in ((alike, self._add_own), (published, self._add_published), (own, self._add_own)):
            for part in list(_within_gaps(matches, self.moves, start, len(self._sightings) - TAIL)):
                add(*part)
            self.moves.sort(key=lambda move: move.start)
        return self.moved >= self._policy.min_moved

    def _repeats_changed(self, match: Match[RunT]) -> float:
        start, stop, run, offset = match
        here = self._sightings[start:stop] < np.arange(start, stop)
        return float(np.mean(run.repeat_mask[offset:][: stop - start] != here))

    def _add_own(self, match: Match[RunT], start: int, stop: int) -> None:
        if self._takes(stop - start, 0):
            self.own.append(Match(start, stop, match.chunk, match.offset + start - match.start))
            self.moves.append(MovedSpan(start, stop, True, [range(start, stop)]))

    def _add_published(self, match: Match[PublishedChunk], start: int, stop: int) -> None:
        chunk = match.chunk
        start = max(start, match.start + chunk.built_from - match.offset)
        count, source = stop - start, chunk.built_position(match.offset + start - match.start)
        growth = max(source + count - self._counted.get(chunk, 0), 0)
        scratch = max(self._recipe.scratch(source + count), self._scratch)
        if source + count <= self._longest_copy and self._takes(count, growth - count + scratch - self._scratch):
            self._scratch = scratch
            self._counted[chunk] = self._counted.get(chunk, 0) + growth
            self.borrowed.append(Borrowed(start, stop, chunk, source))
            # A model reads a passage very differently the second time, which no lead can foresee.
            runs = true_runs(self._sightings[start:stop] < match.start)
            repeated = [range(start + low, start + high) for low, high in runs if high - low >= MIN_MOVE]
            self.moves.append(MovedSpan(start, stop, False, repeated))

    def _takes(self, count: int, slots: int) -> bool:
        """Charge a move of `count` tokens and `slots` extra slots to the budget, unless it is too short or too dear."""
        if count < MIN_MOVE or self._spare - slots < self._policy.max_repairs(self.moved + count):
            return False
        self._spare, self.moved = self._spare - slots, self.moved + count
        return True


def _within_gaps(
    matches: Sequence[Match[Any]], taken: Sequence[MovedSpan], start: int, stop: int
) -> Iterator[tuple[Match[Any], int, int]]:
    """The parts of ascending matches that lie in `start:stop` and in none of the ascending moves."""
    gaps = deque(zip([start, *(move.stop for move in taken)], [*(move.start for move in taken), stop], strict=True))
    for match in matches:
        while gaps and gaps[0][1] <= match.start:
            gaps.popleft()
        for low, high in gaps:
            if low >= match.stop:
                break
            yield match, max(low, match.start), min(high, match.stop)
