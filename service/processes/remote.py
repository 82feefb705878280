"""A worker's stand-ins for what the supervisor keeps: limits, metrics, the replicas' state and the routers."""

import asyncio
import itertools
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

from aiohttp import web

from dedup import Planner
from dedup.text.loading import from_description
from service.config.settings import Settings
from service.gateway.backend import GatewayBackend
from service.gateway.backends.pool import Suspicion
from service.gateway.backends.replica import Replica
from service.gateway.context import GatewayContext, Placement
from service.gateway.routing import PromptKeys
from service.http.metrics import Metrics
from service.http.state import Report, ServerState
from service.nominations.intake import Preamble
from service.processes.link import Link
from service.processes.messages import Counts, FleetUpdate
from service.savings.ledger import ReplyReuse
from service.tenancy.admission import RateLimits
from service.tenancy.caller import Caller


class Tickets:
    """Numbers for what a worker holds at the supervisor: places in the queue, and requests' load on replicas."""

    def __init__(self, link: Link) -> None:
        self._link, self._numbers = link, itertools.count()

    @contextmanager
    def new(self) -> Iterator[int]:
        """The ticket is released even if its call was cancelled, since the supervisor may have granted it."""
        ticket = next(self._numbers)
        try:
            yield ticket
        finally:
            self._link.notify("release", ticket)


class RemoteRateLimits(RateLimits):
    """The supervisor's buckets, or through it those of the shared state."""

    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link

    async def admit(self, caller: Caller) -> None:
        if caller.policy.requests_per_minute is not None:
            await self._link.call("charge", caller.tenant)


class BufferedMetrics(Metrics):
    """Counts until the supervisor takes them, so that no counter falls when a worker ends."""

    def __init__(self) -> None:
        super().__init__()
        self._added: Counter[tuple[str, tuple[str, ...]]] = Counter()
        self._first_token_seconds: list[float] = []
        self.reuses: list[ReplyReuse] = []

    def add(self, name: str, *labels: str, amount: int = 1) -> None:
        self._added[name, labels] += amount

    def time_first_token(self, seconds: float) -> None:
        self._first_token_seconds.append(seconds)

    def take(self) -> Counts:
        added = [(*series, amount) for series, amount in self._added.items()]
        counts = Counts(
            added, self._first_token_seconds, dict(self.chunk_tokens), self.reuses, list(self.take_openings_used())
        )
        self._added, self._first_token_seconds, self.chunk_tokens, self.reuses = Counter(), [], Counter(), []
        return counts


class WorkerState(ServerState):
    """The state of a worker. The methods of `ServerState` itself act on this process alone."""

    metrics: BufferedMetrics

    def __init__(self, settings: Settings, link: Link) -> None:
        self.link, self.tickets = link, Tickets(link)

        def make_backend(_: ServerState) -> GatewayBackend:
            return GatewayBackend(self, lambda: WorkerGateway(self))

        super().__init__(settings, RemoteRateLimits(link), make_backend, BufferedMetrics())

    @asynccontextmanager
    async def admitted(self, caller: Caller, count: int = 1) -> AsyncIterator[None]:
        try:
            with self.tickets.new() as ticket:
                await self.link.call("admit", ticket, caller.tenant, count)
                with self.admit(caller, count):
                    yield
        finally:
            self.link.flush()  # Before the response ends, or the client's next request could find its place still held.

    async def require_ready(self) -> None:
        self.drain.require_open()
        await self.link.call("require_ready")

    async def report(self, app: web.Application, write: Report) -> str:
        return str(await self.link.call("report", write.__name__))

    def count_reuse(self, reuse: ReplyReuse) -> None:
        self.savings.remember(reuse)  # So that this worker plans a request as sent only for a cache's first.
        self.metrics.reuses.append(reuse)

    def queue_preamble(self, preamble: Preamble) -> None:
        self.link.notify("queue_preamble", *preamble)

    async def finish_observing(self) -> None:
        await self.link.call("finish_observing")

    async def erase_cached(self, tenant: str) -> bool:
        return bool(await self.link.call("erase_cached", tenant))

    async def release_chunks(self, tenant: str, removed: Iterable[str]) -> None:
        await self.link.call("release_chunks", tenant, list(removed))


@dataclass
class RemotePlacement:
    """A `Placement` that the supervisor keeps."""

    link: Link
    ticket: int
    replicas: tuple[str, ...]

    def move_to(self, url: str) -> None:
        self.link.notify("move", self.ticket, url)


class WorkerGateway(GatewayContext):
    """A gateway that is told the state of its replicas, and asks for its routes."""

    def __init__(self, state: WorkerState) -> None:
        super().__init__(state)
        self._link, self._tickets = state.link, state.tickets
        self._by_source: dict[str, Planner] = {}
        self._updating = asyncio.Lock()

    async def update(self, update: FleetUpdate) -> None:
        """Updates apply in order, and a model's planner is there before any replica serves it."""
        async with self._updating:
            for source, description in update.tokenizers.items():
                tokenizer = await asyncio.to_thread(from_description, description)
                self._by_source[source] = await asyncio.to_thread(Planner, self.state.vocabulary, tokenizer)
            self.planners.update({model: self._by_source[source] for model, source in update.sources.items()})
            for url, view in update.replicas.items():
                view.apply_to(self.by_url[url])

    def suspect(self, replica: Replica, suspicion: Suspicion) -> None:
        self._link.notify("suspect", replica.url, *suspicion)

    @asynccontextmanager
    async def placing(self, model: str, keys: PromptKeys, usable: Collection[str]) -> AsyncIterator[Placement]:
        with self._tickets.new() as ticket:
            secret = self.tenants.routing_secret.decode()
            replicas = await self._link.call("place", ticket, model, tuple(keys), list(usable), secret)
            yield RemotePlacement(self._link, ticket, tuple(replicas))
