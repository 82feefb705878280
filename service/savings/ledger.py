"""Splits each reply's cached tokens by their source.

The baseline is a prefix cache that keeps tenants apart and never evicts. Whatever that would have had is the tenant's
own prefix, so a doubt is settled against this server.
"""

import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from dedup.per_tenant import TenantRegistry
from dedup.planning.opening_use import OpeningUse
from service.savings.caches import Place, TenantCaches
from service.savings.families import FamilyHits
from service.savings.timeline import Timeline
from service.tenancy.accounts import ADMIN


class AsSent(NamedTuple):
    """An arranged request as its client sent it."""

    opening_tokens: int  # The length of the opening that it started with.
    added_tokens: int  # By how much arranging has lengthened it, with pointers and labels.


class ReplyReuse(NamedTuple):
    """What one finished reply reused. Plain data, since a worker sends it to its supervisor."""

    tenant: str
    prompt_tokens: int
    cached_tokens: int
    moved_tokens: int = 0  # By this request. What it inherits from an earlier turn is its own prefix.
    opening: OpeningUse = OpeningUse()
    as_sent: AsSent | None = None
    cache: str | None = None  # Tells the tenant's salts apart. None if the request leaves nothing cached.
    place: Place = Place()

    @property
    def prefix_tokens(self) -> int:
        return self.cached_tokens - self.moved_tokens


class TokenSources(NamedTuple):
    """A prompt's tokens, by where their KV came from."""

    own_prefix: int = 0
    shared_opening: int = 0
    arranging_gain: int = 0
    blend_gain: int = 0
    computed: int = 0


class Ledger:
    """One server's savings since it started. For the event loop's thread only.

    `token_bytes` gives the size of a token's KV in a place: 0 if that is unknown, and None if it shares no openings.
    """

    def __init__(
        self,
        registry: TenantRegistry,
        token_bytes: Callable[[Place], int | None],
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._token_bytes, self._clock = token_bytes, clock
        self._caches = TenantCaches(registry)
        self.families = FamilyHits()
        self.timeline = Timeline(len(TokenSources._fields), clock())
        self.by_chunk: Counter[str] = Counter()  # The tokens that each published chunk has saved as an opening.

    def own_prefix(self, reuse: ReplyReuse) -> int:
        """The cached tokens that the tenant had sent before. A hit that goes on past the opening is all of those."""
        if not 0 < reuse.prefix_tokens <= reuse.opening.length:
            return reuse.prefix_tokens
        return min(self._caches.sent_before(reuse.tenant, reuse.cache, reuse.place, reuse.opening), reuse.prefix_tokens)

    def remember(self, reuse: ReplyReuse, shared_tokens: int = 0) -> None:
        if reuse.opening.chunk and reuse.cache:
            self._caches.add(reuse.tenant, reuse.cache, reuse.place, reuse.opening, shared_tokens, self._clock())

    def add(self, reuse: ReplyReuse) -> TokenSources:
        opening, now, prefix = reuse.opening, self._clock(), reuse.prefix_tokens
        shares = self._token_bytes(reuse.place) is not None
        is_trial = reuse.tenant == ADMIN  # Whatever it reuses saves nothing.
        own = self.own_prefix(reuse) if shares and not is_trial else prefix
        gain = 0
        if as_sent := reuse.as_sent:
            added = max(as_sent.added_tokens, 0)  # Nobody would have computed these, so as many earn no credit.
            gain = max(prefix - max(as_sent.opening_tokens, own) - added, 0)
            own = min(own + added, prefix)
        self.remember(reuse, min(prefix, opening.length) if shares else 0)
        if opening.chunk and prefix > own:
            self.by_chunk[opening.chunk] += prefix - own
        self.families.add(opening, prefix, now)
        computed = max(reuse.prompt_tokens - reuse.cached_tokens, 0)
        moved = 0 if is_trial else reuse.moved_tokens
        sources = TokenSources(own + reuse.moved_tokens - moved, prefix - own - gain, gain, moved, computed)
        self.timeline.add(sources, now)
        return sources

    def kv_saved(self) -> tuple[int, int | None]:
        """The KV that active tenants would need for copies of their own: in tokens, and in bytes if known."""
        spared = self._caches.spared_tokens(self._clock())
        sizes = {place: self._token_bytes(place) or 0 for place in spared}
        size = sum(tokens * sizes[place] for place, tokens in spared.items())
        return spared.total(), size if all(sizes.values()) else None

    def drop_chunk(self, chunk_id: str) -> None:
        self.by_chunk.pop(chunk_id, None)
        self.families.drop(chunk_id)
