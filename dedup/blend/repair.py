"""Estimates what the newly moved tokens add to a reply's error, and chooses those to recompute.

A token's *staleness* is the relative squared error of its KV. Its *harm* is the root of its staleness times the
attention that it gets. Neighbours missed the same context, so their errors add up and don't cancel: the estimated KL
divergence is the square of the harm that is left, times a scale that `dedup calibrate` fits for each model.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dedup.blend.rules import probe_length

_LEAST_ATTENTION = 1 / 8  # What the least read tokens get, against an even share.


class MovedSpan(NamedTuple):
    """Positions `start:stop` are newly moved, from a published chunk or from the tenant's own history."""

    start: int
    stop: int
    is_own: bool
    sampled: Sequence[range] = ()  # The stretches whose staleness no spread can tell, so that samples must.


def moved_positions(moves: Sequence[MovedSpan]) -> np.ndarray:
    return np.concatenate([np.empty(0, dtype=np.int32), *(np.arange(m.start, m.stop, dtype=np.int32) for m in moves)])


def harm_of(staleness: np.ndarray, attention: np.ndarray, scale: float) -> np.ndarray:
    """For each moved token, from the share of the probe's attention that it got."""
    # What a sliding window hides from the probe still reaches the reply, through the tokens between.
    seen = attention[attention > 0]
    attention = np.where(attention > 0, attention, np.median(seen) if len(seen) else 1 / len(attention))
    harm: np.ndarray = np.sqrt(scale * staleness * attention)
    return harm


def estimate_kl(moves: Sequence[MovedSpan], harm: np.ndarray, repaired: np.ndarray) -> float:
    """In nats for each token of the reply, once the `repaired` positions are recomputed."""
    return float(harm[~np.isin(moved_positions(moves), repaired)].sum() ** 2)


def may_pay_for_probe(
    staleness: np.ndarray, prompt_length: int, scale: float, tolerance: float, has_sampled: bool
) -> bool:
    """Whether as many tokens as a probe costs could stay unrepaired, if the prompt's end hardly reads them.

    A probe alone is cheap enough to risk. On top of samples it is not, so then they must pass at an even share too.
    """
    mildest = np.sort(staleness)[: probe_length(len(staleness))]
    attention = (1 if has_sampled else _LEAST_ATTENTION) / prompt_length
    return bool(harm_of(mildest, np.full(len(mildest), attention), scale).sum() ** 2 <= tolerance)


def worst(moves: Sequence[MovedSpan], harm: np.ndarray, count: int) -> np.ndarray:
    return moved_positions(moves)[np.argsort(-harm, kind="stable")[:count]]


def within_tolerance(moves: Sequence[MovedSpan], harm: np.ndarray, tolerance: float) -> np.ndarray:
    """The fewest positions that bring the estimated KL within `tolerance`."""
    mildest_first = np.argsort(harm, kind="stable")
    is_left = np.cumsum(harm[mildest_first]) <= math.sqrt(tolerance)  # False for a NaN, which sorts last.
    return np.sort(moved_positions(moves)[mildest_first[~is_left]])
