"""Remembers which blocks of vLLM's own cache came from the connector, to take them back when they are withdrawn."""

from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from vllm.v1.core.kv_cache_utils import get_block_hash

from service.connector.openings import Openings


class _Copy(NamedTuple):
    prefix: str
    tenant: str | None
    request: str
    hash: bytes  # vLLM's. It shows whether the block has been put to another use since.


class Copies:
    """At most one record for each block of the pool. Taking a block back ends hits on it; its users finish."""

    def __init__(self, pool: Any, block_size: int) -> None:
        self._pool = pool
        self._hashes_per_block = block_size // pool.hash_block_size
        self._copies: dict[int, _Copy] = {}
        self._recalled: dict[int, _Copy] = {}

    def record(self, request: Any, tenant: str | None, first: int, prefixes: Mapping[int, str]) -> None:
        """`prefixes` has the request's blocks from its `first` on, by their numbers in the pool."""
        for count, (number, prefix) in enumerate(prefixes.items(), first + 1):
            block_hash = request.block_hashes[count * self._hashes_per_block - 1]
            self._copies[number] = _Copy(prefix, tenant, request.request_id, block_hash)

    def recall(self, openings: Openings) -> None:
        for number, copy in list(self._copies.items()):
            block = openings.blocks.get(copy.prefix)
            if block is None or not openings.allows(copy.tenant, block):
                self._recalled[number] = self._copies.pop(number)

    def sweep(self, live_requests: Container[str]) -> None:
        """A block that is still being loaded has no hash yet, so it is looked at again."""
        for number, copy in list(self._recalled.items()):
            cached_as = self._pool.blocks[number].block_hash
            if cached_as is not None and get_block_hash(cached_as) == copy.hash:
                self._pool.evict_blocks({number})
            if cached_as is not None or copy.request not in live_requests:
                del self._recalled[number]

    def discard(self, numbers: list[int]) -> None:
        """A warm-up's blocks are of no use to anyone under its salt, so they are the first to be used again."""
        self._pool.evict_blocks(set(numbers))
