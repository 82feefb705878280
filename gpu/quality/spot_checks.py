"""Computes a share of each tenant's blended requests again in full, and holds the tenant to what that measures."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
import torch

from dedup.blend.tightening import Tightening
from gpu.errors import EngineError
from gpu.inputs import ProcessedPrompt
from gpu.outputs import SpotChecks
from gpu.quality.scoring import SCORED_TOKENS, ScoringJob, measured_kl
from gpu.request import EngineRequest
from gpu.sampling.reply_writer import ReplyWriter
from gpu.scheduler.jobs import EngineContext, PromptJob
from gpu.scheduler.work import Claim, Job, Work

# A check's result applies after this many more of the tenant's blend requests, however soon it is there. The next one
# waits for it. So the tenant's own requests decide which of them is tightened, and the load doesn't.
GRACE_REQUESTS = 2


@dataclass
class _Check:
    request: EngineRequest
    served_within: float
    applies_from: int = 0  # The number of a blend request.
    kl: float | None = None  # Stays None if the check fails.


class _Ledger:
    """One tenant's checks. Thread-safe."""

    def __init__(self, tolerance: float, share: Fraction) -> None:
        self._tightening, self._share = Tightening(tolerance), share
        self._pending: deque[_Check] = deque()
        self._requests = self._blended = self._count = 0
        self._total_kl = 0.0
        self._lock = threading.Lock()
        self.is_erased = False

    def number_request(self) -> int:
        with self._lock:
            self._requests += 1
            return self._requests

    def is_settled(self, number: int) -> bool:
        with self._lock:
            return all(check.request.done for check in self._pending if check.applies_from <= number)

    def tolerance_for(self, number: int) -> float:
        with self._lock:
            while self._pending and self._pending[0].applies_from <= number:
                if (check := self._pending.popleft()).kl is not None:
                    self._tightening.add(check.kl, check.served_within)
            return self._tightening.tolerance

    def count_blended(self) -> bool:
        """Returns whether this one is to be checked."""
        with self._lock:
            self._blended += 1
            return int(self._blended * self._share) > int((self._blended - 1) * self._share)

    def open_check(self, check: _Check) -> None:
        """Only once its job is queued, so that no request waits for a check that stands behind it."""
        with self._lock:
            check.applies_from = self._requests + GRACE_REQUESTS + 1
            self._pending.append(check)

    def close_check(self, check: _Check, kl: float) -> None:
        with self._lock:
            check.kl, self._count, self._total_kl = kl, self._count + 1, self._total_kl + kl

    def erase(self) -> None:
        with self._lock:
            self.is_erased = True
            for check in self._pending:
                check.request.cancel()

    def summary(self) -> SpotChecks:
        with self._lock:
            return SpotChecks(self._count, self._total_kl, self._tightening.tolerance)


class SpotChecker:
    """Makes the jobs of blend requests. `submit` queues a check, which then runs as one of its tenant's requests."""

    def __init__(self, share: float, submit: Callable[[Job], None]) -> None:
        self._share, self._submit = Fraction(share).limit_denominator(10**9), submit
        self._ledgers: dict[str, _Ledger] = {}

    def job(
        self,
        context: EngineContext,
        request: EngineRequest,
        prompt: ProcessedPrompt,
        max_tokens: int = 0,
        writer: ReplyWriter | None = None,
    ) -> PromptJob:
        ledger = self._ledgers.setdefault(prompt.tenant, _Ledger(context.tolerance, self._share))
        return _WatchedJob(ledger, self._submit, context, request, prompt, max_tokens, writer)

    def by_tenant(self) -> dict[str, SpotChecks]:
        return {tenant: ledger.summary() for tenant, ledger in self._ledgers.copy().items()}

    def forget(self, tenant: str) -> None:
        if ledger := self._ledgers.pop(tenant, None):
            ledger.erase()


class _WatchedJob(PromptJob):
    """A blend request within its tenant's present tolerance. If its turn has come, it leaves a check behind."""

    def __init__(
        self,
        ledger: _Ledger,
        submit: Callable[[Job], None],
        context: EngineContext,
        request: EngineRequest,
        prompt: ProcessedPrompt,
        max_tokens: int,
        writer: ReplyWriter | None,
    ) -> None:
        super().__init__(context, request, prompt, max_tokens, writer)
        self._ledger, self._submit, self._number = ledger, submit, ledger.number_request()

    @property
    def is_ready(self) -> bool:
        return self._ledger.is_settled(self._number)

    def _claim_to_start(self) -> Claim:
        if tolerance := self._ledger.tolerance_for(self._number):
            self._tolerance = min(self._tolerance, tolerance)
        else:
            self._prompt = replace(self._prompt, reuse="exact")
        return super()._claim_to_start()

    def _plan_prefill(self) -> Generator[Work, None, np.ndarray]:
        computed = yield from super()._plan_prefill()
        if self._writer and self._usage(computed).moved_tokens and self._ledger.count_blended():
            self.logits_wanted = SCORED_TOKENS
        return computed

    def _finish(self, computed: np.ndarray) -> Generator[Work, None, object]:
        result = yield from super()._finish(computed)
        if self.logits and not self._ledger.is_erased:
            prompt = replace(self._prompt, reuse="exact", keep=False)
            reply, logits = self.request.tokens[: len(self.logits)], [row.cpu() for row in self.logits]
            check = _Check(EngineRequest(lambda: None), self._tolerance)
            with suppress(EngineError):  # The engine is closing.
                self._submit(_CheckJob(self._context, prompt, reply, logits, self._ledger, check))
                self._ledger.open_check(check)
        return result


class _CheckJob(ScoringJob):
    def __init__(
        self,
        context: EngineContext,
        prompt: ProcessedPrompt,
        reply: Sequence[int],
        blended: Sequence[torch.Tensor],
        ledger: _Ledger,
        check: _Check,
    ) -> None:
        super().__init__(context, check.request, prompt, reply)
        self._blended, self._ledger, self._check = blended, ledger, check

    def _finish(self, computed: np.ndarray) -> Generator[Work, None, object]:
        result = yield from super()._finish(computed)
        self._ledger.close_check(self._check, measured_kl(self.logits, self._blended))
        return result
