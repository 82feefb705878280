"""Remembers where each tenant's recent prompts went, so that a conversation's next turn can follow them.

No tokens are kept. A prompt is remembered by its *checkpoints*: the hashes of a few of its prefixes, which end at
powers of two and near its end.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from dedup.per_tenant import TenantRegistry
from service.gateway.routing.keys import PromptKeys


class PastRequest(NamedTuple):
    """Where an earlier prompt was sent."""

    replica: int
    restarts: int  # How often the replica had restarted by then.
    checkpoints: tuple[int, ...]


class ConversationMatch(NamedTuple):
    """A prompt's own checkpoints, and the longest of its prefixes that is a checkpoint of an earlier prompt."""

    checkpoints: tuple[int, ...]
    prefix: int | None = None
    earlier: PastRequest | None = None  # The latest request with that checkpoint.
    siblings: int = 0  # How many other prompts have branched off at that prefix.


@dataclass(slots=True)
class _TenantRequests:
    requests: deque[PastRequest] = field(default_factory=deque)
    latest: dict[int, PastRequest] = field(default_factory=dict)  # By checkpoint.
    branches: dict[int, int] = field(default_factory=dict)  # By checkpoint.


class ConversationIndex:
    """Up to `capacity` past requests, by tenant and checkpoint. When it is full, the tenant with most loses its oldest.

    Each request counts as one whatever its length, so that no tenant's text decides what another tenant loses.
    """

    def __init__(self, capacity: int, registry: TenantRegistry) -> None:
        self._room = capacity
        self._tenants: dict[str, _TenantRequests] = {}
        self._by_size: dict[int, dict[str, None]] = {}  # Ordered sets of tenants, by their number of requests.
        registry.on_forget(self._forget)

    def match(self, keys: PromptKeys) -> ConversationMatch:
        """Find the conversation that a prompt continues."""
        checkpoints, state = tuple(keys.checkpoints), self._tenants.get(keys.tenant)
        prefix = next(filter(state.latest.__contains__, reversed(keys.prefixes)), None) if state else None
        if state is None or prefix is None:
            return ConversationMatch(checkpoints)
        return ConversationMatch(checkpoints, prefix, state.latest[prefix], state.branches.get(prefix, 0))

    def add(self, tenant: str, match: ConversationMatch, replica: int, restarts: int) -> None:
        """Record that the matched prompt was sent to `replica`."""
        state = self._tenants.get(tenant) or self._tenants.setdefault(tenant, _TenantRequests())
        if match.prefix in state.latest:
            state.branches[match.prefix] = state.branches.get(match.prefix, 0) + 1
        state.requests.append(request := PastRequest(replica, restarts, match.checkpoints))
        state.latest.update(dict.fromkeys(request.checkpoints, request))
        self._resize(tenant, len(state.requests) - 1, len(state.requests))
        if self._room < 0:
            self._drop_oldest(next(iter(self._by_size[max(self._by_size)])))

    def _forget(self, tenant: str) -> None:
        if state := self._tenants.get(tenant):
            self._resize(tenant, len(state.requests), 0)

    def _drop_oldest(self, tenant: str) -> None:
        state = self._tenants[tenant]
        request = state.requests.popleft()
        for checkpoint in request.checkpoints:
            if state.latest.get(checkpoint) is request:
                del state.latest[checkpoint]
                state.branches.pop(checkpoint, None)
        self._resize(tenant, len(state.requests) + 1, len(state.requests))

    def _resize(self, tenant: str, old: int, new: int) -> None:
        """Account for a change in the tenant's number of requests. A tenant with none is deleted."""
        self._room -= new - old
        if old:
            del self._by_size[old][tenant]
            if not self._by_size[old]:
                del self._by_size[old]
        if new:
            self._by_size.setdefault(new, {})[tenant] = None
        else:
            del self._tenants[tenant]
