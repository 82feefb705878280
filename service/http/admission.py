"""Rate limits and queue bounds. For the event loop's thread only."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from service.http.caller import Caller
from service.http.errors import ApiError


class RateLimits:
    """A bucket for each tenant, which holds one minute's requests and refills steadily."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._buckets: dict[str, tuple[float, float]] = {}  # The requests left, and when that was.

    def charge(self, caller: Caller) -> None:
        limit = caller.policy.requests_per_minute
        if limit is None:
            return
        now, per_second = self._clock(), limit / 60
        left, then = self._buckets.get(caller.tenant, (limit, now))
        left = min(left + (now - then) * per_second, limit)
        if left < 1:
            message = f"this tenant is past its limit of {limit:,} requests a minute"
            raise ApiError(429, message, code="rate_limit_exceeded", retry_after=(1 - left) / per_second)
        self._buckets[caller.tenant] = left - 1, now


class Places:
    """Counts the work that is waiting or running, for each tenant and in all."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._held: Counter[str] = Counter()
        self.taken = 0

    def held_by(self, tenant: str) -> int:
        return self._held[tenant]

    @contextmanager
    def hold(self, caller: Caller, count: int) -> Iterator[None]:
        tenant, bound = caller.tenant, min(caller.policy.max_queued, self._capacity)
        if count > bound:  # Trying again would never help.
            raise ApiError(400, f"the request asks for {count:,} replies, past the limit of {bound:,} at a time")
        if self._held[tenant] + count > caller.policy.max_queued:
            message = f"this tenant is at its limit of {caller.policy.max_queued:,} requests at a time"
            raise ApiError(429, message, code="queue_full", retry_after=1)
        if self.taken + count > self._capacity:
            raise ApiError(503, "the server is overloaded", code="overloaded", retry_after=1)
        self._held[tenant] += count
        self.taken += count
        try:
            yield
        finally:
            self.taken -= count
            self._held[tenant] -= count
            if not self._held[tenant]:
                del self._held[tenant]
