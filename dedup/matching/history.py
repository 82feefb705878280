"""One tenant's recent runs, as an index that can grow and shrink."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Generic

import numpy as np
import numpy.typing as npt

from dedup.matching import anchors
from dedup.matching.anchors import ANCHOR, STRIDE, AnchorTable, ChunkT, anchor_offsets
from dedup.tokens import MIN_RUN, TokenRun, Tokens

_SIEVE_BITS = 17
_FIRST_BLOCK, _LARGEST_BLOCK = 256, 8192


class History(Generic[ChunkT]):
    """At most `capacity` tokens of chunks; the least recently used go first. Not safe between threads.

    Anchors are keyed by xxhash. Hashing every position from Python is slow, so a vectorised sieve first rules most out.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self.table: AnchorTable[ChunkT] = AnchorTable()
        self._chunks: OrderedDict[str, ChunkT] = OrderedDict()
        self._sieve = np.zeros(1 << _SIEVE_BITS, dtype=np.bool_)
        self._removed_tokens = 0

    def __iter__(self) -> Iterator[ChunkT]:
        return iter(self._chunks.values())

    def add(self, chunk: ChunkT) -> None:
        """Keep a chunk, in place of any other with its ID. One that can't match or can't fit is ignored."""
        if not MIN_RUN <= len(chunk) <= self.capacity:
            return
        if chunk.id in self._chunks:
            self.remove(self._chunks[chunk.id])
        while self.size + len(chunk) > self.capacity:
            self.remove(next(iter(self)))
        self._chunks[chunk.id] = chunk
        self.size += len(chunk)
        self._mark(chunk)
        for offset in anchor_offsets(chunk):
            self.table.add(_key(chunk, offset), chunk, offset)

    def touch(self, chunk: ChunkT) -> None:
        self._chunks.move_to_end(chunk.id)

    def remove(self, chunk: ChunkT) -> None:
        del self._chunks[chunk.id]
        self.size -= len(chunk)
        for offset in anchor_offsets(chunk):
            self.table.remove(_key(chunk, offset), chunk, offset)
        self._removed_tokens += len(chunk)
        if self._removed_tokens > self.size:  # A stale mark only costs time, so they are cleared in bulk.
            self._removed_tokens = 0
            self._sieve[:] = False
            for kept in self:
                self._mark(kept)

    def hits(self, prompt: TokenRun, start: int, stop: int) -> Iterator[tuple[int, list[tuple[ChunkT, int]]]]:
        block = _FIRST_BLOCK
        while self._chunks and stop - start >= ANCHOR:
            end = min(start + block, stop)
            for position in self._sieve.take(_sieve_cells(prompt.tokens[start:end])).nonzero()[0].tolist():
                if places := self.table.places.get(_key(prompt, start + position)):
                    yield start + position, places
            start, block = end - (ANCHOR - 1), min(block * 8, _LARGEST_BLOCK)

    def _mark(self, chunk: ChunkT) -> None:
        self._sieve[_sieve_cells(chunk.tokens)[::STRIDE]] = True


def _key(run: TokenRun, position: int) -> int:
    return anchors.fast_hash(run.bytes_at(position, position + ANCHOR))


def _sieve_cells(tokens: Tokens) -> npt.NDArray[np.uint32]:
    """For each anchor-sized window, a cheap hash of four of its tokens."""
    ids = tokens.view(np.uint32)
    pairs = ids[:-5] * np.uint32(0x9E3779B1) + ids[5:]
    cells: npt.NDArray[np.uint32] = (pairs[:-10] * np.uint32(0x85EBCA6B) + pairs[10:]) * np.uint32(0xC2B2AE35)
    cells >>= 32 - _SIEVE_BITS
    return cells
