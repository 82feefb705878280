"""Packs the work of several jobs into one pass, within a budget of tokens."""

from collections import deque
from collections.abc import Generator
from dataclasses import dataclass
from typing import Protocol

import torch

from dedup.tokens import Tokens
from gpu.errors import EngineError, StoreError
from gpu.model.batch import Batch, Sequence
from gpu.model.runner import ModelRunner
from gpu.results import Request
from gpu.store.block_store import Lease
from gpu.store.pool import Positions, Slots


@dataclass
class Work:
    """Positions of one sequence to put through the model, over as many passes as it takes."""

    tokens: Tokens
    table: Slots
    positions: Positions  # Those still to do, ascending.
    wants_logits: bool = False
    is_probe: bool = False
    result: torch.Tensor | None = None  # The last position's logits, or a probe's attention mass.


Steps = Generator[Work | None, None, object]  # Yields work, or None to wait a step; returns the request's result.


class Job(Protocol):
    request: Request

    def admit(self) -> tuple[Lease, Steps] | None:
        """Take all the slots that the job can need, or return None and take nothing."""


@dataclass(eq=False)
class Running:
    job: Job
    lease: Lease
    steps: Steps
    work: Work | None = None


class Scheduler:
    """First come, first admitted. In each pass decoding goes first, so a long prefill never stalls a stream."""

    def __init__(self, runner: ModelRunner, batch: Batch, max_running: int) -> None:
        self.waiting: deque[Job] = deque()  # Any thread may append. All else runs under the engine's lock.
        self.running: list[Running] = []
        self._runner = runner
        self._batch = batch
        self._max_running = max_running

    def step(self) -> None:
        self._admit()
        for running in list(self.running):
            if running.work is None:
                self._advance(running)
        if packed := self._pack():
            self._run(packed)

    def cancel(self, request: Request) -> None:
        cancelled = EngineError("the request was cancelled")
        for running in list(self.running):
            if running.job.request is request:
                self._end(running, cancelled)
        for job in list(self.waiting):
            if job.request is request:
                self.waiting.remove(job)
                request._finish(cancelled)

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self._max_running:
            if admitted := self.waiting[0].admit():
                self.running.append(Running(self.waiting.popleft(), *admitted))
            elif self.running:
                return
            else:  # Layouts rule this out. Were one wrong, the queue must not stall behind it.
                self.waiting.popleft().request._finish(StoreError("the request does not fit an idle pool"))

    def _pack(self) -> list[tuple[Running, Work, Sequence]]:
        self._batch.clear()
        packed = []
        ready = [(running, running.work) for running in self.running if running.work]
        for running, work in sorted(ready, key=lambda pair: len(pair[1].positions) > 1):
            # A probe goes whole, since the sum of its parts would round differently.
            positions = work.positions if work.is_probe else work.positions[: self._batch.tokens.room]
            if not len(positions):
                break
            logits = work.wants_logits and len(positions) == len(work.positions)
            try:
                sequence = self._batch.add(work.tokens, work.table, positions, logits=logits, probe=work.is_probe)
            except EngineError as error:
                self._end(running, error)
                continue
            if sequence is None:
                break
            packed.append((running, work, sequence))
        return packed

    def _run(self, packed: list[tuple[Running, Work, Sequence]]) -> None:
        try:
            logits = iter(self._runner.run(self._batch))
        except (RuntimeError, MemoryError) as error:
            for running, _, _ in packed:
                self._fail(running, error)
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

    def _advance(self, running: Running) -> None:
        try:
            running.work = next(running.steps)
        except StopIteration as stop:
            # A generator that an interrupt has passed through ends without a value.
            self._end(running, EngineError("the request was interrupted") if stop.value is None else stop.value)
        except (RuntimeError, MemoryError) as error:
            self._fail(running, error)

    def _fail(self, running: Running, cause: Exception) -> None:
        error = EngineError(f"the request failed: {cause}")
        error.__cause__ = cause
        self._end(running, error)

    def _end(self, running: Running, outcome: object) -> None:
        self.running.remove(running)
        running.steps.close()
        running.lease.release()
        running.job.request._finish(outcome)
