"""Finds the fastest way to tile a product on the card at hand, among those that give the same bits."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton


class Tiling(NamedTuple):
    rows: int
    columns: int
    step_bytes: int
    stages: int
    warps: int


PLAIN = Tiling(64, 128, 128, 4, 4)
# For few rows a product is bound by reading its weights, which takes many narrow tiles with long pipelines.
TILINGS = (
    PLAIN,
    Tiling(16, 32, 256, 6, 2),
    Tiling(64, 32, 128, 8, 4),
    Tiling(64, 64, 128, 6, 4),
    Tiling(128, 128, 128, 3, 8),
    Tiling(128, 256, 128, 4, 8),
)
_TRIAL_ROWS = 512  # So many results that another order of sums shows even after rounding to bfloat16.
_SIZES = (16, 64, 128, 256, 512, 2048)

Launch = Callable[[torch.Tensor, Tiling], torch.Tensor]


def milliseconds(work: Callable[[], object]) -> float:
    """With the weights out of the card's cache, as they are in a pass."""
    return float(triton.testing.do_bench(work, warmup=2, rep=10, return_mode="median"))


class TunedTilings:
    """For one kind of product. No tiling is assumed to sum in the plain one's order: each is tried."""

    def __init__(self, launch: Launch, weight: torch.Tensor) -> None:
        rows = torch.randn(_TRIAL_ROWS, weight.shape[1], generator=torch.Generator().manual_seed(0)).to(weight)
        expected = launch(rows, PLAIN)
        agreeing = [tiling for tiling in TILINGS if tiling is PLAIN or _agrees(launch, rows, tiling, expected)]

        def fastest(size: int) -> Tiling:
            sized = rows[torch.arange(size, device=rows.device) % _TRIAL_ROWS]
            return min(agreeing, key=lambda tiling: milliseconds(lambda: launch(sized, tiling)))

        self._fastest = {size: fastest(size) for size in _SIZES}

    def for_rows(self, count: int) -> Tiling:
        return self._fastest[next((size for size in _SIZES if count <= size), _SIZES[-1])]


def _agrees(launch: Launch, rows: torch.Tensor, tiling: Tiling, expected: torch.Tensor) -> bool:
    try:
        return torch.equal(launch(rows, tiling), expected)
    except triton.OutOfResources:  # It needs more shared memory than this card has.
        return False
