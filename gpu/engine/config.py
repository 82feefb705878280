"""The engine's settings, checked before a model is loaded."""

import os
from dataclasses import dataclass
from pathlib import Path

from dedup import DedupError
from dedup.blend.calibration import read_calibrations
from dedup.blend.policy import FixedShare, RepairPolicy, WithinTolerance
from dedup.blend.rules import TAIL, require_tolerance
from dedup.errors import is_number, require_int
from gpu.tiers.config import Tiers


@dataclass(frozen=True)
class EngineConfig:
    """The keyword arguments of `Engine`, which describes them. A size that is None is chosen for the device."""

    kv_tokens: int | None
    tolerance: float
    repair: float | None
    step_tokens: int | None
    seats: int | None
    max_stall: float | None
    attention: str | None
    reproducible: bool
    cuda_graphs: bool
    tiers: Tiers | None
    speculation: float
    calibration: str | os.PathLike[str] | None
    spot_checks: float

    def __post_init__(self) -> None:
        for name, least in (("kv_tokens", 2), ("step_tokens", 2 * TAIL), ("seats", 1)):
            if (value := getattr(self, name)) is not None:
                require_int(name, value, least)
        if (seats := self.seats) and (step_tokens := self.step_tokens) and seats > step_tokens - TAIL:
            raise DedupError(f"{seats:,} seats need step_tokens of at least {seats + TAIL:,}, not {step_tokens:,}")
        if self.max_stall is not None and not (is_number(self.max_stall) and self.max_stall > 1):
            raise DedupError(f"max_stall must be a number above 1, not {self.max_stall!r}")
        require_tolerance(self.tolerance)
        if self.repair is not None and not (is_number(self.repair) and 0 <= self.repair <= 1):
            raise DedupError(f"repair must be a share from 0 to 1, not {self.repair!r}")
        if not (is_number(self.speculation) and 0 <= self.speculation <= 0.5):
            raise DedupError(f"speculation must be a share of the pool from 0 to 0.5, not {self.speculation!r}")
        if isinstance(self.spot_checks, bool) or not (is_number(self.spot_checks) and 0 <= self.spot_checks <= 1):
            raise DedupError(f"spot_checks must be a share from 0 to 1, not {self.spot_checks!r}")
        if self.spot_checks and self.repair is not None:
            raise DedupError("spot_checks hold blend to its tolerance, and a fixed share of repair follows none")
        if self.calibration is not None:
            if not isinstance(self.calibration, str | os.PathLike):
                raise DedupError(f"calibration must be a file's path, not {type(self.calibration).__name__}")
            read_calibrations(Path(self.calibration))
        if not isinstance(self.tiers, Tiers | None):
            raise DedupError(f"tiers must be a Tiers, not {type(self.tiers).__name__}")

    def repair_policy(self) -> RepairPolicy:
        return WithinTolerance() if self.repair is None else FixedShare(self.repair)
