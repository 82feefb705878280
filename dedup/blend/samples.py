"""Measures staleness within a request, by recomputing a few moved tokens on trial and interpolating between them."""

from collections.abc import Iterator, Sequence

import numpy as np

from dedup.blend.repair import MovedSpan, moved_positions
from dedup.blend.rules import TAIL

_FIRST = (0, 2, 6, 14)  # Offsets into a stretch, whose start is the most stale and changes the fastest.
_STRIDE, _MOST_STRIDES = 32, 20
# The first tokens of an own passage still encode the words that stood before it. After an edit of one word their KV is
# close, yet it names the old word, so no sample is trusted there.
_EDIT_WINDOW = 16


def sample_passes(moves: Sequence[MovedSpan]) -> Iterator[np.ndarray]:
    """The ascending positions of each trial pass, which has at most `TAIL`. A stretch's are all in one pass."""
    pending: list[int] = []
    for positions in (_samples_in(stretch, move.is_own) for move in moves for stretch in move.sampled):
        if len(pending) + len(positions) > TAIL:
            yield np.array(pending, dtype=np.int32)
            pending = []
        pending += positions
    if pending:
        yield np.array(pending, dtype=np.int32)


def staleness_of(moves: Sequence[MovedSpan], spread: np.ndarray, samples: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """For each of `moved_positions`: its `spread`, or in a sampled stretch what the `samples` around it showed.

    It is infinite at the start of an own passage, which is therefore repaired first, and at any tolerance.
    """
    staleness, positions = spread.astype(np.float64), moved_positions(moves)
    for stretch in (stretch for move in moves for stretch in move.sampled):
        within, first = (stretch.start <= samples) & (samples < stretch.stop), positions.searchsorted(stretch.start)
        staleness[first : first + len(stretch)] = np.interp(np.array(stretch), samples[within], errors[within])
    for first in positions.searchsorted([move.start for move in moves if move.is_own]):
        staleness[first : first + _EDIT_WINDOW] = np.inf
    return staleness


def _samples_in(stretch: range, is_own: bool) -> list[int]:
    count = min(len(stretch) // _STRIDE or 1, _MOST_STRIDES)
    offsets = *_FIRST, *(len(stretch) * number // count - 1 for number in range(1, count + 1))
    return sorted({stretch[max(offset, _EDIT_WINDOW if is_own else 0)] for offset in offsets})
