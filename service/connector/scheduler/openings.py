"""A snapshot of the published text, as a prefix tree of blocks."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field

import numpy as np

from dedup.identity import PUBLIC, digest, group_scope
from dedup.tokens import TOKEN_BYTES, common_prefix
from service.connector.geometry import CacheGeometry
from service.protocol.warmup import warmup_lengths

_PUBLIC_ONLY = frozenset({PUBLIC})


@dataclass(eq=False, slots=True)
class OpeningBlock:
    """A node of the tree: one whole block of published tokens, behind those of its ancestors."""

    prefix: str  # The digest of all tokens up to its end.
    rank: int  # Lower ranks get memory first. A block's is higher than its parent's.
    text: int  # The index of the first chunk that contains it.
    scopes: set[str] = field(default_factory=set)  # Of the chunks that contain it.
    ends_hits_of: set[str] = field(default_factory=set)  # The scopes for which a hit may end here.
    children: dict[bytes, "OpeningBlock"] = field(default_factory=dict)


class OpeningTree:
    """An immutable prefix tree of published blocks. Its edges are the tokens themselves, so no digest decides a match.

    Each of `texts` is a chunk's scope and its tokens as bytes. They are read in order, and only until the tree has
    `capacity` blocks. `groups` gives each group's members. Unless the cache is dense, each chunk has a checkpoint at
    the end of each of its warm-ups, which are `checkpoint_tokens` apart.
    """

    def __init__(
        self,
        texts: Iterable[tuple[str, bytes]],
        groups: Mapping[str, list[str]],
        geometry: CacheGeometry,
        capacity: int,
        checkpoint_tokens: int,
    ) -> None:
        self.blocks: dict[str, OpeningBlock] = {}
        self.geometry = geometry
        self.checkpoint_tokens = 0 if geometry.is_dense else checkpoint_tokens
        self.is_full = False
        self._root = OpeningBlock("", -1, -1)
        self._texts: list[tuple[bytes, list[OpeningBlock]]] = []  # Each chunk's tokens and blocks.
        self._scopes_of: dict[str | None, set[str]] = {}
        for group, members in groups.items():
            for member in members:
                self._scopes_of.setdefault(member, {PUBLIC}).add(group_scope(group))
        for scope, tokens in texts:
            self._add(scope, tokens, capacity)
            if self.is_full:
                break

    def scopes_of(self, tenant: str | None) -> Set[str]:
        return self._scopes_of.get(tenant, _PUBLIC_ONLY)

    def match(self, tokens: bytes, scopes: Set[str] | None = None) -> list[OpeningBlock]:
        """The blocks that `tokens` start with, by default of any scope."""
        path: list[OpeningBlock] = []
        # Each turn follows one chunk as far as it agrees, so the loop runs once a branch and not once a block.
        while child := (path[-1] if path else self._root).children.get(self._edge(tokens, len(path))):
            text, blocks = self._texts[child.text]
            agreed = common_prefix(np.frombuffer(text, np.int32), np.frombuffer(tokens, np.int32))
            path = blocks[: self.geometry.whole_blocks(agreed)]
        if scopes is not None:  # A block's scopes are among its parent's.
            del path[bisect_left(path, True, key=lambda block: block.scopes.isdisjoint(scopes)) :]
        return path

    def is_published(self, tokens: bytes) -> bool:
        """Whether one chunk starts with all of `tokens`, including those past the last whole block."""
        return any(text.startswith(tokens) for text, _ in self._texts)

    def is_public(self, prefix: str) -> bool:
        return prefix in self.blocks and PUBLIC in self.blocks[prefix].scopes

    def _edge(self, tokens: bytes, index: int) -> bytes:
        """A block's tokens, and those after it that its KV depends on."""
        size, lookahead, _ = self.geometry
        return tokens[index * size * TOKEN_BYTES : ((index + 1) * size + lookahead) * TOKEN_BYTES]

    def _add(self, scope: str, tokens: bytes, capacity: int) -> None:
        length, block, path = len(tokens) // TOKEN_BYTES, self._root, list[OpeningBlock]()
        self._texts.append((tokens, path))
        checkpoints = set(map(self.geometry.checkpoint, warmup_lengths(length, self.checkpoint_tokens)))
        checkpoints.add(blocks := self.geometry.whole_blocks(length))
        for index in range(blocks):
            if (edge := self._edge(tokens, index)) not in block.children:
                if len(self.blocks) == capacity:
                    self.is_full = True
                    return
                prefix = digest(behind=block.prefix, tokens=edge)
                block.children[edge] = self.blocks[prefix] = OpeningBlock(
                    prefix, len(self.blocks), len(self._texts) - 1
                )
            path.append(block := block.children[edge])
            block.scopes.add(scope)
            if self.geometry.is_dense or len(path) in checkpoints:
                block.ends_hits_of.add(scope)
