"""Measures staleness within a request, by recomputing a few moved tokens on trial and interpolating between them."""

from collections.abc import Iterator, Sequence

import numpy as np

from dedup.blend.repair import MovedSpan, moved_positions
from dedup.blend.rules import TAIL

_FIRST = (0, 2, 6, 14)  # Offsets into a stretch, whose start is the most stale and changes the fastest.
_STRIDE = 32
_LITERALS = 8  # Those just before a stretch are computed with its samples, which would otherwise miss an insertion.


def sample_passes(moves: Sequence[MovedSpan], is_literal: np.ndarray) -> Iterator[np.ndarray]:
    """The ascending positions of each trial pass, which has at most `TAIL`. A stretch's are all in one pass."""
    pending: list[int] = []
    for stretch in (stretch for move in moves for stretch in move.sampled):
        count = min(len(stretch) // _STRIDE, TAIL - _LITERALS - len(_FIRST))
        offsets = [*_FIRST, *(len(stretch) * number // count - 1 for number in range(1, count + 1))]
        before = range(max(stretch.start - _LITERALS, pending[-1] + 1 if pending else 0), stretch.start)
        positions = [*(at for at in before if is_literal[at]), *(stretch[offset] for offset in offsets)]
        if len(pending) + len(positions) > TAIL:
            yield np.array(pending, dtype=np.int32)
            pending = []
        pending += positions
    if pending:
        yield np.array(pending, dtype=np.int32)


def staleness_of(moves: Sequence[MovedSpan], spread: np.ndarray, samples: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """For each of `moved_positions`: its `spread`, or in a sampled stretch what the `samples` around it showed."""
    staleness, positions = spread.astype(np.float64), moved_positions(moves)
    for stretch in (stretch for move in moves for stretch in move.sampled):
        within, first = (stretch.start <= samples) & (samples < stretch.stop), positions.searchsorted(stretch.start)
        staleness[first : first + len(stretch)] = np.interp(np.array(stretch), samples[within], errors[within])
    return staleness
