"""Chooses which newly moved tokens are recomputed."""

from collections.abc import Sequence

import numpy as np

from gpu.store.pool import Positions

# Fitted to conversations of web agents; docs/performance.md has how they do on others.
_REPLY_ATTENTION = 3
_STALENESS_AT_START, _FADE_TOKENS = 100, 32


def moved_positions(moves: Sequence[tuple[int, int]]) -> Positions:
    return np.concatenate([np.empty(0, dtype=np.int32), *(np.arange(*move, dtype=np.int32) for move in moves)])


def worst_first(moves: Sequence[tuple[int, int]], attention: np.ndarray) -> Positions:
    """The moved positions by their likely harm: how much each will be read, times how wrong it is."""
    harm = []
    for start, stop in moves:
        paid = attention[start:stop].astype(np.float64)
        # The reply will also read what the probe passed over, roughly as the probe read the rest of the move.
        read = paid + _REPLY_ATTENTION * np.median(paid)
        # A move's first tokens have missed the text that mattered most to them.
        harm.append(read * (1 + _STALENESS_AT_START / (1 + np.arange(stop - start) / _FADE_TOKENS) ** 2))
    return moved_positions(moves)[np.argsort(-np.concatenate(harm), kind="stable")]
