"""Which published openings each tenant's private caches have seen, and so would hold a copy of without sharing."""

import sys
from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from dedup.per_tenant import TenantRegistry
from dedup.planning.opening_use import OpeningUse

ACTIVE_SECONDS = 600
_CACHES_PER_TENANT, _OPENINGS_PER_CACHE = 16_384, 4
_CACHE_BYTES = 500


class Place(NamedTuple):
    """A model on a replica. The embedded engine is the place without names."""

    url: str = ""
    model: str = ""


@dataclass(eq=False, slots=True)
class _PrivateCache:
    marks: tuple[str, ...] = ()  # Of its last few openings, the latest first.
    copy: tuple[Place, str | None] | None = None  # The shared copy that it used last, while it is active.
    tokens: int = 0
    used_at: float = 0


class TenantCaches:
    """A record for each salt of a tenant in each place. It holds nothing of a prompt but digests of published text."""

    def __init__(self, registry: TenantRegistry) -> None:
        self._tenants: dict[str, OrderedDict[tuple[str | None, Place], _PrivateCache]] = {}
        self._active: OrderedDict[_PrivateCache, None] = OrderedDict()  # The least recently used first.
        self._users: defaultdict[tuple[Place, str | None], Counter[int]] = defaultdict(Counter)  # By tokens used.
        registry.on_forget(self._forget, lambda tenant: len(self._tenants.get(tenant, ())) * _CACHE_BYTES)

    def sent_before(self, tenant: str, salt: str | None, place: Place, opening: OpeningUse) -> int:
        """How many of the opening's tokens have been sent there under this salt."""
        cache = self._tenants[tenant].get((salt, place)) if tenant in self._tenants else None
        return max(map(opening.common_tokens, cache.marks)) if cache else 0

    def add(self, tenant: str, salt: str, place: Place, opening: OpeningUse, shared_tokens: int, now: float) -> None:
        own = self._tenants.setdefault(tenant, OrderedDict())
        cache = own.setdefault((salt, place), _PrivateCache())
        own.move_to_end((salt, place))
        if len(own) > _CACHES_PER_TENANT:
            self._deactivate(own.popitem(last=False)[1])
        cache.marks = tuple(dict.fromkeys((sys.intern(opening.marks), *cache.marks)))[:_OPENINGS_PER_CACHE]
        self._deactivate(cache)
        if shared_tokens:
            cache.copy, cache.tokens, cache.used_at = (place, opening.chunk), shared_tokens, now
            self._active[cache] = None
            self._users[cache.copy][shared_tokens] += 1

    def spared_tokens(self, now: float) -> Counter[Place]:
        """In each place, the tokens of all active caches' openings, less the one copy of each that they share."""
        while self._active and (oldest := next(iter(self._active))).used_at < now - ACTIVE_SECONDS:
            self._deactivate(oldest)
        spared: Counter[Place] = Counter()
        for (place, _), users in self._users.items():
            spared[place] += sum(tokens * count for tokens, count in users.items()) - max(users)
        return +spared

    def _deactivate(self, cache: _PrivateCache) -> None:
        if cache.copy:
            del self._active[cache]
            self._users[cache.copy] -= Counter([cache.tokens])
            if not self._users[cache.copy]:
                del self._users[cache.copy]
            cache.copy = None

    def _forget(self, tenant: str) -> None:
        for cache in self._tenants.pop(tenant, OrderedDict()).values():
            self._deactivate(cache)
