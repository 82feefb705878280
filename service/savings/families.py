"""Each family's hit rate: how much of its published opening its requests start with, and how much was cached."""

from collections import deque
from dataclasses import dataclass, field, replace

from dedup.planning.opening_use import OpeningUse

_RECENT, _LEAST_RECENT = 20, 5
_RECENT_SECONDS = 3600


@dataclass
class FamilyTally:
    """The requests of one family. The three counts of tokens are sums over them."""

    requests: int = 0
    opening_tokens: int = 0
    matched_tokens: int = 0
    cached_tokens: int = 0
    recent: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=_RECENT))  # Time, share matched.

    def failing_share(self, now: float, last_published_at: float) -> float | None:
        """The share of the opening that its latest requests start with, if that is under half.

        Requests from before the last publication don't count, since that may have been the remedy.
        """
        shares = [share for at, share in self.recent if at >= max(now - _RECENT_SECONDS, last_published_at)]
        return mean if len(shares) >= _LEAST_RECENT and (mean := sum(shares) / len(shares)) < 0.5 else None


class FamilyHits:
    """A tally for each opening that some request has been most like."""

    def __init__(self) -> None:
        self._tallies: dict[str, FamilyTally] = {}

    def add(self, opening: OpeningUse, cached_tokens: int, now: float) -> None:
        if opening.family:
            tally = self._tallies.get(opening.family) or self._tallies.setdefault(opening.family, FamilyTally())
            matched = min(opening.length, opening.family_tokens)
            tally.requests += 1
            tally.opening_tokens += opening.family_tokens
            tally.matched_tokens += matched
            tally.cached_tokens += min(cached_tokens, opening.family_tokens)
            tally.recent.append((now, matched / opening.family_tokens))

    def snapshot(self) -> dict[str, FamilyTally]:
        """A copy, by chunk, that another thread may read."""
        return {chunk_id: replace(tally, recent=tally.recent.copy()) for chunk_id, tally in self._tallies.items()}

    def drop(self, chunk_id: str) -> None:
        self._tallies.pop(chunk_id, None)
