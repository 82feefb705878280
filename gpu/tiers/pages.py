"""Pages: a path's KV in pieces at fixed positions, each found by its owner and by all the tokens up to its end."""

import hashlib
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dedup.identity import digest
from dedup.tokens import Tokens, common_prefix
from gpu.kvcache.tree import Owner

_LEAST_PAGE_TOKENS = 64


def page_tokens(bytes_per_token: int) -> int:
    """So many that a page all but fills a power of two, which is what torch rounds pinned memory up to."""
    return (1 << (_LEAST_PAGE_TOKENS * bytes_per_token - 1).bit_length()) // bytes_per_token


def prefix_digests(owner: Owner, tokens: Tokens, position: int, size: int) -> Iterator[tuple[int, str]]:
    """From the page that holds `position` on: where each starts, and a digest of its owner and of all before it."""
    root = digest(scope=owner.scope, kind=owner.kind, salt=ascii(owner.salt))
    first, data = position // size * size, tokens.astype("<i4", copy=False)
    state = hashlib.sha256(root.encode() + data[:first].tobytes())
    for start in range(first, len(tokens), size):
        yield start, state.hexdigest()
        state.update(data[start : start + size].tobytes())


@dataclass(frozen=True, eq=False)
class Page:
    """The identity of one page of a path's KV: its owner, its tokens, and a digest of those before it."""

    owner: Owner
    chunk: str | None  # A published chunk that holds it. It goes when that one does.
    start: int
    prefix: str
    tokens: Tokens
    spread: np.ndarray | None = None  # Of each token, in a page of a movable copy.

    @property
    def sort_key(self) -> bytes:
        """Sorts as the tokens do."""
        return _sort_key(self.tokens)


class PageIndex:
    """The pages of one tier, within a budget."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self._after: dict[str, list[tuple[bytes, Page]]] = {}
        # Published pages and tenants' own, each least recently used first, with their sizes.
        self._queues: tuple[OrderedDict[Page, int], ...] = (OrderedDict(), OrderedDict())
        self._sizes = [0, 0]

    @property
    def size(self) -> int:
        return sum(self._sizes)

    def __iter__(self) -> Iterator[Page]:
        return iter([page for queue in self._queues for page in queue])

    def __contains__(self, page: Page) -> bool:
        return page in self._queues[page.owner.is_private]

    def find(self, prefix: str, tokens: Tokens) -> tuple[Page | None, int]:
        """The page behind `prefix` that starts as `tokens` do for longest, and for how long."""
        entries = self._after.get(prefix, [])
        at = bisect_left(entries, _sort_key(tokens), key=lambda entry: entry[0])
        nearest = ((page, common_prefix(page.tokens, tokens)) for _, page in entries[max(at - 1, 0) : at + 1])
        return max(nearest, key=lambda found: found[1], default=(None, 0))

    def add(self, page: Page, size: int) -> list[Page]:
        """Returns the pages that had to go for it."""
        insort(self._after.setdefault(page.prefix, []), (page.sort_key, page), key=lambda entry: entry[0])
        self._queues[page.owner.is_private][page] = size
        self._sizes[page.owner.is_private] += size
        displaced = []
        while self.size > self.budget:
            # Whichever kind has more pays, so one-off prompts can't flush the published half.
            displaced.append(next(iter(self._queues[self._sizes[1] >= self._sizes[0]])))
            self.remove(displaced[-1])
        return displaced

    def touch(self, page: Page) -> None:
        if page in self:
            self._queues[page.owner.is_private].move_to_end(page)

    def remove(self, page: Page) -> None:
        self._sizes[page.owner.is_private] -= self._queues[page.owner.is_private].pop(page)
        self._after[page.prefix].remove((page.sort_key, page))
        if not self._after[page.prefix]:
            del self._after[page.prefix]


def _sort_key(tokens: Tokens) -> bytes:
    return np.asarray(tokens, dtype=">i4").tobytes()
