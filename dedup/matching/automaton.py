"""An immutable Aho-Corasick index over chunks' anchors."""

from collections.abc import Iterable, Iterator
from typing import Generic

import ahocorasick
import numpy as np

from dedup.matching.anchors import ANCHOR, AnchorTable, ChunkT, anchor_offsets
from dedup.tokens import TokenRun, Tokens

# pyahocorasick searches a node's children one by one, so each token is hashed to a symbol of a few bits.
SYMBOL_BITS = 4
_FIRST_BLOCK, _LARGEST_BLOCK = 256, 8192


def symbols(tokens: Tokens) -> str | bytes:
    hashed = tokens.view(np.uint32) * np.uint32(0x9E3779B1)
    hashed >>= 32 - SYMBOL_BITS
    hashed += ord("A")
    text = hashed.astype(np.uint8).tobytes()
    return text.decode("ascii") if ahocorasick.unicode else text


class Automaton(Generic[ChunkT]):
    """Safe to search from many threads. It can't grow: build another."""

    def __init__(self, chunks: Iterable[ChunkT]) -> None:
        self.table: AnchorTable[ChunkT] = AnchorTable()
        for chunk in chunks:
            text = symbols(chunk.tokens)
            for offset in anchor_offsets(chunk):
                self.table.add(text[offset : offset + ANCHOR], chunk, offset)
        self._automaton = ahocorasick.Automaton()
        for key, places in self.table.places.items():
            self._automaton.add_word(key, places)
        self._automaton.make_automaton()

    @property
    def size_in_bytes(self) -> int:
        return int(self._automaton.get_stats()["total_size"])

    def hits(self, prompt: TokenRun, start: int, stop: int) -> Iterator[tuple[int, list[tuple[ChunkT, int]]]]:
        # In growing blocks: the caller stops at the first match, and `iter` copies all that it is given.
        block = _FIRST_BLOCK
        while self.table.places and stop - start >= ANCHOR:
            end = min(start + block, stop)
            for last, places in self._automaton.iter(symbols(prompt.tokens[start:end])):
                yield start + last - (ANCHOR - 1), places
            start, block = end - (ANCHOR - 1), min(block * 4, _LARGEST_BLOCK)
