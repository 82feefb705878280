"""Our rule with one constant changed, which shows what that constant is worth."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from dedup.blend.rules import TAIL

_USERS_OF_HEAD = "dedup.blend.movable", "gpu.scheduler.building", "benchmarks.blend_quality.builds"

ABLATIONS: dict[str, dict[str, object]] = {
    "no-edit-window": {"dedup.blend.samples._EDIT_WINDOW": 0},
    "sparser-samples": {"dedup.blend.samples._STRIDE": 128},
    "repeats-unsampled": {"dedup.blend.layout.true_runs": lambda is_repeat: []},
    "always-own-copy": {"dedup.blend.layout._MOST_REPEATS_CHANGED": 2},
    "whole-probe": {"gpu.scheduler.blending.measuring.probe_length": lambda moved: TAIL},
    "shorter-head": {f"{module}.HEAD": 64 for module in _USERS_OF_HEAD},
}


@contextmanager
def ablated(name: str) -> Iterator[None]:
    with ExitStack() as stack:
        for target, value in ABLATIONS[name].items():
            stack.enter_context(patch(target, value))
        yield
