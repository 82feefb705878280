"""What a check concludes, and what the conclusions add up to."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any


class Status(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    INCONCLUSIVE = "inconclusive"
    NOT_REPORTED = "not reported"
    COULD_NOT_RUN = "could not run"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Finding:
    status: Status
    summary: str
    figures: dict[str, Any] = field(default_factory=dict)


def verdict_of(findings: Iterable[Finding]) -> Status:
    """A failure stands even if the audit broke off later."""
    statuses = {finding.status for finding in findings} - {Status.SKIPPED}
    for status in (Status.FAIL, Status.COULD_NOT_RUN):
        if status in statuses:
            return status
    return Status.PASS if statuses == {Status.PASS} else Status.INCONCLUSIVE
