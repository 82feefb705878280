"""Saves and finds pages across the tiers, and drops those that must go. All under the engine's lock."""

from collections.abc import Callable, Generator, Iterator
from contextlib import suppress

import numpy as np
import torch

from dedup.identity import PUBLIC, tenant_scope
from dedup.tokens import Tokens
from dedup.vocabulary import Listing, scopes_of
from gpu.kvcache.indices import PHYSICAL_SLOT, POSITION, Slots
from gpu.kvcache.pool import SlotPool
from gpu.kvcache.tree import Owner
from gpu.tiers.config import Tiers
from gpu.tiers.copier import Copier, HostCopy
from gpu.tiers.costs import Costs
from gpu.tiers.disk import DiskTier
from gpu.tiers.fleet import RemoteTier
from gpu.tiers.loading import HostPage, Loader, Stored
from gpu.tiers.pages import Page, PageIndex, prefix_digests


class TieredStorage:
    """The one interface to the host, disk and remote tiers."""

    def __init__(
        self,
        tiers: Tiers,
        pool: SlotPool,
        copier: Copier,
        disk: DiskTier | None,
        fleet: RemoteTier | None,
        listing: Listing,
    ) -> None:
        self.host, self.disk, self.fleet = PageIndex(tiers.host_tokens // copier.page_tokens), disk, fleet
        self.costs = Costs(copier.seconds_to_load_a_page(np.arange(pool.capacity, dtype=PHYSICAL_SLOT)))
        self._loader = Loader(pool, copier, disk, self.costs)
        self._pool, self._copier, self._private_on_disk = pool, copier, tiers.private_on_disk
        self._held: dict[Page, HostPage] = {}
        self._published = set(published_ids(listing))

    def find(self, owner: Owner, tokens: Tokens, start: int) -> Stored:
        """How far the tiers continue `tokens` from `start`."""
        pages, stop, size = [], start, self._copier.page_tokens
        indexes = [self.host, self.disk.index] if self.disk else [self.host]
        for first, prefix in prefix_digests(owner, tokens, start, size):
            found = (index.find(prefix, tokens[first : first + size]) for index in indexes)
            page, length = max(found, key=lambda match: match[1])
            if page is None or first + length <= stop:
                break
            pages.append((page, self._held.get(page)))
            stop = first + length
            if length < size:
                break
        for page, _ in reversed(pages):
            for index in indexes:
                index.touch(page)
        return Stored(start, stop, pages)

    def load(self, stored: Stored, block_table: Slots) -> Generator[None, None, int]:
        """Load what `find` returned into a sequence's slots, and return the position reached. Yields while it waits."""
        return self._loader.load(stored, block_table)

    def load_chunk(
        self, owner: Owner, chunk: str, tokens: Tokens, block_table: Slots, start: int
    ) -> Generator[None, None, int]:
        """Like `load`, for a published chunk from `start` on: first from the local tiers, then from the remote one."""
        if stored := self.find(owner, tokens, start):
            start = yield from self.load(stored, block_table)
        if self.fleet is None or owner.scope != PUBLIC or start == len(tokens):
            return start
        pages: list[tuple[Page, HostPage | None]] = []
        stop = start
        for page, copy in (yield from self.fleet.fetch(owner, chunk, tokens, start)):
            stop = page.start + len(page.tokens)
            pages.append((page, HostPage(copy, np.arange(page.start, stop, dtype=POSITION))))
        return (yield from self.load(Stored(start, stop, pages), block_table)) if stop > start else start

    def share(self, owner: Owner, chunk: str, tokens: Tokens, slots: Slots) -> None:
        if self.fleet and owner.scope == PUBLIC:
            self.fleet.share(owner, chunk, tokens, self._pool.physical[slots], self._spread(owner, slots))

    def spill(self, owner: Owner, chunk: str | None, tokens: Tokens, slots: Slots, start: int) -> None:
        """Save a path from `start` on, just before that part leaves the pool."""
        if not owner.holds_chunks:  # Its opening is kept once, for everyone.
            is_own = ~self._pool.shared[slots] | (self._pool.rope_position[slots] != np.arange(len(slots)))
            start = max(start, int(is_own.argmax()) if is_own.any() else len(slots))
        elif chunk not in self._published:
            return
        if not self.host.budget:
            self.write(owner, chunk, tokens, slots, start)
            return
        with suppress(torch.OutOfMemoryError):  # The request that needs the room must not fail for a cache's sake.
            for page in reversed(list(self._lacking(self.host, owner, chunk, tokens, slots, start))):
                self._hold(page, slots[page.start :][: len(page.tokens)])

    def write(self, owner: Owner, chunk: str | None, tokens: Tokens, slots: Slots, start: int = 0) -> bool:
        """Put a resident path on disk, if it may go there. False if the disk is too far behind for all of it."""
        if self.disk is None or not self._may_write(owner):
            return True
        for page in reversed(list(self._lacking(self.disk.index, owner, chunk, tokens, slots, start))):
            if self.disk.is_behind:
                return False
            try:
                copy = self._copier.offload(self._pool.physical[slots[page.start :][: len(page.tokens)]])
            except torch.OutOfMemoryError:  # Waiting would not help, and no request may fail for a cache's sake.
                self.disk.dropped_tokens += len(page.tokens)
                continue
            self._drop_shorter(self.disk.index, page, self.disk.remove)
            self.disk.put(page, copy)
        return True

    def forget(self, tenant: str, *, chunks_too: bool = False) -> None:
        scope = tenant_scope(tenant)
        self._drop(lambda page: page.owner.scope == scope and (chunks_too or not page.chunk))
        if self.disk:
            self.disk.delete_again(scope, self._published)

    def follow(self, before: Listing, now: Listing) -> None:
        """Drop what removed chunks held. Blended KV has seen chunks, so it goes when its tenant loses any."""
        shrunk, published = now.lacking(before), self._published
        published -= {key.id for keys in shrunk.values() for key in keys}
        published |= {key.id for keys in before.lacking(now).values() for key in keys}
        if not shrunk and before.groups is now.groups:
            return

        def is_stale(page: Page) -> bool:
            if page.owner.kind != "blended":
                return page.chunk is not None and page.chunk not in published
            had, has = (set(scopes_of(page.owner.tenant or "", listing.groups)) for listing in (before, now))
            return not had <= has or not had.isdisjoint(shrunk)

        self._drop(is_stale)
        if self.disk and shrunk:
            self.disk.keep_only(published)
        if self.fleet and PUBLIC in shrunk:
            self.fleet.remove({key.id for key in shrunk[PUBLIC]} - published)

    def flush(self) -> None:
        """Wait for the disk's pending writes and deletions. Needs no lock."""
        if self.disk:
            self.disk.wait()

    def has_leftovers(self, tenant: str) -> bool:
        """Whether a failed deletion may have left some of a tenant's pages on disk. Needs no lock."""
        return self.disk is not None and self.disk.has_leftovers(tenant_scope(tenant))

    def stats(self) -> dict[str, int]:
        """The tiers' fields of `Stats`."""
        stats = {"host_tokens": sum(len(page.tokens) for page in self._held)}
        if self.disk:
            self.disk.settle()
            stats |= {"disk_bytes": self.disk.index.size, "disk_dropped_tokens": self.disk.dropped_tokens}
        return stats | {"loaded_tokens": self._loader.loaded_tokens}

    def close(self) -> None:
        if self.disk:
            self.disk.close()
        if self.fleet:
            self.fleet.close()

    def _may_write(self, owner: Owner) -> bool:
        return owner.kind != "blended" and (self._private_on_disk or not owner.is_private)

    def _spread(self, owner: Owner, slots: Slots) -> np.ndarray | None:
        return self._pool.spread[slots] if owner.kind == "movable" else None

    def _lacking(
        self, index: PageIndex, owner: Owner, chunk: str | None, tokens: Tokens, slots: Slots, start: int
    ) -> Iterator[Page]:
        size = self._copier.page_tokens
        for first, prefix in prefix_digests(owner, tokens, start, size) if start < len(tokens) else ():
            part = tokens[first : first + size]
            page, length = index.find(prefix, part)
            if page and length == len(part):
                index.touch(page)
            else:
                yield Page(owner, chunk, first, prefix, part.copy(), self._spread(owner, slots[first : first + size]))

    def _hold(self, page: Page, slots: Slots) -> None:
        self._drop_shorter(self.host, page, self._release)
        self._held[page] = HostPage(self._copier.offload(self._pool.physical[slots]), self._pool.rope_position[slots])
        for displaced in self.host.add(page, 1):
            self._demote(displaced, self._held.pop(displaced).copy)

    def _demote(self, page: Page, copy: HostCopy) -> None:
        disk = self.disk
        if disk is None or not self._may_write(page.owner) or disk.is_behind:
            return
        if disk.index.find(page.prefix, page.tokens)[1] < len(page.tokens):
            self._drop_shorter(disk.index, page, disk.remove)
            disk.put(page, copy)

    @staticmethod
    def _drop_shorter(index: PageIndex, page: Page, remove: Callable[[Page], None]) -> None:
        """A path that has grown saves its last page again."""
        shorter, length = index.find(page.prefix, page.tokens)
        if shorter and length == len(shorter.tokens):
            remove(shorter)

    def _release(self, page: Page) -> None:
        self.host.remove(page)
        del self._held[page]

    def _drop(self, picks: Callable[[Page], bool]) -> None:
        for page in filter(picks, self.host):
            self._release(page)
        if self.disk:
            for page in filter(picks, self.disk.index):
                self.disk.remove(page)


def published_ids(listing: Listing) -> frozenset[str]:
    return frozenset(key.id for keys in listing.chunks.values() for key in keys)
