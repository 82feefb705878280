"""Connects one server to the shared state."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from aiohttp import web
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dedup import DedupError, Vocabulary
from service.http.state import STATE, ServerState
from service.protocol.errors import ApiError
from service.sharing.mirror import Mirror
from service.sharing.rates import SharedRateLimits
from service.sharing.sightings import SharedSightings
from service.tenancy.accounts import ADMIN
from service.tenancy.salts import Salts

_RETRY_SECONDS = 1
_log = logging.getLogger(__name__)


class Sidecar(Collector):
    """Keeps one server's file and rate limits in step with all others that have the same `shared_state`."""

    def __init__(self, url: str, db: Path) -> None:
        self._mirror = Mirror(url, db, self._on_change)
        self.rates = SharedRateLimits(url, lambda: self._mirror.failure is None)
        self.sightings = SharedSightings(url)
        self._loop: asyncio.AbstractEventLoop  # Set before the mirror's thread starts.
        self._erased: set[str] = set()
        self._changed = asyncio.Event()

    def catch_up(self, vocabulary: Vocabulary) -> None:
        """Block until the file is current, so that the first request already meets the shared keys and salts."""
        try:
            self._mirror.catch_up()
            if self._mirror.failure is None:
                Salts(vocabulary).for_warm_up()  # Creates the secret, so sidecars that start together agree on it now.
                self._mirror.catch_up()
        except BaseException:
            self._mirror.close()
            raise

    def collect(self) -> Iterator[Metric]:
        mirror = self._mirror
        for name, meaning, value in (
            ("up", "Whether the last exchange with the server worked.", mirror.failure is None),
            ("in_step_timestamp_seconds", "When this sidecar was last in step with it.", mirror.in_step_at or 0),
            ("unsent_rows", "Changes that wait in this sidecar's file.", mirror.unsent),
        ):
            yield GaugeMetricFamily(f"dedup_shared_state_{name}", meaning, value)
        meaning = "Requests whose rate limit this sidecar had to count alone."
        yield CounterMetricFamily("dedup_shared_state_unshared_charges", meaning, self.rates.unshared_charges)

    def require_synced(self) -> None:
        """Fail the readiness probe of a new sidecar that knows no key yet, since it would refuse every caller."""
        if self._mirror.was_blank and self._mirror.in_step_at is None:
            raise ApiError(503, "the shared state has not been read yet", code="shared_state_unread", retry_after=1)

    async def lifespan(self, app: web.Application) -> AsyncIterator[None]:
        self._loop = asyncio.get_running_loop()
        following = asyncio.create_task(self._follow_changes(app[STATE]))
        self._mirror.start()
        yield
        await asyncio.to_thread(self._mirror.close)
        following.cancel()
        await asyncio.wait([following])
        await self.rates.close()
        self.sightings.close()

    def _on_change(self, erased: list[str]) -> None:
        self._loop.call_soon_threadsafe(self._erased.update, erased)
        self._loop.call_soon_threadsafe(self._changed.set)

    async def _follow_changes(self, state: ServerState) -> None:
        while await self._changed.wait():
            self._changed.clear()
            try:
                await self._release_memory(state)
            except DedupError as error:
                _log.error("removed text is still in memory, because %s", error)
                await asyncio.sleep(_RETRY_SECONDS)
                self._changed.set()

    async def _release_memory(self, state: ServerState) -> None:
        """Do in memory what the sidecar that took the request did: forget erased tenants, and free removed chunks."""
        while self._erased:
            tenant = self._erased.pop()
            try:
                await state.erase_cached(tenant)
            except DedupError:
                self._erased.add(tenant)
                raise
        counted = list(state.metrics.chunk_tokens)
        removed = await asyncio.to_thread(lambda: [chunk for chunk in counted if chunk not in state.vocabulary])
        await state.release_chunks(ADMIN, removed)
