"""What the connector's scheduler knows of one request."""

import time
from dataclasses import dataclass, field
from typing import Any

from dedup.tokens import TOKEN_BYTES
from service.connector.metadata import BlockKey
from service.connector.scheduler.adapters import Adapter
from service.connector.scheduler.openings import OpeningBlock, OpeningTree
from service.connector.scheduler.senders import Sender
from service.protocol.warmup import WarmupOutcome


@dataclass(eq=False)
class RequestState:
    """The connector's state for one of vLLM's requests, from its arrival until it finishes."""

    request: Any
    tokens: bytes  # The part of the prompt that could be shared.
    sender: Sender | None = None
    adapter: Adapter | None = None
    was_looked_up: bool = False
    first_offered: int = 0  # Where `offered` starts in the request's block table.
    offered: list[BlockKey] = field(default_factory=list)  # From host memory.
    load_failed: bool = False  # It is then offered nothing more.
    waiting_since: float | None = None
    outcome: WarmupOutcome | None = None  # Only for a warm-up, once it has been admitted.
    cached_tokens: int = 0  # Only for a warm-up: what it did not have to compute.
    _matched: tuple[OpeningTree, list[OpeningBlock]] | None = None

    @property
    def length(self) -> int:
        return len(self.tokens) // TOKEN_BYTES

    def path(self, openings: OpeningTree) -> list[OpeningBlock]:
        """The published blocks that the prompt starts with and its sender may read. A waiting request asks often."""
        if self.sender is None or not self.sender.is_served:
            return []
        if self._matched is None or self._matched[0] is not openings:
            scopes = None if self.sender.is_warmup else openings.scopes_of(self.sender.tenant)
            self._matched = openings, openings.match(self.tokens, scopes)
        return self._matched[1]

    def keys(self, openings: OpeningTree, start: int = 0, stop: int | None = None) -> list[BlockKey]:
        adapter = self.adapter
        return [BlockKey(adapter.digest, block.prefix) for block in self.path(openings)[start:stop]] if adapter else []

    def may_wait(self, seconds: float) -> bool:
        """Whether less than `seconds` have passed since the request was first put off."""
        self.waiting_since = self.waiting_since or time.monotonic()
        return time.monotonic() - self.waiting_since < seconds
