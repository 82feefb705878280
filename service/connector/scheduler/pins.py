"""The published blocks that stay in vLLM's KV cache, within a budget."""

from collections import Counter
from collections.abc import Container, Iterator, Set
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple

from service.connector.internals import PrefixCache
from service.connector.metadata import BlockKey
from service.connector.scheduler.openings import OpeningBlock, OpeningTree


class _Pin(NamedTuple):
    """What makes a hit possible that ends at one block."""

    hashes: list[bytes]  # vLLM's block hashes of the warm-up, which may go on further.
    block_ids: list[int]  # In a dense cache the block's own, since its ancestors are pinned too. Otherwise the hit's.


class PinResult(NamedTuple):
    had_room: bool
    has_displaced: bool


class PinTable:
    """Holds a reference to at most `budget` of vLLM's blocks, so that no traffic evicts them.

    Only warm-ups and removals change it, so no tenant can learn from it what others send.
    """

    def __init__(self, cache: PrefixCache, budget: int) -> None:
        self.budget = budget
        self._cache = cache
        self._pins: dict[BlockKey, _Pin] = {}
        self._references: Counter[int] = Counter()

    def __contains__(self, key: object) -> bool:
        return key in self._pins

    @property
    def used(self) -> int:
        return len(self._references)

    def longest_hit(self, adapter: str, path: list[OpeningBlock], scopes: Set[str] | None = None) -> int:
        """How many blocks of `path` a hit covers. Checkpoints outside `scopes` don't count: they would show a text."""
        for count in range(len(path), 0, -1):
            block = path[count - 1]
            if BlockKey(adapter, block.prefix) in self._pins and (scopes is None or block.ends_hits_of & scopes):
                return count
        return 0

    def public_hashes(self, adapter: str, path: list[OpeningBlock], scopes: Set[str]) -> list[bytes]:
        """The hashes under which vLLM's prefix cache has the longest hit."""
        if count := self.longest_hit(adapter, path, scopes):
            return self._pins[BlockKey(adapter, path[count - 1].prefix)].hashes[: count * self._cache.hashes_per_block]
        return []

    def add(
        self, adapter: str, path: list[OpeningBlock], hashes: list[bytes], prompt_tokens: int, openings: OpeningTree
    ) -> PinResult:
        """Pin what a warm-up has just cached, as far as it fits. Blocks of a higher rank make way."""

        def rank(key: BlockKey) -> int:
            return openings.blocks[key.prefix].rank

        by_rank, has_displaced = sorted(self._pins, key=rank), False
        with self._applying_changes():
            for key, block_ids in self._cached(adapter, path, hashes, prompt_tokens):
                self._put(key, _Pin(hashes, block_ids))
                displaced = {}
                while self.used > self.budget and by_rank and rank(by_rank[-1]) > rank(key):
                    victim = by_rank.pop()
                    displaced[victim] = self._take(victim)
                if self.used > self.budget:
                    # Nothing makes way in vain, or two warm-ups could undo each other for ever.
                    self._take(key)
                    for victim, pin in displaced.items():
                        self._put(victim, pin)
                    return PinResult(False, has_displaced)
                has_displaced |= bool(displaced)
        return PinResult(True, has_displaced)

    def keep_only(self, openings: OpeningTree, adapters: Container[str]) -> bool:
        """Release the pins of other text and other adapters, and return whether there were any."""
        ends = {prefix for prefix, block in openings.blocks.items() if block.ends_hits_of}
        return self._release([key for key in self._pins if key.prefix not in ends or key.adapter not in adapters])

    def is_intact(self) -> bool:
        """Whether vLLM's prefix cache still has every pinned block. It evicts some when it recovers from a fault."""
        return self._cache.are_cached(self._references)

    def clear(self) -> None:
        self._release(list(self._pins))

    def _cached(
        self, adapter: str, path: list[OpeningBlock], hashes: list[bytes], prompt_tokens: int
    ) -> Iterator[tuple[BlockKey, list[int]]]:
        """Each block of `path` that is to be pinned, with the IDs that vLLM has cached for it."""
        whole = self._cache.find(hashes, len(path), prompt_tokens) if self._cache.geometry.is_dense else None
        for index, block in enumerate(path):
            if block.ends_hits_of and (key := BlockKey(adapter, block.prefix)) not in self._pins:
                if whole:  # Each group's IDs divide evenly among the blocks.
                    own = (ids[len(ids) * index // len(path) : len(ids) * (index + 1) // len(path)] for ids in whole)
                    yield key, list(chain(*own))
                elif groups := self._cache.find(hashes, index + 1, prompt_tokens):
                    yield key, list(chain(*groups))

    def _release(self, keys: list[BlockKey]) -> bool:
        with self._applying_changes():
            for key in keys:
                self._take(key)
        return bool(keys)

    def _put(self, key: BlockKey, pin: _Pin) -> None:
        self._pins[key] = pin
        self._references.update(pin.block_ids)

    def _take(self, key: BlockKey) -> _Pin:
        pin = self._pins.pop(key)
        for block_id in pin.block_ids:
            self._references[block_id] -= 1
            if not self._references[block_id]:
                del self._references[block_id]
        return pin

    @contextmanager
    def _applying_changes(self) -> Iterator[None]:
        """Pass the net change on to vLLM, in which each pinned block has one reference from here."""
        before = set(self._references)
        try:
            yield
        finally:
            self._cache.pin(self._references.keys() - before)
            self._cache.evict(released := before - self._references.keys())
            self._cache.unpin(released)
