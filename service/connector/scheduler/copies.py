"""Tracks the blocks that were loaded from host memory for tenants, to evict them when their text is withdrawn."""

from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from service.connector import internals
from service.connector.metadata import BlockKey
from service.connector.scheduler.openings import OpeningTree


class _LoadedCopy(NamedTuple):
    prefix: str
    tenant: str | None
    request_id: str
    block_hash: bytes  # vLLM's. It shows whether the block has been put to another use since.


class CopyTracker:
    """A record of what the connector last loaded into each block of vLLM's pool, and for whom.

    Evicting a block ends cache hits on it. The requests that are using it finish.
    """

    def __init__(self, cache: internals.PrefixCache) -> None:
        self._cache = cache
        self._copies: dict[int, _LoadedCopy] = {}
        self._revoked: dict[int, _LoadedCopy] = {}

    def record(self, request: Any, tenant: str | None, first: int, block_ids: Mapping[BlockKey, int]) -> None:
        """Record a load into the request's block table, from index `first` on."""
        for (key, block_id), block_hash in zip(
            block_ids.items(), internals.block_hashes(request)[first:], strict=False
        ):
            self._copies[block_id] = _LoadedCopy(key.prefix, tenant, request.request_id, block_hash)

    def revoke(self, openings: OpeningTree) -> None:
        """Mark for eviction the copies that their tenants may no longer use."""
        for block_id, copy in list(self._copies.items()):
            block = openings.blocks.get(copy.prefix)
            if block is None or block.scopes.isdisjoint(openings.scopes_of(copy.tenant)):
                self._revoked[block_id] = self._copies.pop(block_id)

    def evict_revoked(self, live_requests: Container[str]) -> None:
        """Evict the marked copies. One that is still being loaded has no hash yet, so it is left for a later call."""
        for block_id, copy in list(self._revoked.items()):
            cached_as = self._cache.hash_of(block_id)
            if cached_as == copy.block_hash:
                self._cache.evict([block_id])
            if cached_as is not None or copy.request_id not in live_requests:
                del self._revoked[block_id]
