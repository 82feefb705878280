"""The repair policies that are compared: ours, and two baselines.

The baselines are written from their papers' descriptions. They get our layout, our movable copies and a fixed share,
and pay for no probe.
"""

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from transformers import DynamicCache

from dedup.blend.policy import FixedShare, MovedPrompt, RepairPolicy, WithinTolerance
from dedup.blend.repair import moved_positions, worst

Priorities = Callable[[Any, MovedPrompt], np.ndarray]


def _first_of_each(model: Any, prompt: MovedPrompt) -> np.ndarray:
    """EPIC: the same number of tokens from the start of each move."""
    return np.concatenate([-np.arange(move.stop - move.start) for move in prompt.moves])


@torch.inference_mode()
def _largest_change(model: Any, prompt: MovedPrompt) -> np.ndarray:
    """CacheBlend: run the first layer in full, and compare the second's values with the stored ones. Not charged."""
    moved, cache = moved_positions(prompt.moves), DynamicCache()
    tokens = torch.tensor(prompt.tokens[: moved[-1] + 1], device=model.device)[None]
    with patch.object(model.config, "num_hidden_layers", 2):
        model.base_model(tokens, past_key_values=cache)
    fresh = cache.layers[1].values[0, :, moved].transpose(0, 1).float().cpu()
    return (fresh - torch.from_numpy(prompt.read_values(1))).square().sum((1, 2)).numpy()


BASELINES: dict[str, Priorities] = {"EPIC": _first_of_each, "CacheBlend": _largest_change}


class Baseline(FixedShare):
    """Repairs a fixed share of the moved tokens: those with the highest priorities."""

    def __init__(self, model: Any, priorities: Priorities, share: float) -> None:
        super().__init__(share)
        self._model, self._priorities = model, priorities

    def needs_probe(self, moved: int) -> bool:
        return False

    def choose(self, prompt: MovedPrompt) -> np.ndarray:
        count = self.max_repairs(len(moved := moved_positions(prompt.moves)))
        return worst(prompt.moves, self._priorities(self._model, prompt), count) if count else moved[:0]


def policy_of(model: Any, rule: str, setting: float) -> RepairPolicy:
    """`setting` is a baseline's share. Ours takes its tolerance from each request."""
    return Baseline(model, BASELINES[rule], setting) if rule in BASELINES else WithinTolerance()
