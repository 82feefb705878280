"""Rehearses sharing in a scratch copy of vLLM's cache, to catch a release with the same names that acts otherwise."""

from collections.abc import Iterator
from typing import Any

from service.connector import internals

_ROOM = 64  # In the scheduler's blocks: enough for the prompts below and for a drafter's spare blocks.


def first_failure(real: internals.PrefixCache) -> str | None:
    """What the connector relies on and this release doesn't do, if anything."""
    return next((claim for claim, holds in _claims(real) if not holds), None)


def _claims(real: internals.PrefixCache) -> Iterator[tuple[str, bool]]:
    cache, size = real.scratch(_ROOM)
    geometry, free, public = cache.geometry, cache.free_blocks(), list[bytes]()
    tail = [1] * max(1, geometry.lookahead)
    opening, blocks = [2] * 3 * size + tail, 3 * size // geometry.block_size
    prompt = opening + [3] * 2 * size

    def cached(salt: str) -> int:
        return cache.prefill(cache.new_request(prompt, salt))

    def public_hashes(request: Any, max_tokens: int) -> list[bytes]:
        return public

    cache.intercept(public_hashes, lambda: None)
    warmup = cache.new_request(opening, "warm-up")
    yield "a prompt's tokens can be read", len(internals.prompt_tokens(warmup)) == 4 * len(opening)
    internals.rehash(warmup, "secret")
    cache.prefill(warmup)
    yield "a request can be hashed under another salt", (cached("warm-up"), cached("secret")) == (0, 3 * size)

    hashes = internals.block_hashes(warmup)
    pinned = [block_id for group in cache.find(hashes, blocks, len(opening)) or () for block_id in group]
    cache.pin(pinned)
    cache.flood()
    public += hashes[: blocks * cache.hashes_per_block]
    yield "pinned blocks stay, and any salt can hit them", cached("one") == 3 * size
    yield "a request's own blocks stay under its salt", (cached("another"), cached("one")) == (3 * size, 5 * size)

    cache.evict(pinned)
    cache.unpin(pinned)
    yield "a request never writes a public hash", (cached("a third"), cached("a fourth")) == (0, 0)
    yield "unpinned blocks are freed", cache.free_blocks() == free
