"""The operator's routes: liveness and readiness probes, and metrics."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import dataclass

from aiohttp import web
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from pydantic import BaseModel

from dedup.vocabulary import COMMIT_SECONDS
from service.http.body import json_response
from service.http.openapi import RouteTable
from service.http.problems import REMEDIES, Problem
from service.http.routes.dashboard import find_problems
from service.http.state import CALLER, STATE, ServerState

routes = RouteTable()


class ProbeStatus(BaseModel):
    """The answer to a liveness or readiness probe."""

    status: str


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


async def admin_metrics(app: web.Application) -> str:
    state = app[STATE]
    savings = list(_savings_metrics(state, await find_problems(state)))

    def collect() -> str:
        counted = state.metrics.registry.collect()
        waiting = sum(nominee.is_waiting(time.time()) for nominee in state.nominees().values())
        nominees = GaugeMetricFamily("dedup_nominees", "Openings that wait for approval.", waiting)
        return _exposition([*counted, *savings, nominees, *_admission_metrics(state), *state.backend.kv_metrics()])

    return await asyncio.to_thread(collect)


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


def _savings_metrics(state: ServerState, problems: list[Problem]) -> Iterator[Metric]:
    meaning = "The KV that active tenants would need for copies of their own."
    yield GaugeMetricFamily("dedup_kv_saved_tokens", meaning, state.savings.kv_saved()[0])
    found = GaugeMetricFamily("dedup_problems", "What the admin page lists as wrong.", labels=["kind"])
    for kind in REMEDIES:
        found.add_metric([kind], sum(problem.kind == kind for problem in problems))
    yield found
