"""The records that the supervisor and its workers send each other, where a few plain arguments won't do."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import orjson
from pydantic import BaseModel, SecretStr

from service.config.settings import Settings
from service.gateway.backends.info import BackendInfo
from service.gateway.backends.probe import ProbeResult
from service.gateway.backends.replica import Replica
from service.gateway.endpoints import ENDPOINTS
from service.http.state import Footprint
from service.protocol.request import Json
from service.savings.ledger import ReplyReuse


class Assignment(BaseModel):
    """What a worker starts from. It holds keys, so it goes to the worker's standard input."""

    settings: Settings
    started_at: int
    keyless: bool  # A server that has once had keys must not open up because its file was replaced.

    def encoded(self) -> bytes:
        def plain(value: SecretStr | Path) -> str:
            return value.get_secret_value() if isinstance(value, SecretStr) else str(value)

        return orjson.dumps(self.model_dump(exclude_unset=True), default=plain)


@dataclass(frozen=True)
class ReplicaView:
    """What the supervisor's checks have found out about a replica."""

    info: BackendInfo
    findings: dict[str, ProbeResult]  # By the endpoint's path.
    problem: str | None
    is_slow: bool

    @classmethod
    def of(cls, replica: Replica) -> Self:
        findings = {endpoint.path: finding for endpoint, finding in replica.findings.items()}
        return cls(replica.info, findings, replica.problem, replica.is_slow)

    def apply_to(self, replica: Replica) -> None:
        replica.findings = {ENDPOINTS[path]: finding for path, finding in self.findings.items()}
        replica.info, replica.problem, replica.is_slow = self.info, self.problem, self.is_slow


@dataclass(frozen=True)
class FleetUpdate:
    """The replicas that have changed, and the tokenizers of new models, so that no worker loads one by name."""

    replicas: dict[str, ReplicaView]  # By URL.
    sources: dict[str, str]  # Each new model's tokenizer, by its name.
    tokenizers: dict[str, Json]  # The description of each that is new.


@dataclass
class Counts:
    """What a worker has counted since its last report."""

    added: list[tuple[str, tuple[str, ...], int]] = field(default_factory=list)  # Counter, labels and amount.
    first_token_seconds: list[float] = field(default_factory=list)
    chunk_tokens: dict[str, int] = field(default_factory=dict)
    reuses: list[ReplyReuse] = field(default_factory=list)
    openings_used: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class PollAnswer:
    """A worker's answer to the supervisor's poll."""

    counts: Counts
    footprint: Footprint
    cpu_seconds: float
    heard_at: dict[str, float]  # When each replica last sent it anything, by the machine's monotonic clock.
