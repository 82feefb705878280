"""Chooses the next token."""

import math
from collections import Counter
from collections.abc import Mapping

import numpy as np
import torch

from dedup import DedupError
from dedup.errors import is_number, require_int
from gpu.options import Options

MAX_TOP_LOGPROBS = 20


class Sampler:
    """One request's settings and its own random stream, so that no other request can change its draws."""

    def __init__(self, options: Options, id_count: int) -> None:
        temperature, top_p, top_k, seed = options.temperature, options.top_p, options.top_k, options.seed
        if not is_number(temperature) or not 0 <= temperature < math.inf:
            raise DedupError(f"temperature must be a number from 0 up, not {temperature!r}")
        if not is_number(top_p) or not 0 < top_p <= 1:
            raise DedupError(f"top_p must be above 0 and at most 1, not {top_p!r}")
        if top_k is not None:
            require_int("top_k", top_k, 1)
        if seed is not None:
            require_int("seed", seed, 0)
        self._temperature, self._top_p, self._top_k = float(temperature), float(top_p), top_k
        require_int("top_logprobs", options.top_logprobs, 0)
        if options.top_logprobs > MAX_TOP_LOGPROBS:
            raise DedupError(f"top_logprobs must be at most {MAX_TOP_LOGPROBS}")
        for name in ("presence_penalty", "frequency_penalty"):
            if not is_number(penalty := getattr(options, name)) or not -2 <= penalty <= 2:
                raise DedupError(f"{name} must be a number from -2 to 2, not {penalty!r}")
        self._options, self._bias = options, _checked_bias(options.logit_bias or {}, id_count)
        self._counts: Counter[int] = Counter()
        self._random = np.random.default_rng(seed)

    def sample(
        self, logits: torch.Tensor, forbidden: torch.Tensor | None = None
    ) -> tuple[int, float, list[tuple[int, float]]]:
        """A token, its log-probability, and the likeliest tokens with theirs: all under the unchanged logits."""
        logits = logits.to(torch.float32, copy=True)  # On CUDA, a softmax's order of sums follows the row's alignment.
        logprobs, scores = logits.log_softmax(-1), self._adjusted(logits)
        if forbidden is not None:
            scores = scores.masked_fill(forbidden, -math.inf)
        token = self._draw(scores) if self._temperature else int(scores.argmax())
        alternatives = []
        if self._options.top_logprobs:
            top = logprobs.topk(min(self._options.top_logprobs, len(logprobs)))
            alternatives = list(zip(top.indices.tolist(), top.values.tolist(), strict=True))
        if self._options.presence_penalty or self._options.frequency_penalty:
            self._counts[token] += 1
        return token, float(logprobs[token]), alternatives

    def _adjusted(self, logits: torch.Tensor) -> torch.Tensor:
        changes, options = dict(self._bias), self._options
        for token, count in self._counts.items():
            changes[token] = changes.get(token, 0) - options.presence_penalty - count * options.frequency_penalty
        if not changes:
            return logits
        return logits.index_add(
            0, torch.tensor(list(changes), device=logits.device), logits.new_tensor(list(changes.values()))
        )

    def _draw(self, scores: torch.Tensor) -> int:
        ranked = None
        if self._top_k or self._top_p < 1:
            scores, ranked = scores.sort(descending=True, stable=True)
            scores = scores[: self._top_k]
        cumulative = ((scores - scores.max()).cpu().double() / self._temperature).exp().cumsum(0)
        nucleus = cumulative[: int(torch.searchsorted(cumulative, cumulative[-1] * self._top_p)) + 1]
        choice = int(torch.searchsorted(nucleus[:-1], nucleus[-1] * self._random.random(), right=True))
        return choice if ranked is None else int(ranked[choice])


def _checked_bias(bias: object, id_count: int) -> dict[int, float]:
    if isinstance(bias, Mapping) and all(
        isinstance(token, int) and 0 <= token < id_count and is_number(value) and -100 <= value <= 100
        for token, value in bias.items()
    ):
        return dict(bias)
    raise DedupError(f"logit_bias must map token IDs below {id_count} to numbers from -100 to 100")
