"""Makes the block store follow the vocabulary when chunks are removed or tenants leave groups."""

from dedup.catalog import Catalog
from dedup.identity import group_scope
from dedup.published import PublishedChunk
from dedup.vocabulary import Listing, scopes_of
from gpu.store.block_store import BlockStore


class Withdrawals:
    def __init__(self, catalog: Catalog, store: BlockStore) -> None:
        self._catalog = catalog
        self._store = store
        self.listing = catalog.listing()  # The state that the store agrees with.

    def is_published(self, chunk: PublishedChunk) -> bool:
        return chunk.key in self.listing.chunks.get(chunk.scope, ())

    def apply(self) -> None:
        before, now = self.listing, self._catalog.listing()
        if now.revision == before.revision:
            return
        shrunk = {scope for scope, keys in before.chunks.items() if not keys <= now.chunks.get(scope, frozenset())}
        for group, members in before.groups.items():
            for tenant in set(members).difference(now.groups.get(group, ())):
                self._store.revoke(tenant, group_scope(group))
        for scope in shrunk:
            self._withdraw(scope, now)
        # A running request finishes with what it holds, but must not put any of it back.
        for lease in self._store.leases:
            if lease.tenant is not None:
                had, has = (set(scopes_of(lease.tenant, listing.groups)) for listing in (before, now))
                lease.may_keep &= had <= has and not had & shrunk
        self.listing = now

    def _withdraw(self, scope: str, now: Listing) -> None:
        if self._store.published(scope).size:
            remaining = self._catalog.for_scopes([scope], now, wait=True)
            self._store.withdraw(scope, lambda tokens: remaining.longest_prefix(tokens)[1])
