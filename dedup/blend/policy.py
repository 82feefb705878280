"""Repair policies, which decide how many of a prompt's moved tokens are recomputed, and which."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from dedup.blend.repair import MovedSpan, moved_positions, within_tolerance, worst
from dedup.blend.rules import MIN_MOVED
from dedup.tokens import Tokens


class MovedPrompt(NamedTuple):
    """What a policy may look at: a prompt whose moved spans have their cached KV in place."""

    tokens: Tokens
    moves: Sequence[MovedSpan]
    tolerance: float  # The request's own.
    harm: np.ndarray | None  # Of each moved token, if the policy asked for a probe.
    read_values: Callable[[int], np.ndarray]  # Given a layer: the cached values, as [moved tokens, kv heads, dim].


class RepairPolicy(Protocol):
    """Chooses the moved tokens to recompute. `moved` is always the number of newly moved tokens in one prompt."""

    min_moved: int  # A prompt with fewer moves nothing.
    keeps_tolerance: bool  # If so, the engine computes a prompt whole where the tolerance leaves nothing to save.

    def max_repairs(self, moved: int) -> int:
        """Upper bound on the tokens recomputed among `moved`. The engine reserves that many slots."""

    def needs_probe(self, moved: int) -> bool:
        """Whether the engine must first measure the moved tokens' staleness, and the attention that they get."""

    def choose(self, prompt: MovedPrompt) -> np.ndarray:
        """The positions to recompute. Called only for a prompt that has moves."""


class WithinTolerance:
    """Repairs the fewest tokens that bring the estimated KL divergence from a full prefill within the tolerance."""

    min_moved, keeps_tolerance = MIN_MOVED, True

    def max_repairs(self, moved: int) -> int:
        return moved

    def needs_probe(self, moved: int) -> bool:
        return True

    def choose(self, prompt: MovedPrompt) -> np.ndarray:
        assert prompt.harm is not None
        return within_tolerance(prompt.moves, prompt.harm, prompt.tolerance)


class FixedShare:
    """Repairs a fixed share of the moved tokens: the most harmful."""

    min_moved, keeps_tolerance = 0, False

    def __init__(self, share: float) -> None:
        self._share = share

    def max_repairs(self, moved: int) -> int:
        return math.ceil(moved * self._share)

    def needs_probe(self, moved: int) -> bool:
        return 0 < self.max_repairs(moved) < moved

    def choose(self, prompt: MovedPrompt) -> np.ndarray:
        count = self.max_repairs(len(moved := moved_positions(prompt.moves)))
        return moved[:count] if prompt.harm is None else worst(prompt.moves, prompt.harm, count)  # None, or all.
