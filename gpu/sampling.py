"""Chooses the next token."""

import math

import numpy as np
import torch

from dedup import DedupError
from dedup.errors import is_number, require_int


class Sampler:
    """One request's settings and its own random stream, so that no other request can change its draws."""

    def __init__(self, temperature: float, top_p: float, top_k: int | None, seed: int | None) -> None:
        if not is_number(temperature) or not 0 <= temperature < math.inf:
            raise DedupError(f"temperature must be a number from 0 up, not {temperature!r}")
        if not is_number(top_p) or not 0 < top_p <= 1:
            raise DedupError(f"top_p must be above 0 and at most 1, not {top_p!r}")
        if top_k is not None:
            require_int("top_k", top_k, 1)
        if seed is not None:
            require_int("seed", seed, 0)
        self._temperature, self._top_p, self._top_k = float(temperature), float(top_p), top_k
        self._random = np.random.default_rng(seed)

    def sample(self, logits: torch.Tensor) -> tuple[int, float]:
        """A token, and its log-probability under the unchanged logits."""
        logprobs = logits.float().log_softmax(-1)
        token = self._draw(logprobs) if self._temperature else int(logits.argmax())
        return token, float(logprobs[token])

    def _draw(self, logprobs: torch.Tensor) -> int:
        ranked = None
        if self._top_k or self._top_p < 1:
            logprobs, ranked = logprobs.sort(descending=True, stable=True)
            logprobs = logprobs[: self._top_k]
        cumulative = ((logprobs - logprobs.max()).cpu().double() / self._temperature).exp().cumsum(0)
        nucleus = cumulative[: int(torch.searchsorted(cumulative, cumulative[-1] * self._top_p)) + 1]
        choice = int(torch.searchsorted(nucleus[:-1], nucleus[-1] * self._random.random(), right=True))
        return choice if ranked is None else int(ranked[choice])
