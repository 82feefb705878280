"""What the scheduler and its jobs say to each other."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from dedup.tokens import Tokens
from gpu.kvcache.block_store import Lease
from gpu.kvcache.indices import Positions, Slots
from gpu.request import EngineRequest
from gpu.sampling.params import SamplingState
from gpu.scheduler.request_kv import RequestKV

LOAD_POLL_SECONDS = 0.0001


@dataclass(slots=True)
class Work:
    """Positions of one sequence to put through the model, over as many passes as it takes."""

    tokens: Tokens
    block_table: Slots
    positions: Positions  # Those still to do, ascending.
    sampling: SamplingState | None = None  # To sample the token that follows them.
    kv: RequestKV | None = None  # If some positions have no slot yet. They get one just before their pass.
    is_decoding: bool = False
    wants_logits: bool = False
    is_probe: bool = False
    result: Any = None  # The sample or its error, the last position's logits, or a probe's attention mass.
    logits: Any = None  # A copy of the last position's, if it `wants_logits` beside a sample.


Steps = Generator[Work | None, None, object]  # Yields work, or None to wait a step; returns the request's result.


class Claim(NamedTuple):
    """What a job needs to start or to resume, beyond what it holds."""

    resident: Slots  # To hold.
    fresh: int  # To be promised.
    size: int  # The length of its sequence with these, which counts against its tenant's quota and share.
    may_swap: bool = False  # It brings KV that preemption would have to copy to the host.


class Job(Protocol):
    """Preemption closes a job's generator, so all that must outlast it is kept on the job."""

    request: EngineRequest
    tenant: str | None  # None for the operator.
    keep: bool  # Whether its prompt may stay cached.

    @property
    def is_elastic(self) -> bool:
        """Whether it asks before it takes each slot, so that what it was promised may be taken back."""

    @property
    def is_ready(self) -> bool:
        """False while it must wait for a job of its tenant that was queued before it."""

    def claim(self) -> Claim:
        """Takes nothing, and is valid until anything is evicted."""

    def start(self, lease: Lease) -> Steps:
        """Start or resume, now that the lease covers the last claim."""

    def written_slots(self) -> Slots:
        """The KV that it can keep while it is preempted, in order of position."""

    def preempt(self, kept: int) -> None:
        """Release all but the first `kept` of `written_slots`."""

    def close(self) -> None:
        """It has started, and now ended. An error's traceback may keep the job itself alive."""
