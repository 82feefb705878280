"""The baseline: the same store, evicting by recency alone."""

from gpu.store.block_store import BlockStore


def make_lru(store: BlockStore) -> None:
    evictor = store._evictor

    def make_room(count: int, tenant: str | None) -> None:
        for rule in (evictor._idle, lambda *_: 0):
            evictor._sweep(count, rule, store.ranking.recency)

    store.make_room = make_room
