"""The published text at one moment, cut into the engine's blocks."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from dedup.identity import PUBLIC, digest, group_scope
from dedup.tokens import TOKEN_BYTES


@dataclass(eq=False, slots=True)
class Block:
    prefix: str
    scopes: set[str] = field(default_factory=set)  # Of the chunks that hold it.
    next: dict[bytes, "Block"] = field(default_factory=dict)


class Openings:
    """A tree whose edges are the tokens themselves, so no digest decides a match. Never changed once built.

    `texts` are scopes and tokens, as bytes. They are taken in order until there are `capacity` blocks, and no further.
    """

    def __init__(
        self, texts: Iterable[tuple[str, bytes]], groups: Mapping[str, list[str]], block_size: int, capacity: int
    ) -> None:
        self.blocks: dict[str, Block] = {}
        self.is_full = False
        self._step = block_size * TOKEN_BYTES
        self._root = Block("")
        self._texts: list[bytes] = []
        self._groups_of: dict[str | None, set[str]] = {}
        for group, members in groups.items():
            for member in members:
                self._groups_of.setdefault(member, set()).add(group_scope(group))
        for scope, tokens in texts:
            self._add(scope, tokens, capacity)
            if self.is_full:
                break

    def path(self, tokens: bytes) -> list[Block]:
        """The blocks of any scope that `tokens` start with, in time proportional to their number."""
        path, block = [], self._root
        for start in range(0, len(tokens), self._step):
            following = block.next.get(tokens[start : start + self._step])
            if following is None:
                break
            path.append(block := following)
        return path

    def is_published(self, tokens: bytes) -> bool:
        """Whether all of them, to the last, are the start of one chunk."""
        return any(text.startswith(tokens) for text in self._texts)

    def allows(self, tenant: str | None, block: Block) -> bool:
        return PUBLIC in block.scopes or not block.scopes.isdisjoint(self._groups_of.get(tenant, ()))

    def _add(self, scope: str, tokens: bytes, capacity: int) -> None:
        self._texts.append(tokens)
        block = self._root
        for stop in range(self._step, len(tokens) + 1, self._step):
            own = tokens[stop - self._step : stop]
            if own not in block.next:
                if len(self.blocks) == capacity:
                    self.is_full = True
                    return
                prefix = digest(behind=block.prefix, tokens=own)
                block.next[own] = self.blocks[prefix] = Block(prefix)
            block = block.next[own]
            block.scopes.add(scope)
