"""An audit's result, and its JSON form. It holds no prompt and no reply, which might be a real tenant's."""

from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Any

from service.audit.findings import Finding, Status, verdict_of
from service.audit.plan import Plan
from service.audit.ranks import SIGNIFICANCE
from service.audit.trials import Trial

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Report:
    url: str
    model: str
    started_at: datetime
    seconds: float
    plan: Plan
    requests_sent: int
    findings: dict[str, Finding]
    trials: list[Trial]

    @property
    def verdict(self) -> Status:
        return verdict_of(self.findings.values())

    def as_json(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "verdict": self.verdict,
            "started_at": f"{self.started_at:%Y-%m-%dT%H:%M:%SZ}",
            "seconds": self.seconds,
            "url": self.url,
            "model": self.model,
            "significance": SIGNIFICANCE,
            "plan": asdict(self.plan),
            "requests": {"planned": self.plan.requests, "bound": self.plan.request_bound, "sent": self.requests_sent},
            "checks": {check: asdict(finding) for check, finding in self.findings.items()},
            "trials": [asdict(trial) for trial in self.trials],
        }
