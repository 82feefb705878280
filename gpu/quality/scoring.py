"""A job that reads a known reply, to compare what the model predicts behind two ways of computing one prompt."""

from collections.abc import Generator, Sequence

import numpy as np
import torch

from gpu.divergence import Divergence
from gpu.inputs import ProcessedPrompt
from gpu.request import EngineRequest
from gpu.scheduler.jobs import EngineContext, PromptJob
from gpu.scheduler.work import Work

SCORED_TOKENS = 16  # Of a reply, from its start.


class ScoringJob(PromptJob):
    """Feeds `reply` to the model a token at a time, and fills `logits` with the prediction before each token."""

    def __init__(
        self, context: EngineContext, request: EngineRequest, prompt: ProcessedPrompt, reply: Sequence[int]
    ) -> None:
        super().__init__(context, request, prompt, len(reply))
        self._reply = reply

    def _finish(self, computed: np.ndarray) -> Generator[Work, None, object]:
        kv = self._kv
        while True:
            self.logits.append((yield from self._compute(kv.unwritten(kv.length))).clone())
            if kv.length == self._prompt_length:
                self._keep(computed, is_first=True)
            if len(self.logits) == len(self._reply):
                return self._usage(computed)
            kv.append(self._reply[len(self.logits) - 1])


def measured_kl(full: Sequence[torch.Tensor], blended: Sequence[torch.Tensor]) -> float:
    """From the `logits` of two jobs with the same prompt and reply."""
    return Divergence.between(*(torch.stack([*rows]).cpu().float().log_softmax(-1) for rows in (full, blended))).kl
