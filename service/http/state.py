"""The objects that all handlers share."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial

from aiohttp import web

from dedup import Planner, Vocabulary
from dedup.per_tenant import TenantRegistry
from dedup.requests.chat import Chat
from dedup.requests.reader import Api
from dedup.text.loading import TokenizerSource
from dedup.text.repository import without_revision
from dedup.vocabulary import follow_shared_listing
from service.config.settings import Settings
from service.http.authentication import Authenticator
from service.http.backend import Backend
from service.http.body import INLINE_BYTES
from service.http.drain import Drain
from service.http.metrics import Metrics
from service.http.nominating import NominationLoop
from service.http.tracing.tracer import RequestTracer
from service.http.workers import Workers
from service.nominations.intake import Intake, Preamble
from service.nominations.nominator import Nominator
from service.nominations.table import Nominee
from service.protocol.errors import ApiError
from service.protocol.request import Json
from service.savings.ledger import Ledger, ReplyReuse
from service.tenancy.admission import BytesInFlight, Places, RateLimits
from service.tenancy.caller import Caller
from service.tenancy.follower import FileFollower
from service.tenancy.memory import TenantMemory
from service.tenancy.retention import Retention

Report = Callable[[web.Application], Awaitable[str]]  # Writes a document about the whole server, for its admin.


@dataclass(frozen=True)
class Footprint:
    """The host memory that requests and tenants take."""

    bytes_in_flight: int
    tenants: int
    tenant_bytes: int
    evictions: int


class ServerState:
    """One server's settings, vocabulary, admission control and backend. No field changes after construction.

    In a gateway of several processes, the coroutines and the methods that count or queue are overridden to reach
    all of them.
    """

    def __init__(
        self,
        settings: Settings,
        rates: RateLimits,
        make_backend: "Callable[[ServerState], Backend]",
        metrics: Metrics | None = None,
    ) -> None:
        self.settings = settings
        self.rates = rates
        self.authenticator = Authenticator(settings)
        self.vocabulary = Vocabulary(settings.db)
        self.metrics = metrics or Metrics()
        self.workers = Workers()
        self.file_workers = Workers()  # For work that may wait for the file's lock, and so must hold no plan's thread.
        self.follower = FileFollower(self.vocabulary, self._refresh)
        self.drain = Drain()
        self.readiness_checks: list[Callable[[], None]] = []  # Each may raise `ApiError`.
        self.places = Places(settings.max_queued)
        self.bytes_in_flight = BytesInFlight(settings.max_bytes_in_flight)
        self.retention = Retention(self._forget, self.places)
        self.tenants = TenantRegistry()  # Per-tenant state that belongs to the event loop's thread.
        self.memory = TenantMemory(settings.tenant_memory_bytes, self._host_bytes, self._has_reserve, self._evict)
        self.shared_listing = follow_shared_listing(self.vocabulary.database)
        self.savings = Ledger(self.tenants, lambda place: self.backend.shared_token_bytes(place))
        self.tracer = RequestTracer(settings, self.metrics)
        self._intake = Intake(settings, self.tenants)
        nominator = Nominator(settings, self.vocabulary, self.follower.change)
        self.nominating = NominationLoop(nominator, self._reader_of, self.metrics.take_openings_used)
        self.backend = make_backend(self)

    def load_planner(self, tokenizer: TokenizerSource | None) -> dict[str, Planner]:
        """The `planners` of a backend that serves the one model that the settings name."""
        model = self.settings.tokenizer or self.settings.model
        return {without_revision(model): Planner(self.vocabulary, model if tokenizer is None else tokenizer)}

    def planner_for(self, model: object) -> Planner:
        """The planner of the model that a request names. While all models share one planner, any name is accepted."""
        for name in self.settings.models_meant_by(model):
            if name in self.backend.planners:
                return self.backend.planners[name]
        if len(distinct := self._distinct_planners()) == 1:
            return distinct[0]
        if not distinct:
            raise ApiError(503, "no backend's tokenizer is loaded", code="no_tokenizer", retry_after=5)
        raise ApiError(400, "model must name one of the models that /v1/models lists", param="model")

    @contextmanager
    def admit(self, caller: Caller, count: int = 1) -> Iterator[None]:
        """Hold `count` places in the queue around work on a prompt. Raises `ApiError` if the queue is full."""
        with self.places.hold(caller, count), self.retention.keeping(caller.tenant, caller.policy.retention_seconds):
            yield

    @asynccontextmanager
    async def admitted(self, caller: Caller, count: int = 1) -> AsyncIterator[None]:
        """The same, for the routes that a worker serves, where it has to ask for the places."""
        with self.admit(caller, count):
            yield

    async def require_ready(self) -> None:
        """Raise `ApiError` if traffic should go to another server for now."""
        for check in (*self.readiness_checks, self.backend.require_ready, self.drain.require_open):
            check()

    async def report(self, app: web.Application, write: Report) -> str:
        return await write(app)

    def count_reuse(self, reuse: ReplyReuse) -> None:
        self.metrics.record_sources(reuse.tenant, self.savings.add(reuse))

    async def observe(self, caller: Caller, body: Json, api: Api | None, body_bytes: int) -> None:
        """Show a request to the search for shared openings, if its tenant takes part. It does not wait for that."""
        if self._intake.wants(caller, body):
            cut = partial(Preamble.of, caller.tenant, body, api)
            preamble = cut() if body_bytes <= INLINE_BYTES else await self.workers.run(caller.tenant, cut)
            if preamble and self._intake.admits(preamble):
                self.queue_preamble(preamble)

    def queue_preamble(self, preamble: Preamble) -> None:
        self.nominating.put(preamble)

    async def finish_observing(self) -> None:
        await self.nominating.drain()

    def nominees(self) -> dict[str, Nominee]:
        """Blocks."""
        return self.nominating.nominator.nominees.get_or_last()

    def footprint(self) -> Footprint:
        return Footprint(self.bytes_in_flight.taken, len(self.memory), self.memory.size, self.memory.evictions)

    async def erase_cached(self, tenant: str) -> bool:
        """Drop all that is in memory for the tenant, and return whether all of it could be deleted."""
        is_erased = await self.retention.erase(tenant)
        await self.nominating.erase(tenant)
        return is_erased

    async def release_chunks(self, tenant: str, removed: Iterable[str]) -> None:
        """Free the memory of removed chunks now. Planners and the engine would otherwise wait for a request."""
        for chunk_id in removed:
            self.metrics.chunk_tokens.pop(chunk_id, None)
            self.savings.drop_chunk(chunk_id)
        for planner in self._distinct_planners():
            await self.workers.run(tenant, partial(planner.refresh, tenant))
        await self.workers.run(tenant, self.backend.refresh)

    async def close(self) -> None:
        await self.memory.settled()
        await self.retention.close()
        await self.workers.close()
        await self.file_workers.close()
        for part in (self.nominating, self.follower, self.tracer):
            await asyncio.to_thread(part.close)
        self.authenticator.close()
        self.vocabulary.close()

    def _refresh(self) -> None:
        self.authenticator.refresh()
        for planner in self._distinct_planners():
            planner.catalog.listing()
        if self.settings.nominates:
            self._intake.follow(self.nominating.nominator.nominees.get())
        self.backend.refresh()

    def _reader_of(self, preamble: Preamble) -> tuple[Planner, Callable[[Json], Chat]]:
        policy = self.settings.policy(preamble.tenant)
        planner = self.planner_for(preamble.body.get("model"))
        return planner, lambda body: self.backend.read_chat(body, preamble.api, policy, keep_tool_order=True)

    def _distinct_planners(self) -> list[Planner]:
        return list(dict.fromkeys(list(self.backend.planners.values())))  # Copied first: worker threads call this too.

    def _host_bytes(self, tenant: str) -> int:
        planned = sum(planner.tenants.host_bytes(tenant) for planner in self._distinct_planners())
        return planned + self.tenants.host_bytes(tenant) + self.backend.host_bytes(tenant)

    def _has_reserve(self, tenant: str) -> bool:
        """A default reserve counts only once a backend has granted it, or every new name would be kept for ever."""
        named = self.settings.tenants.get(tenant)
        return bool(named and named.reserved_tokens) or self.backend.has_reserve(tenant)

    async def _evict(self, tenant: str) -> None:
        await self.backend.evict(tenant)
        await self.retention.evict(tenant)
        self.metrics.forget(tenant)

    async def _forget(self, tenant: str) -> bool:
        self.tenants.forget(tenant)
        for planner in self._distinct_planners():
            await asyncio.to_thread(planner.forget, tenant)
        return await self.backend.forget(tenant)


STATE = web.AppKey("state", ServerState)
CALLER = web.RequestKey("caller", Caller)
ARRANGED = web.RequestKey("arranged", dict)  # How much of the request was moved, if arranging is on.
