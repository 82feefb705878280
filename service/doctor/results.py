"""The result of one step, and the verdict on all."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, get_args

StepName = Literal["server", "backend", "isolation", "connector", "template", "openings", "trial"]
STEPS: tuple[StepName, ...] = get_args(StepName)


class StepStatus(StrEnum):
    """A step that is `SKIPPED` applies to this server, but could not be decided."""

    OK = "ok"
    FAILED = "failed"
    SKIPPED = "skipped"
    NOT_APPLICABLE = "n/a"


@dataclass(frozen=True)
class Advice:
    """Something that is wrong, and what to do about it."""

    message: str
    remedy: str


@dataclass(frozen=True)
class StepResult:
    """`notes` are worth knowing, but change no status."""

    step: StepName
    status: StepStatus
    summary: str
    problems: tuple[Advice, ...] = ()
    notes: tuple[str, ...] = ()


def verdict(results: Iterable[StepResult]) -> StepStatus:
    statuses = {result.status for result in results}
    return next((status for status in (StepStatus.FAILED, StepStatus.SKIPPED) if status in statuses), StepStatus.OK)
