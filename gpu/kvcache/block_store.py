"""The trees of every scope over one pool, and the leases through which requests use them."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dedup import DedupError
from dedup.identity import scope_owner, tenant_scope
from dedup.planning.published import PublishedChunk
from dedup.tokens import Tokens
from gpu.errors import StoreError
from gpu.kvcache.eviction import Evictor, Picker
from gpu.kvcache.history import ResidentHistory
from gpu.kvcache.indices import Positions, SlotMask, Slots, no_slots
from gpu.kvcache.node import RadixNode
from gpu.kvcache.pool import SlotPool
from gpu.kvcache.ranking import Ranking
from gpu.kvcache.recent import RecentPrompts
from gpu.kvcache.tree import Owner, RadixTree, TenantQuota

MAX_SALTS = 256  # For each tenant. Past it, the least recently used one's cache goes.
# Host memory, beside the pool: for each salt's trees and recent prompts, and for each token of its history.
_SALT_BYTES, _HISTORY_TOKEN_BYTES = 64 << 10, 32

# Given a path's owner, chunk, tokens and slots, and the position from which it is about to be evicted.
Spill = Callable[[Owner, str | None, Tokens, Slots, int], None]


class ChunkCopy(NamedTuple):
    """One of a chunk's two copies of KV: the exact one serves as an opening, and the movable one anywhere else."""

    chunk: PublishedChunk
    is_movable: bool = False


@dataclass(frozen=True)
class TenantCache:
    """The cache of one tenant and salt. Blended paths live apart, so approximate KV never answers an exact request."""

    exact: RadixTree
    blended: RadixTree
    history: ResidentHistory
    recent: RecentPrompts

    def cut(self, doomed: SlotMask) -> None:
        self.exact.cut(doomed)
        self.blended.cut(doomed)


class BlockStore:
    """The KV cache's manager: a radix tree for each scope, quotas, pins and leases, over one pool of slots.

    Not thread-safe: the engine calls it under one lock.
    """

    def __init__(self, capacity: int, recipe: str | None = None) -> None:
        """`recipe` names the way in which movable copies are built."""
        self.pool, self._recipe = SlotPool(capacity), recipe
        self.leases: set[Lease] = set()
        self.ranking: Ranking[RadixTree] = Ranking(capacity)
        self.spill: Spill | None = None
        self.evictor = Evictor(self.pool, self.ranking, self._spill)
        self._published: dict[str, dict[bool, RadixTree]] = {}  # By scope, and then by `is_movable`.
        self._tenants: dict[str, OrderedDict[str | None, TenantCache]] = {}
        self.quotas: dict[str, TenantQuota] = {}
        self.pins: dict[ChunkCopy, Lease] = {}
        self._reserving: dict[str, TenantQuota] = {}  # Those with a reserve.
        self._reserved = self._pinned = 0

    def published(self, scope: str, is_movable: bool = False) -> RadixTree:
        if scope not in self._published:
            # A tenant's own chunks are in its share, or it could take the pool, and feel out others' use of it.
            owner = scope_owner(scope)
            quota = None if owner is None else self.quotas.setdefault(owner, TenantQuota())
            self._published[scope] = {
                False: RadixTree(self.pool, self.ranking, Owner(scope, "published"), quota),
                True: RadixTree(self.pool, self.ranking, Owner(scope, "movable", self._recipe), quota),
            }
        return self._published[scope][is_movable]

    def tree_of(self, copy: ChunkCopy) -> RadixTree:
        return self.published(copy.chunk.scope, copy.is_movable)

    def private(self, tenant: str, salt: str | None = None) -> TenantCache:
        caches = self._tenants.setdefault(tenant, OrderedDict())
        if salt not in caches:
            if len(caches) >= MAX_SALTS:
                caches.popitem(last=False)[1].cut(self._everything())
            scope, quota = tenant_scope(tenant), self.quotas.setdefault(tenant, TenantQuota())
            exact = RadixTree(self.pool, self.ranking, Owner(scope, "exact", salt), quota)
            blended = RadixTree(self.pool, self.ranking, Owner(scope, "blended", salt), quota)
            # Twice the pool, since runs that have lost their slots count until they are next matched.
            history = ResidentHistory(tenant, self.pool, 2 * self.pool.capacity)
            caches[salt] = TenantCache(exact, blended, history, RecentPrompts())
        caches.move_to_end(salt)
        return caches[salt]

    def exact_trees(self) -> list[RadixTree]:
        return [own.exact for caches in self._tenants.values() for own in caches.values()]

    def room_for(self, tenant: str | None) -> int:
        """The slots that a tenant's request can count on in an idle pool. Safe to read from any thread."""
        quota = self.quotas.get(tenant or "")
        return self.pool.capacity - self._pinned - self._reserved + (quota.reserved if quota else 0)

    def quota_of(self, tenant: str | None) -> int | None:
        quota = self.quotas.get(tenant or "")
        return quota.limit if quota else None

    def reserve_of(self, tenant: str | None) -> int:
        quota = self._reserving.get(tenant or "")
        return quota.reserved if quota else 0

    def set_limits(self, tenant: str, limit: int | None, reserved: int) -> None:
        quota = self.quotas.setdefault(tenant, TenantQuota())
        self._require_spare(reserved - quota.reserved)
        self._reserved += reserved - quota.reserved
        quota.limit, quota.reserved = limit, reserved
        if reserved:
            self._reserving[tenant] = quota
        else:
            self._reserving.pop(tenant, None)
        self.enforce_quota(quota)

    def enforce_quota(self, quota: TenantQuota | None) -> None:
        if quota and quota.limit is not None and quota.size > quota.limit:
            self.evictor.trim(quota, quota.limit)

    def pin(self, copy: ChunkCopy, tokens: Tokens, slots: Slots) -> None:
        chunk = copy.chunk
        if not any((pinned.id, is_movable) == (chunk.id, copy.is_movable) for pinned, is_movable in self.pins):
            self._require_spare(len(slots))
            self._pinned += len(slots)
            self.pins = {**self.pins, copy: Lease(self, None, slots, 0)}  # Replaced whole: any thread may read it.
            tree = self.tree_of(copy)
            self.pool.pinned[slots] = True
            tree.insert(tokens, slots, chunk.id, is_use=False)  # A quota may have trimmed it since it was built.
            self.enforce_quota(tree.quota)

    def unpin(self, picks: Callable[[PublishedChunk], bool]) -> None:
        for lease in (lease for copy, lease in self.pins.items() if picks(copy.chunk)):
            self._pinned -= len(lease.held[0])
            self.pool.pinned[lease.held[0]] = False
            lease.release()
        self.pins = {copy: lease for copy, lease in self.pins.items() if lease in self.leases}
        for lease in self.pins.values():  # Two chunks can start alike.
            self.pool.pinned[lease.held[0]] = True
        for quota in self.quotas.values():
            self.enforce_quota(quota)

    def protected(self, tenant: str | None) -> int:
        """How much of a tenant's cache lies within its reserve."""
        quota = self._reserving.get(tenant or "")
        return min(quota.size, quota.reserved) if quota else 0

    def shortfall(self, fresh: int) -> int:
        """How many slots requests must give up before `fresh` more can be promised. At most 0 if there is room."""
        promised, protected = sum(lease.promised for lease in self.leases), sum(map(self.protected, self._reserving))
        return self.pool.held_slots + promised + protected + fresh - self.pool.capacity

    def lease(self, tenant: str | None, resident: Slots, fresh: int) -> "Lease | None":
        """Hold `resident` and promise `fresh` more slots, or return None if running requests leave too few."""
        return Lease(self, tenant, resident, fresh) if self.shortfall(self.pool.unheld(resident) + fresh) <= 0 else None

    def make_room(self, count: int, tenant: str | None, upcoming: int = 0) -> None:
        """Evict until `count` slots are free. `upcoming` is how many more the same request is known to need.

        So that one-off traffic can't flush the cache, a tenant with over half the pool is evicted first, and published
        blocks may keep half.
        `upcoming` is how many more slots the same request is known to need.
        """
        self.ranking.advance(count)
        if count > self.pool.free:
            self._evict(count, self.quotas.get(tenant or ""), upcoming)

    def make_room_at_once(self, count: int, tenants: Iterable[str | None]) -> None:
        """One eviction for slots that several tenants are about to take, unless one of them would have to pay first."""
        if count > self.pool.free and self.shortfall(count) <= 0:
            quotas = (self.quotas.get(tenant or "") for tenant in tenants)
            if not any(quota and quota.size + count > self.pool.capacity // 2 for quota in quotas):
                self._evict(count, None, 0)

    def _evict(self, count: int, own: TenantQuota | None, upcoming: int) -> None:
        half = self.pool.capacity // 2
        first: list[Picker] = []
        if own and own.size + count + upcoming > half:
            first.append(lambda tree: tree.quota is own)
        if sum(tree.size for tree in self._published_trees() if not tree.quota) <= half:
            first.append(lambda tree: tree.quota is not None)
        self.evictor.evict(count, first, own)

    def make_prefetch_room(self, count: int, budget: int) -> bool:
        """Drop the oldest prefetched slots until `count` more fit in `budget`, and return whether they do."""

        def excess() -> int:
            return int(np.count_nonzero(self.pool.prefetched)) + count - budget

        self.evictor.drop_prefetched(self.pool.free + excess())
        return excess() <= 0

    def withdraw(self, scope: str, still_published: Callable[[Tokens], int]) -> None:
        """Shorten each of a scope's paths to its part that is still published, and cut the paths that used the rest."""
        for tree in self._published.get(scope, {}).values():
            doomed = self._mask(tree.slots())
            for tokens, slots in tree.paths():
                doomed[slots[: still_published(tokens)]] = False
            if doomed.any():
                tree.cut(doomed)
                owner = scope_owner(scope)
                for tenant in self._tenants if owner is None else self._tenants.keys() & {owner}:
                    for own in self._tenants[tenant].values():
                        own.cut(doomed)

    def revoke(self, tenant: str, scope: str) -> None:
        """Cut a tenant's paths where they use a scope that it has left."""
        for tree in self._published.get(scope, {}).values():
            doomed = self._mask(tree.slots())
            for own in self._tenants.get(tenant, {}).values():
                own.cut(doomed)

    def forget(self, tenant: str) -> None:
        for lease in self.leases:
            lease.may_keep &= lease.tenant != tenant
        for own in self._tenants.pop(tenant, OrderedDict()).values():
            own.cut(self._everything())
        quota = self.quotas.get(tenant)
        if quota and quota.limit is None and not quota.reserved and tenant_scope(tenant) not in self._published:
            del self.quotas[tenant]

    def host_bytes(self, tenant: str) -> int:
        """An estimate of the host memory that indexes a tenant's cache. Safe to call from any thread."""
        caches = list(self._tenants.get(tenant, {}).values())
        return sum(_SALT_BYTES + own.history.size * _HISTORY_TOKEN_BYTES for own in caches)

    def validate(self) -> None:
        """Raise unless every reference count is explained by a tree or a lease, and every promise can be kept."""
        self.pool.validate()
        trees = [*self._published_trees(), *self._private_trees()]
        kept = np.concatenate([no_slots(), *(tree.slots() for tree in trees)])
        held = np.concatenate([no_slots(), *(slots for lease in self.leases for slots in lease.held)])
        for what, slots, counts in (("kept", kept, self.pool.keeps), ("held", held, self.pool.holds)):
            if not np.array_equal(np.bincount(slots, minlength=self.pool.slot_count), counts):
                raise StoreError(f"the counts of {what} slots are wrong")
        if self.pool.held_slots != np.count_nonzero(self.pool.holds):
            raise StoreError("the total of held slots is wrong")
        if sum(tree.size for tree in trees) != len(kept):
            raise StoreError("the sizes of the trees are wrong")
        if sum(quota.size for quota in self.quotas.values()) != sum(tree.size for tree in trees if tree.quota):
            raise StoreError("the sizes of the quotas are wrong")
        nodes = {node for tree in trees for node in tree.nodes()}
        if not nodes == set(self.ranking.recency) == set(self.ranking.by_worth):
            raise StoreError("the eviction order and the trees hold different blocks")
        if self.pool.held_slots + sum(lease.promised for lease in self.leases) > self.pool.capacity:
            raise StoreError("more slots are promised than exist")

    def _published_trees(self) -> Iterator[RadixTree]:
        return (tree for trees in self._published.values() for tree in trees.values())

    def _private_trees(self) -> Iterator[RadixTree]:
        for caches in self._tenants.values():
            for own in caches.values():
                yield from (own.exact, own.blended)

    def _require_spare(self, count: int) -> None:
        total, half = self._reserved + self._pinned + count, self.pool.capacity // 2
        if count > 0 and total > half:
            raise DedupError(f"reserved and pinned tokens would be {total:,}, past half of kv_tokens ({half:,})")

    def _spill(self, leaf: RadixNode, tree: RadixTree, length: int) -> None:
        if self.spill and tree.may_spill:
            self.spill(tree.owner, leaf.chunk, *leaf.path(), leaf.start + length)

    def _everything(self) -> SlotMask:
        return np.ones(self.pool.slot_count, dtype=np.bool_)

    def _mask(self, slots: Slots) -> SlotMask:
        mask = np.zeros(self.pool.slot_count, dtype=np.bool_)
        mask[slots] = True
        return mask


class Lease:
    """All that one request holds and may take without asking. The scheduler extends it, or cuts it back."""

    def __init__(self, store: BlockStore, tenant: str | None, resident: Slots, promised: int) -> None:
        store.pool.hold(resident)
        store.leases.add(self)
        self._store, self.tenant, self.promised = store, tenant, promised
        self.may_keep = True  # Until something that it may hold is withdrawn or forgotten.
        self.held = [resident]

    def allocate(self, rope_positions: Positions, shared: bool = False) -> Slots:
        self._spend(len(rope_positions))
        self._store.make_room(len(rope_positions), self.tenant, self.promised)
        slots = self._store.pool.allocate(rope_positions, shared)
        self.held.append(slots)
        return slots

    def adopt(self, slots: Slots) -> None:
        """Hold slots that another request has built meanwhile, in place of as many promised ones."""
        self._spend(len(slots))
        self._store.pool.hold(slots)
        self.held.append(slots)

    def waive(self, count: int) -> None:
        """Give up promised slots that will not be needed."""
        self._spend(count)

    def give_back(self, slots: Slots) -> None:
        """Free slots that it has allocated and nobody else holds, and be promised as many again."""
        held = np.concatenate(self.held)
        self.held = [held[~np.isin(held, slots)]]
        self._store.pool.release(slots)
        self.promised += len(slots)

    def extend(self, resident: Slots, fresh: int) -> None:
        """Hold and promise more. The caller has seen to it that there is no shortfall."""
        if len(resident):
            self._store.pool.hold(resident)
            self.held.append(resident)
        self.promised += fresh

    def hold_only(self, slots: Slots) -> None:
        """Release all other slots, and the promise."""
        self._store.pool.hold(slots)
        self._store.pool.release(np.concatenate(self.held))
        self.held, self.promised = [slots], 0

    def release(self) -> None:
        if self in self._store.leases:
            self._store.leases.remove(self)
            self._store.pool.release(np.concatenate(self.held))

    def _spend(self, count: int) -> None:
        if count > self.promised:
            raise StoreError("a request would take more slots than it was admitted with")
        self.promised -= count
