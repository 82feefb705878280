"""Rules for choosing what to recompute, each as a context in which the engine follows it."""

from collections.abc import Generator, Sequence
from contextlib import nullcontext
from unittest.mock import patch

import numpy as np

from gpu import jobs
from gpu.layout import Layout
from gpu.repair import moved_positions
from gpu.store.pool import Positions


def _most_attended(moves: Sequence[tuple[int, int]], attention: np.ndarray) -> Positions:
    moved = moved_positions(moves)
    return moved[np.argsort(-attention[moved], kind="stable")]


def _first_of_each(job: jobs.PromptJob, layout: Layout, _: object) -> Generator[None, None, tuple[Positions, int]]:
    """EPIC's rule, with the same budget. It needs no probe, and is charged for none."""
    yield from ()
    depths = moved_positions([(0, stop - start) for start, stop in layout.moves])
    return moved_positions(layout.moves)[np.argsort(depths, kind="stable")[: job._limits.repairs(layout.moved)]], 0


RULES = {
    "ours": nullcontext,
    "attention": lambda: patch.object(jobs, "worst_first", _most_attended),
    "epic": lambda: patch.object(jobs.PromptJob, "_choose_repairs", _first_of_each),
}
