"""Runs one pass over the work that the scheduler has chosen, and samples its tokens."""

import time
import traceback
from dataclasses import dataclass

import numpy as np
import torch

from gpu.attention.batch import Batch
from gpu.errors import REQUEST_FAILURES, EngineError
from gpu.kvcache.indices import POSITION
from gpu.model.runner import ModelRunner
from gpu.sampling.sampler import sample
from gpu.scheduler.work import Work
from gpu.tiers.costs import MIN_TIMED_TOKENS, Costs
from gpu.transfer import to_device


@dataclass(slots=True, eq=False)
class ScheduledWork:
    """The first `count` positions of some work."""

    work: Work
    count: int
    error: Exception | None = None


class Executor:
    """Packs scheduled work into a batch, runs the model on it, and samples."""

    def __init__(self, runner: ModelRunner, batch: Batch, costs: Costs | None) -> None:
        self.batch = batch
        self._runner, self._costs = runner, costs

    def run(self, pieces: list[ScheduledWork]) -> None:
        """Advance each piece's work, or set its error. One for which the batch has no room is left as it was."""
        packed = self._pack(pieces)
        if not packed:
            return
        try:
            self._hand_out(self._timed_pass(), packed)
        except REQUEST_FAILURES as error:
            traceback.clear_frames(error.__traceback__)  # They hold the pass's tensors.
            if len(packed) == 1:
                packed[0].error = error
            else:  # One by one, so that no tenant gets an error for another's request.
                for piece in packed:
                    self._run_alone(piece)
            return
        for piece in packed:
            piece.work.positions = piece.work.positions[piece.count :]

    def _run_alone(self, piece: ScheduledWork) -> None:
        self.run([piece])
        if piece.work.is_probe and piece.error is None:  # The next pass would overwrite its mass.
            piece.work.result = piece.work.result.clone()

    def _pack(self, pieces: list[ScheduledWork]) -> list[ScheduledWork]:
        """Those that are in the batch, in its order."""
        self.batch.clear()
        packed, others = [], [piece for piece in pieces if not piece.work.is_decoding]
        if decoding := [piece for piece in pieces if piece.work.is_decoding]:
            works = [piece.work for piece in decoding]
            ends = [work.positions.item() for work in works]
            tokens = np.array([work.tokens.item(at) for work, at in zip(works, ends, strict=True)])
            added = self.batch.append(tokens, [work.block_table for work in works], np.array(ends, dtype=POSITION))
            packed = [piece for piece, is_added in zip(decoding, added, strict=True) if is_added]
            others[:0] = [piece for piece, is_added in zip(decoding, added, strict=True) if not is_added]
        for piece in others:
            work, positions = piece.work, piece.work.positions[: piece.count]
            try:
                sequence = self.batch.add(
                    work.tokens, work.block_table, positions, logits=_ends(piece), probe=work.is_probe
                )
            except EngineError as error:
                piece.error = error
                continue
            if sequence:
                work.result = sequence.attention_mass
                packed.append(piece)
        return packed

    def _timed_pass(self) -> torch.Tensor:
        started, tokens = time.perf_counter(), self.batch.tokens.length
        logits = self._runner.run(self.batch)
        if self._costs and tokens >= MIN_TIMED_TOKENS:
            self._runner.finish()
            self._costs.computed(tokens, time.perf_counter() - started)
        return logits

    @staticmethod
    def _hand_out(logits: torch.Tensor, packed: list[ScheduledWork]) -> None:
        works = [piece.work for piece in packed if _ends(piece)]
        states = {row: work.sampling for row, work in enumerate(works) if work.sampling}
        for row in states:
            if works[row].wants_logits:
                works[row].logits = logits[row].clone()
        if len(states) < len(works):
            for row, work in enumerate(works):
                work.result = logits[row]
            logits = logits.index_select(0, to_device(np.array([*states], dtype=np.int64), logits.device))
        if states:
            with torch.inference_mode():
                for row, result in zip(states, sample(logits, [*states.values()]), strict=True):
                    works[row].result = result


def _ends(piece: ScheduledWork) -> bool:
    """Whether it has a row of logits."""
    work = piece.work
    return (work.sampling is not None or work.wants_logits) and piece.count == len(work.positions)
