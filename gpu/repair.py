"""Estimates what each newly moved token would add to a reply's error, and chooses those to recompute.

A token's harm is how much the reply will read it, times how wrong it is. The constants follow a fit to the gradient of
the divergence by each token's staleness, on the tuning split of `benchmarks.blend_quality`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpu.store.pool import Positions

_SHARPNESS = 0.55  # The reply reads what the probe read, but less narrowly.
_OWN_STALENESS = 0.3  # Against 1 for a published chunk, which was computed behind no text at all.
_DEEP_STALENESS, _DEEP_FROM = 0.1, 600  # Behind so much of its own text, a chunk barely depends on what came before.
_ECHO_STALENESS, _ECHO_WINDOW = 4.5, 16
_KL_PER_HARM = 0.28
_DECLINED_FROM = 0.7  # A move that needs this share is computed whole. It then serves the next turn as history.


class Move(NamedTuple):
    """Positions `start:stop` are newly moved. They were computed behind the same text from `seen_from` on."""

    start: int
    stop: int
    seen_from: int
    is_own: bool
    echo_changed: np.ndarray  # For each token: it repeats earlier text here and did not there, or the reverse.


def moved_positions(moves: Sequence[Move]) -> Positions:
    return np.concatenate([np.empty(0, dtype=np.int32), *(np.arange(m.start, m.stop, dtype=np.int32) for m in moves)])


def harm_of(moves: Sequence[Move], attention: np.ndarray) -> np.ndarray:
    """In nats, for each of `moved_positions`. `attention` is what the probe paid each position of the prompt."""
    read, moved = attention.astype(np.float64) ** _SHARPNESS, moved_positions(moves)
    # What a sliding window hides from the probe still reaches the reply, through the tokens between.
    read[moved[read[moved] == 0]] = np.median(read[read > 0])
    read *= _KL_PER_HARM / read.sum()
    harm = []
    for start, stop, seen_from, is_own, echo_changed in moves:
        unseen = max(seen_from, 1) / np.arange(start + 1, stop + 1)  # The share of its context that it has missed.
        echo = np.convolve(echo_changed, np.full(_ECHO_WINDOW, 1 / _ECHO_WINDOW), "same")
        is_deep = np.arange(start, stop) - seen_from >= _DEEP_FROM
        plain = _OWN_STALENESS if is_own else np.where(is_deep, _DEEP_STALENESS, 1)
        staleness = plain ** (1 - echo) * _ECHO_STALENESS**echo
        harm.append(read[start:stop] * unseen**2 * staleness)
    return np.concatenate(harm)


def worst(moves: Sequence[Move], harm: np.ndarray, count: int) -> Positions:
    return moved_positions(moves)[np.argsort(-harm, kind="stable")[:count]]


def within_tolerance(moves: Sequence[Move], harm: np.ndarray, tolerance: float) -> Positions:
    """The fewest positions that leave at most `tolerance` of harm, and the rest of each move that they nearly fill."""
    mildest_first = np.argsort(harm, kind="stable")
    is_repaired = np.empty(len(harm), dtype=np.bool_)
    is_repaired[mildest_first] = np.cumsum(harm[mildest_first]) > tolerance
    for of_move in np.split(is_repaired, np.cumsum([move.stop - move.start for move in moves[:-1]], dtype=np.int64)):
        of_move |= of_move.mean() >= _DECLINED_FROM
    return moved_positions(moves)[is_repaired]
