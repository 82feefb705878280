"""The workers as the supervisor's state sees them: it tells them all, and adds up what they have counted."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from aiohttp import web
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from pydantic import TypeAdapter

from dedup.text.loading import TokenizerSource, describe, from_description
from service.config.settings import Settings
from service.gateway.backend import GatewayBackend
from service.gateway.control import ControlPlane
from service.gateway.planners import PlannerLoader
from service.http.state import Footprint, Report, ServerState
from service.processes.child import Child
from service.processes.link import LinkClosedError
from service.processes.messages import Counts, FleetUpdate, PollAnswer, ReplicaView
from service.protocol.request import Json
from service.tenancy.admission import RateLimits

REPORT_SECONDS = 2  # How long a report waits for a worker's latest counts.
_POLL_ANSWER = TypeAdapter(PollAnswer)


class DescribingLoader(PlannerLoader):
    """A loader that keeps each tokenizer as plain data too. Loading one by name takes a process that imports torch."""

    def __init__(self, state: ServerState) -> None:
        super().__init__(state.vocabulary, None)
        self.descriptions: dict[str, Json] = {}

    def open_tokenizer(self, source: str) -> TokenizerSource:
        self.descriptions[source] = describe(source)
        return from_description(self.descriptions[source])


class SupervisorState(ServerState, Collector):
    """The state of the whole gateway. `children` are the running workers, by their number."""

    gateway: ControlPlane  # Once the application has started.

    def __init__(self, settings: Settings, rates: RateLimits, workers: int) -> None:
        super().__init__(settings, rates, lambda _: GatewayBackend(self, self._make_gateway))
        self.children: dict[int, Child] = {}
        self._count = workers
        self._loader = DescribingLoader(self)
        self._told = FleetUpdate({}, {}, {})
        self._reports: dict[Child, PollAnswer] = {}  # The latest of each.
        self._polls: set[asyncio.Task[None]] = set()
        self._evictions_of_ended = 0
        self.metrics.counter("worker_restarts", "Workers that ended or hung, and were replaced.")
        self.metrics.registry.register(self)

    async def join(self, number: int, child: Child) -> None:
        """Wait until a new worker knows the fleet. Raises `LinkClosedError` if it ends first."""
        self.publish()
        self.children[number] = child
        await child.link.call("update", self._told)
        child.is_ready = True

    def leave(self, number: int) -> None:
        child = self.children.pop(number)
        if report := self._reports.pop(child, None):
            self._evictions_of_ended += report.footprint.evictions

    def ready(self) -> list[Child]:
        return [child for child in list(self.children.values()) if child.is_ready]

    def publish(self) -> None:
        """Tell the workers what has changed about the replicas and their tokenizers."""
        sources, views = self._loader.sources(), {r.url: ReplicaView.of(r) for r in self.gateway.replicas}
        now = FleetUpdate(views, sources, {source: self._loader.descriptions[source] for source in sources.values()})
        news = list(map(_changed, vars(self._told).values(), vars(now).values()))
        self._told = now
        for child in self.children.values() if any(news) else ():
            child.link.notify("update", FleetUpdate(*news))

    async def ask_all(self, handler: str, *arguments: object) -> list[Any]:
        """The answers of the workers that outlive the call. One that is starting holds nothing, and isn't asked."""

        async def ask(child: Child) -> list[Any]:
            with suppress(LinkClosedError):
                return [await child.link.call(handler, *arguments)]
            return []

        return [answer for answers in await asyncio.gather(*map(ask, self.ready())) for answer in answers]

    def poll(self, child: Child) -> asyncio.Task[None]:
        """Take in what a worker has counted. The task must not be cancelled, or those counts would be lost."""
        self._polls.add(task := asyncio.create_task(self._poll(child)))
        task.add_done_callback(self._polls.discard)
        return task

    async def report(self, app: web.Application, write: Report) -> str:
        if polls := [self.poll(child) for child in self.ready() if not child.missed_polls]:
            await asyncio.wait(polls, timeout=REPORT_SECONDS)
        return await write(app)

    async def erase_cached(self, tenant: str) -> bool:
        return all([await super().erase_cached(tenant), *await self.ask_all("erase_cached", tenant)])

    async def release_chunks(self, tenant: str, removed: Iterable[str]) -> None:
        await self.ask_all("release_chunks", tenant, chunk_ids := list(removed))
        await super().release_chunks(tenant, chunk_ids)

    def footprint(self) -> Footprint:
        """The tenants are counted here, since each may have state in several workers."""
        parts = [report.footprint for report in list(self._reports.values())]
        return replace(
            super().footprint(),
            bytes_in_flight=sum(part.bytes_in_flight for part in parts),
            tenant_bytes=sum(part.tenant_bytes for part in parts),
            evictions=self._evictions_of_ended + sum(part.evictions for part in parts),
        )

    def collect(self) -> Iterator[Metric]:
        up = GaugeMetricFamily("dedup_worker_up", "1 while it takes connections.", labels=["worker"])
        cpu = CounterMetricFamily("dedup_worker_cpu_seconds", "Its CPU time since it started.", labels=["worker"])
        for number in range(self._count):
            child = self.children.get(number)
            up.add_metric([str(number)], bool(child and child.is_ready and not child.missed_polls))
            if child and (report := self._reports.get(child)):
                cpu.add_metric([str(number)], report.cpu_seconds)
        yield from (up, cpu)

    def _make_gateway(self) -> ControlPlane:
        self.gateway = ControlPlane(self, self._loader, self._count, self.publish)
        return self.gateway

    async def _poll(self, child: Child) -> None:
        with suppress(LinkClosedError):
            report = _POLL_ANSWER.validate_python(await child.link.call("poll"))
            if child in self.children.values():
                self._reports[child] = replace(report, counts=Counts())
            for url, heard_at in report.heard_at.items():
                client = self.gateway.by_url[url].client
                client.heard_at = max(client.heard_at, heard_at)
            await self._add(report.counts)

    async def _add(self, counts: Counts) -> None:
        tenants = set()
        for name, labels, amount in counts.added:
            self.metrics.add(name, *labels, amount=amount)
            if self.metrics.is_by_tenant(name):
                tenants.add(labels[0])
        for seconds in counts.first_token_seconds:
            self.metrics.time_first_token(seconds)
        self.metrics.chunk_tokens.update(counts.chunk_tokens)
        self.metrics.openings_used.update(counts.openings_used)
        for reuse in counts.reuses:
            self.count_reuse(reuse)
        for tenant in tenants:
            async with self.memory.using(tenant):  # Its series now count against `tenant_memory_bytes`.
                pass


def _changed(was: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in now.items() if key not in was or (was[key] is not value and was[key] != value)}
