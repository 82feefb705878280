"""Turns a request's samples, one after another, into its reply."""

import time
from collections.abc import Collection

from dedup.requests.options import MissReason
from gpu.outputs import Delta, Reply, Usage
from gpu.request import EngineRequest
from gpu.sampling.detokenizer import Detokenizer
from gpu.sampling.params import SamplingState
from gpu.sampling.sampler import Sample


class ReplyWriter:
    """Making one checks the options, so that a bad one is refused before anything is queued."""

    def __init__(
        self, request: EngineRequest, sampling: SamplingState, text: Detokenizer, stop_tokens: Collection[int]
    ) -> None:
        self._request, self.sampling, self._text, self._stop_tokens = request, sampling, text, stop_tokens
        self._first_token_seconds = 0.0
        self.stopped = False

    def add(self, sample: Sample, is_last: bool) -> None:
        token, logprob, alternatives = sample
        may_end = self.sampling.may_end
        self.sampling.accept(token)
        self._first_token_seconds = self._first_token_seconds or time.perf_counter() - self._request.arrived
        is_end, constraint = token in self._stop_tokens, self.sampling.constraint
        self.stopped = is_end or (constraint is not None and constraint.accept(token))
        text = self._text.add(None if is_end else token, is_last or self.stopped, may_end)
        self.stopped |= self._text.stop_string is not None
        self._request.add(Delta(text, token, logprob, alternatives))

    def reply(
        self, usage: Usage, miss_reason: MissReason | None, chunk_tokens: dict[str, int], estimated_kl: float | None
    ) -> Reply:
        request = self._request
        return Reply(
            text=request.text,
            tokens=list(request.tokens),
            logprobs=list(request.logprobs),
            usage=usage,
            finish_reason="stop" if self.stopped else "length",
            stop_string=self._text.stop_string,
            miss_reason=miss_reason,
            chunk_tokens=chunk_tokens,
            first_token_seconds=self._first_token_seconds,
            estimated_kl=estimated_kl,
        )
