"""Turns anchor hits into matches, by comparing tokens."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, Generic, NamedTuple, Protocol

from dedup.matching.anchors import ANCHOR, MAX_CANDIDATES, STRIDE, AnchorTable, ChunkT
from dedup.matching.sieve import Sieve
from dedup.tokens import MIN_RUN, TokenRun, common_suffix

_REACH = STRIDE // 2  # A run of MIN_RUN tokens reaches at least this far past its anchor, on one side or the other.


class Match(NamedTuple, Generic[ChunkT]):
    """A match: the prompt's tokens `start:stop` equal the chunk's from `offset` on."""

    start: int
    stop: int
    chunk: ChunkT
    offset: int


class AnchorIndex(Protocol[ChunkT]):
    """What a `Scanner` searches: an `Automaton` or a `History`."""

    table: AnchorTable[ChunkT]
    sieve: Sieve

    def view(self, prompt: TokenRun) -> Any:
        """The prompt in the form that `hits` reads."""

    def hits(self, view: Any, suspects: Iterator[int]) -> Iterator[tuple[int, list[tuple[ChunkT, int]]]]:
        """Those of the ascending `suspects` at which an anchor probably starts, each with the anchor's places."""


class Scanner(Generic[ChunkT]):
    """Matches one prompt against the chunks of one index that pass `usable`."""

    def __init__(
        self, index: AnchorIndex[ChunkT], prompt: TokenRun, usable: Callable[[ChunkT], bool] = lambda _: True
    ) -> None:
        self._index = index
        self._prompt = prompt
        self._usable = usable
        self._suspects = index.sieve.suspects(prompt.tokens) if index.table.places and len(prompt) >= MIN_RUN else []
        self._view = index.view(prompt) if self._suspects else None

    def matches(self, start: int, stop: int) -> list[Match[ChunkT]]:
        """Disjoint matches in `start:stop`, in order, that leave no MIN_RUN tokens of one chunk unmatched.

        Each is at least MIN_RUN long. The scan resumes after a match, so the time is linear in `stop - start`.
        """
        found: list[Match[ChunkT]] = []
        floor = start
        while stop - floor >= MIN_RUN and (match := self._next_match(floor, stop)):
            # Among near-identical chunks, the right one may show only after the first difference.
            while found and (longer := self._absorb(found[-1], match)):
                found.pop()
                match = longer
            found.append(match)
            floor = match.stop
        return found

    def fill_gaps(self, matches: Sequence[Match[ChunkT]], start: int, stop: int) -> list[Match[ChunkT]]:
        """`matches`, and this index's matches between them."""
        filled = []
        for match in matches:
            filled += [*self.matches(start, match.start), match]
            start = match.stop
        return filled + self.matches(start, stop)

    def _next_match(self, floor: int, stop: int) -> Match[ChunkT] | None:
        for anchor, position, chunk, offset in self._candidates(floor, stop, floor, stop):
            if first := self._extend(position, chunk, offset, floor, stop):
                return self._longest_rival(first, anchor, floor, stop)
        return None

    def _longest_rival(self, best: Match[ChunkT], anchor: int, floor: int, stop: int) -> Match[ChunkT]:
        """The longest of `best` and the matches of other chunks that hold the same stretch.

        Each such chunk has an anchor within one stride. Its match must cover `anchor`, or it could leave a whole run
        unmatched before it.
        """
        for _, position, chunk, offset in self._candidates(anchor, min(anchor + MIN_RUN, stop), floor, stop):
            if best.stop == stop:
                break
            beyond = offset + best.stop - position
            if chunk.bytes_at(beyond, beyond + 1) == self._prompt.bytes_at(best.stop, best.stop + 1):
                rival = self._extend(position, chunk, offset, floor, stop)
                if rival and rival.start <= anchor and rival.stop - rival.start > best.stop - best.start:
                    best = rival
        return best

    def _candidates(self, low: int, high: int, floor: int, stop: int) -> Iterator[tuple[int, int, ChunkT, int]]:
        """For anchors in `low:high`: the anchor's position, and a position, chunk and offset that may line up."""
        unseen = floor  # No window is looked up twice, which keeps padding linear.
        within = range(bisect_left(self._suspects, low), bisect_right(self._suspects, high - ANCHOR))
        for anchor, places in self._index.hits(self._view, map(self._suspects.__getitem__, within)):
            if len(places) <= MAX_CANDIDATES:
                for chunk, offset in places:
                    if self._usable(chunk):
                        yield anchor, anchor, chunk, offset
                continue
            for position in range(max(anchor - STRIDE, unseen), min(anchor, stop - MIN_RUN) + 1):
                proposed = self._index.table.window_places(self._prompt.bytes_at(position, position + MIN_RUN))
                for chunk, offset in islice((place for place in proposed if self._usable(place[0])), MAX_CANDIDATES):
                    yield anchor, position, chunk, offset
            unseen = anchor + 1

    def _extend(self, position: int, chunk: ChunkT, offset: int, floor: int, stop: int) -> Match[ChunkT] | None:
        """Grow a candidate in both directions within `floor:stop`. None if it stays shorter than MIN_RUN."""
        prompt = self._prompt
        if prompt.bytes_at(position, position + ANCHOR + _REACH) != chunk.bytes_at(
            offset, offset + ANCHOR + _REACH
        ) and (
            min(position, offset) < _REACH
            or prompt.bytes_at(position - _REACH, position) != chunk.bytes_at(offset - _REACH, offset)
        ):
            return None
        after = prompt.agreement(position, stop, chunk, offset)
        before = common_suffix(prompt.tokens[floor:position], chunk.tokens[:offset]) if offset else 0
        if before + after < MIN_RUN:
            return None
        return Match(position - before, position + after, chunk, offset - before)

    def _absorb(self, earlier: Match[ChunkT], match: Match[ChunkT]) -> Match[ChunkT] | None:
        """`match` grown back over all of `earlier`, if its chunk holds that text too."""
        offset = match.offset - (match.start - earlier.start)
        if earlier.stop != match.start or offset < 0:
            return None
        if self._prompt.bytes_at(earlier.start, match.start) != match.chunk.bytes_at(offset, match.offset):
            return None
        return Match(earlier.start, match.stop, match.chunk, offset)


def match_all(scanners: Sequence[Scanner[ChunkT]], length: int) -> list[Match[ChunkT]]:
    """The matches of several indexes together. Where they overlap, the longest wins."""
    each = [(scanner, found) for scanner in scanners if (found := scanner.matches(0, length))]
    if len(each) <= 1:
        return each[0][1] if each else []
    taken, chosen, contested = bytearray(length), [], False
    for match in sorted((match for _, found in each for match in found), key=lambda m: m.start - m.stop):
        if taken.find(1, match.start, match.stop) < 0:
            taken[match.start : match.stop] = b"\1" * (match.stop - match.start)
            chosen.append(match)
        else:
            contested = True
    chosen.sort(key=lambda match: match.start)
    if contested:
        for scanner, _ in each:
            chosen = scanner.fill_gaps(chosen, 0, length)
    return chosen
