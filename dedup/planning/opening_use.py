"""How much of a shared opening a prompt starts with, for the operator's figures."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import xxhash

from dedup.identity import scope_owner
from dedup.planning.cord import Cord
from dedup.planning.published import Published, PublishedChunk
from dedup.tokens import Tokens

_MARK_TOKENS, _MARK_DIGITS = 256, 8


class OpeningUse(NamedTuple):
    """A prompt starts with `length` tokens of the public or group chunk `chunk`, or with none.

    Its `family` is the opening of which it has at least half, at its start or anywhere else.
    """

    chunk: str | None = None
    length: int = 0
    marks: str = ""  # Digests of ever longer prefixes of those tokens, which tell what two uses have in common.
    family: str | None = None
    family_tokens: int = 0

    @classmethod
    def of(
        cls,
        tokens: Tokens,
        chunk: PublishedChunk | None,
        length: int,
        published: Published,
        matched: Iterable[tuple[str, int]],
    ) -> Self:
        """From a prompt's `longest_prefix`. Each match's chunk and length is read only if that tells no family."""
        if chunk is None or scope_owner(chunk.scope):
            chunk, length = None, 0
        family = chunk if chunk and 2 * length >= len(chunk) else _most_alike(published, matched)
        size = family.built_position(len(family)) if family else 0
        return cls(chunk.id if chunk else None, length, _marks(tokens[:length]), family.id if family else None, size)

    def common_tokens(self, marks: str) -> int:
        """The length of the prefix that this use shares with another, to within `_MARK_TOKENS`."""
        if marks == self.marks:
            return self.length
        ends = range(_MARK_DIGITS, len(marks) + 1, _MARK_DIGITS)
        return min(sum(self.marks.startswith(marks[:end]) for end in ends) * _MARK_TOKENS, self.length)


def cord_matches(cord: Cord) -> Iterator[tuple[str, int]]:
    return ((segment.chunk, segment.stop - segment.start) for segment in cord.segments if segment.chunk)


def _marks(tokens: Tokens) -> str:
    hasher, marks = xxhash.xxh32(), []
    for start in range(0, len(tokens), _MARK_TOKENS):
        hasher.update(tokens[start : start + _MARK_TOKENS].tobytes())
        marks.append(hasher.hexdigest())
    return "".join(marks)


def _most_alike(published: Published, matched: Iterable[tuple[str, int]]) -> PublishedChunk | None:
    counts: Counter[str] = Counter()
    for chunk_id, count in matched:
        counts[chunk_id] += count
    for chunk_id, count in counts.most_common():
        chunk = published.get(chunk_id)
        if chunk and chunk.key.opening and not scope_owner(chunk.scope) and 2 * count >= len(chunk):
            return chunk
    return None
