"""Fingerprints of a tenant's last prompts, to say why a later one missed."""

from collections import deque
from typing import NamedTuple

from dedup.hashing import prefix_keys
from dedup.requests.options import MissReason
from dedup.tokens import Tokens

_KEPT = 256


class _Prompt(NamedTuple):
    length: int
    key: int
    estimated_kl: float | None  # None if nothing in it was approximate.

    def is_within(self, tolerance: float | None) -> bool:
        return self.estimated_kl is None or (tolerance is not None and self.estimated_kl <= tolerance)


class RecentPrompts:
    """The length and hash of a tenant's last prompts."""

    def __init__(self) -> None:
        self._prompts: deque[_Prompt] = deque(maxlen=_KEPT)

    def add(self, tokens: Tokens, estimated_kl: float | None) -> None:
        self._prompts.append(_Prompt(len(tokens), int(prefix_keys(tokens, 0)[-1]), estimated_kl))

    def miss_reason(self, tokens: Tokens, reused: int, tolerance: float | None) -> MissReason | None:
        """Why the cache hit ended at `reused`. None if it covers the longest earlier prompt that this one continues.

        A blended one counts only if it is within `tolerance`, which is None for a request that may not blend.
        """
        if reused >= len(tokens) - 1 and (reused or self._prompts):
            return None
        if not self._prompts:
            return "first_request"
        keys = prefix_keys(tokens, 0)
        usable = (prompt for prompt in self._prompts if prompt.length <= len(keys) and prompt.is_within(tolerance))
        longest = max((prompt.length for prompt in usable if keys[prompt.length - 1] == prompt.key), default=0)
        return "diverged" if not longest else "evicted" if reused < longest else None
