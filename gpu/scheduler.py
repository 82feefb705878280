"""Packs the work of several jobs into one pass, within a budget of tokens."""

import time
import traceback
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Protocol

import torch

from dedup.tokens import Tokens
from gpu.errors import REQUEST_FAILURES, EngineError
from gpu.model.batch import Batch, Sequence
from gpu.model.runner import ModelRunner
from gpu.pacing import Pacer
from gpu.request import Request
from gpu.store.block_store import Lease
from gpu.store.pool import Positions, Slots
from gpu.tiers.costs import MIN_TIMED_TOKENS, Costs

LOAD_POLL_SECONDS = 0.0001


@dataclass
class Work:
    """Positions of one sequence to put through the model, over as many passes as it takes."""

    tokens: Tokens
    table: Slots
    positions: Positions  # Those still to do, ascending.
    wants_logits: bool = False
    is_probe: bool = False
    is_decoding: bool = False
    result: torch.Tensor | None = None  # The last position's logits, or a probe's attention mass.


Steps = Generator[Work | None, None, object]  # Yields work, or None to wait a step; returns the request's result.


class Job(Protocol):
    request: Request
    tenant: str | None  # None for the operator.
    length: int  # What it counts against the tenant's quota while it runs.
    keep: bool  # Whether its prompt may stay cached.

    def admit(self) -> tuple[Lease, Steps] | None:
        """Take all the slots that the job can need, or return None and take nothing."""


@dataclass(eq=False)
class Running:
    job: Job
    lease: Lease
    steps: Steps
    work: Work | None = None


class Scheduler:
    """In each pass decoding goes first. Admission and prefill go to the tenant that has had the fewest tokens."""

    def __init__(
        self,
        runner: ModelRunner,
        batch: Batch,
        max_running: int,
        quota_of: Callable[[str | None], int | None],
        pacer: Pacer | None,
        costs: Costs | None,
    ) -> None:
        self.inbox: deque[Job] = deque()  # Any thread may append. All else runs under the engine's lock.
        self.running: list[Running] = []
        self._waiting: dict[str | None, deque[Job]] = {}
        self._served: dict[str | None, int] = {}  # Tokens, for the tenants that have work.
        self._runner, self._batch, self._max_running = runner, batch, max_running
        self._quota_of, self._pacer, self._costs = quota_of, pacer, costs

    @property
    def is_busy(self) -> bool:
        return bool(self.inbox or self._waiting or self.running)

    def step(self) -> None:
        self._admit()
        for running in list(self.running):
            if running.work is None:
                self._advance(running)
        if packed := self._pack():
            started = time.perf_counter()
            prefill = [len(sequence.positions) for _, work, sequence in packed if not work.is_decoding]
            self._run(packed)
            if self._pacer and len(prefill) < len(packed):
                self._pacer.observe(sum(prefill), time.perf_counter() - started)
        elif self.running:  # All wait for loads, whose threads need the interpreter.
            time.sleep(LOAD_POLL_SECONDS)

    def tidy(self) -> None:
        """Take in what has arrived, and end what was cancelled."""
        active = {running.job.tenant for running in self.running}.union(self._waiting)
        self._served = {tenant: count for tenant, count in self._served.items() if tenant in active}
        while self.inbox:
            job = self.inbox[0]
            # A newcomer goes next, but brings no credit from its idle time.
            self._served.setdefault(job.tenant, min(self._served.get(t, 0) for t in active) - 1 if active else 0)
            self._waiting.setdefault(job.tenant, deque()).append(job)
            self.inbox.popleft()
        self._end_where(lambda job: job.request._cancelled, EngineError("the request was cancelled"))

    def end_all(self, error: EngineError) -> None:
        self.tidy()
        self._end_where(lambda _: True, error)

    def keep_nothing_of(self, tenant: str) -> None:
        for job in self._waiting.get(tenant, ()):
            job.keep = False

    def _end_where(self, picks: Callable[[Job], bool], error: EngineError) -> None:
        for running in [running for running in self.running if picks(running.job)]:
            self._end(running, error)
        for job in [job for queue in self._waiting.values() for job in queue if picks(job)]:
            self._dequeue(job).request._finish(error)

    def _dequeue(self, job: Job) -> Job:
        self._waiting[job.tenant].remove(job)
        if not self._waiting[job.tenant]:
            del self._waiting[job.tenant]
        return job

    def _admit(self) -> None:
        """The job whose turn it is waits for room, and all others behind it, so that a long one can't starve."""
        while self._waiting and len(self.running) < self._max_running:
            load = dict.fromkeys(self._served, 0)
            for running in self.running:
                load[running.job.tenant] += running.job.length
            heads = [queue[0] for tenant, queue in self._waiting.items() if self._within_quota(queue[0], load[tenant])]
            if not heads:
                return
            job = min(heads, key=lambda job: self._served[job.tenant] + load[job.tenant])
            if admitted := job.admit():
                self.running.append(Running(self._dequeue(job), *admitted))
            elif self.running:
                return
            else:  # Only if pins or reserves have grown since it was accepted. The queue must not stall behind it.
                self._dequeue(job).request._finish(EngineError("the request no longer fits the pool"))

    def _within_quota(self, job: Job, load: int) -> bool:
        quota = self._quota_of(job.tenant)
        return not load or quota is None or load + job.length <= quota

    def _pack(self) -> list[tuple[Running, Work, Sequence]]:
        self._batch.clear()
        packed = []
        ready = [(running, running.work) for running in self.running if running.work]
        ready.sort(key=lambda pair: (not pair[1].is_decoding, self._served[pair[0].job.tenant]))
        is_paced = self._pacer and any(work.is_decoding for _, work in ready)
        allowance = self._pacer.allowance() if self._pacer and is_paced else self._batch.tokens.room
        for running, work in ready:
            room = 1 if work.is_decoding else min(self._batch.tokens.room, allowance)
            if room <= 0:
                break
            # A probe goes whole, since the sum of its parts would round differently.
            positions = work.positions if work.is_probe else work.positions[:room]
            try:
                sequence = self._add(work, positions)
            except EngineError as error:
                self._end(running, error)
                continue
            if sequence is None:
                break
            packed.append((running, work, sequence))
            self._served[running.job.tenant] += len(positions)
            allowance -= 0 if work.is_decoding else len(positions)
        return packed

    def _add(self, work: Work, positions: Positions) -> Sequence | None:
        logits = work.wants_logits and len(positions) == len(work.positions)
        return self._batch.add(work.tokens, work.table, positions, logits=logits, probe=work.is_probe)

    def _run(self, packed: list[tuple[Running, Work, Sequence]]) -> None:
        try:
            logits = iter(self._timed_pass())
        except REQUEST_FAILURES as error:
            traceback.clear_frames(error.__traceback__)  # They hold the pass's tensors.
            if len(packed) == 1:
                self._fail(packed[0][0], error)
            else:
                self._run_apart(packed)
            return
        for _, work, sequence in packed:
            work.positions = work.positions[len(sequence.positions) :]
            if not len(work.positions):
                work.result = next(logits) if work.wants_logits else sequence.mass
        finished = [running for running, work, _ in packed if not len(work.positions)]
        for running in finished:
            running.work = None
        for running in finished:
            self._advance(running)

    def _timed_pass(self) -> torch.Tensor:
        started, tokens = time.perf_counter(), self._batch.tokens.length
        logits = self._runner.run(self._batch)
        if self._costs and tokens >= MIN_TIMED_TOKENS:
            self._runner.finish()
            self._costs.computed(tokens, time.perf_counter() - started)
        return logits

    def _run_apart(self, packed: list[tuple[Running, Work, Sequence]]) -> None:
        """After a shared pass has failed, so that no tenant gets an error for another's request."""
        for running, work, failed in packed:
            self._batch.clear()
            if sequence := self._add(work, failed.positions):
                self._run([(running, work, sequence)])

    def _advance(self, running: Running) -> None:
        try:
            running.work = next(running.steps)
        except StopIteration as stop:
            # A generator that an interrupt has passed through ends without a value.
            self._end(running, EngineError("the request was interrupted") if stop.value is None else stop.value)
        except REQUEST_FAILURES as error:
            self._fail(running, error)

    def _fail(self, running: Running, cause: Exception) -> None:
        # A library's own message can tell of the whole device, such as how much of its memory is taken.
        error = EngineError(f"the request failed: {cause if isinstance(cause, EngineError) else type(cause).__name__}")
        error.__cause__ = cause
        self._end(running, error)

    def _end(self, running: Running, outcome: object) -> None:
        self.running.remove(running)
        running.steps.close()
        running.lease.release()
        running.job.request._finish(outcome)
