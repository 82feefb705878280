"""The operator's routes: liveness and readiness probes, metrics and the admin page."""

import asyncio
import heapq
import re
from base64 import b64encode
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import sha256
from importlib import resources

import orjson
from aiohttp import web
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from pydantic import BaseModel

from dedup.vocabulary import COMMIT_SECONDS, ChunkTable
from service.http.body import json_response
from service.http.openapi import RouteTable
from service.http.routes.chunks import ChunkSummary
from service.http.state import CALLER, STATE, ServerState
from service.protocol.request import Json

TOP_CHUNKS = 20

routes = RouteTable()
_PAGE = resources.files("service.http").joinpath("admin.html").read_text(encoding="utf-8")
_SCRIPT_HASH = b64encode(sha256(re.findall(r"<script>(.*)</script>", _PAGE, re.DOTALL)[0].encode()).digest()).decode()
_PAGE_POLICY = (
    f"default-src 'none'; script-src 'sha256-{_SCRIPT_HASH}'; style-src 'unsafe-inline'; connect-src 'self'; "
    "img-src data:; form-action 'none'; frame-ancestors 'none'"
)


class ProbeStatus(BaseModel):
    """The answer to a liveness or readiness probe."""

    status: str


class TopChunk(ChunkSummary):
    """A chunk, with the prompt tokens that have matched it since the server started."""

    matched_tokens: int


class AdminStats(BaseModel):
    """The figures on the admin page."""

    model: str
    queued: int
    totals: dict[str, int]
    memory: Json | None
    blend: Json | None
    tenants: list[Json]
    chunk_count: int
    top_chunks: list[TopChunk]


@dataclass
class _Snapshot(Collector):
    metrics: list[Metric]

    def collect(self) -> list[Metric]:
        return self.metrics


@routes.add("GET /health", ProbeStatus, needs_key=False)
async def health(request: web.Request) -> web.Response:
    """It is alive; 503 once its GPU has failed."""
    request.app[STATE].backend.require_alive()
    return json_response(ProbeStatus(status="ok"))


@routes.add("GET /ready", ProbeStatus, needs_key=False)
async def ready(request: web.Request) -> web.Response:
    """It takes requests; 503 while it drains."""
    state = request.app[STATE]
    await state.authenticator.key_ring(COMMIT_SECONDS)
    await state.require_ready()
    state.backend.require_alive()
    return json_response(ProbeStatus(status="ready"))


@routes.add("GET /metrics", str, media_type="text/plain")
async def metrics(request: web.Request) -> web.Response:
    """Prometheus metrics (admin).

    Even a total would tell one tenant what the others did, so only the admin sees anything that varies with traffic.
    """
    state, caller = request.app[STATE], request.get(CALLER)
    text = await state.report(request.app, admin_metrics) if caller and caller.is_admin else _exposition([])
    return web.Response(text=text, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})


@routes.add("GET /admin", str, media_type="text/html", needs_key=False)
async def page(request: web.Request) -> web.Response:
    """The admin page."""
    return web.Response(text=_PAGE, content_type="text/html", headers={"Content-Security-Policy": _PAGE_POLICY})


@routes.add("GET /admin/stats", AdminStats)
async def stats(request: web.Request) -> web.Response:
    """The admin page's figures (admin). Their form may change."""
    request[CALLER].require_admin("see these figures")
    text = await request.app[STATE].report(request.app, admin_stats)
    return web.json_response(text=text, headers={"Cache-Control": "no-store"})


async def admin_metrics(app: web.Application) -> str:
    state = app[STATE]

    def collect() -> str:
        return _exposition([*state.metrics.registry.collect(), *_admission_metrics(state), *state.backend.kv_metrics()])

    return await asyncio.to_thread(collect)


async def admin_stats(app: web.Application) -> str:
    figures = await asyncio.to_thread(_stats, app[STATE], dict(app[STATE].metrics.chunk_tokens))
    return orjson.dumps(figures, default=dict).decode()


def _exposition(families: list[Metric]) -> str:
    up = GaugeMetricFamily("dedup_up", "1. The other metrics need the admin key.", 1)
    return generate_latest(_Snapshot([up, *families])).decode()


def _admission_metrics(state: ServerState) -> Iterator[Metric]:
    held = state.footprint()
    yield GaugeMetricFamily("dedup_queued", "Requests that are waiting or running.", state.places.taken)
    yield GaugeMetricFamily("dedup_bytes_in_flight", "Bodies and unsent responses.", held.bytes_in_flight)
    yield GaugeMetricFamily("dedup_tenants", "Tenants with state in host memory.", held.tenants)
    yield GaugeMetricFamily("dedup_tenant_memory_bytes", "An estimate of that state's size.", held.tenant_bytes)
    yield CounterMetricFamily("dedup_tenant_evictions", "Tenants evicted from host memory.", held.evictions)


def _stats(state: ServerState, matched: dict[str, int]) -> AdminStats:
    tenants, pinned = state.metrics.by_tenant(), state.backend.pinned_chunks()
    memory, cached = state.backend.kv_stats()
    table = ChunkTable(state.vocabulary.database)
    ids = table.ids_newest_first()
    top = heapq.nlargest(TOP_CHUNKS, ids, key=lambda chunk_id: (matched.get(chunk_id, 0), chunk_id in pinned))
    return AdminStats(
        model=", ".join(state.backend.models()),
        queued=state.places.taken,
        totals=dict(state.metrics.totals),
        memory=memory,
        blend=state.backend.blend_stats(),
        tenants=[{"name": name, **row, "kv_tokens": cached.get(name, 0)} for name, row in tenants.items()],
        chunk_count=len(ids),
        top_chunks=[TopChunk.of(c, pinned, matched_tokens=matched.get(c.id, 0)) for c in table.get_many(top)],
    )
