"""The gateway's Prometheus metrics. A label is a tenant, a backend's URL or model, or a fixed word."""

import asyncio
from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from service.gateway.backends.replica import Replica
from service.gateway.warmup.warmer import Warmer
from service.http.metrics import Metrics

_GAUGES: dict[str, tuple[str, Callable[[Replica], int | None]]] = {
    "up": ("1 while it takes requests.", lambda replica: int(replica.healthy)),
    "slow": ("1 while it is late in answering.", lambda replica: int(replica.is_slow)),
    "running": ("This sidecar's requests on it.", lambda replica: replica.running),
    "kv_tokens": ("The most KV that a request can have there.", lambda replica: replica.kv_tokens),
}


def declare_counters(metrics: Metrics) -> None:
    metrics.counter("routed", "Requests sent to a backend, by why that one.", "backend", "reason")
    metrics.counter("retries", "Requests that a backend failed before its first byte.", "backend")
    metrics.counter("unplanned", "Requests relayed without the plan that was due.", "cause")
    metrics.counter("would_hit_tokens", "Computed in shadow, but in a published opening.", "tenant")
    metrics.counter("would_hit_arranged_tokens", "The same, once arranged.", "tenant")


class FleetMetrics(Collector):
    """Collects each replica's health and warm-up state."""

    def __init__(self, replicas: list[Replica], warmer: Warmer) -> None:
        self._replicas, self._warmer = replicas, warmer
        self._loop = asyncio.get_running_loop()

    def collect(self) -> Iterator[Metric]:
        for name, (meaning, read) in _GAUGES.items():
            family = GaugeMetricFamily(f"dedup_backend_{name}", meaning, labels=["backend"])
            for replica in self._replicas:
                if (value := read(replica)) is not None:
                    family.add_metric([replica.url], value)
            yield family
        yield from self._warm_up_metrics()

    def _warm_up_metrics(self) -> Iterator[Metric]:
        """Ask the event loop for the warmer's status, since metrics are collected in another thread."""

        async def status() -> list[dict[str, Any]]:
            return self._warmer.status()

        labels = ["backend", "model"]
        built = CounterMetricFamily("dedup_backend_built_tokens", "Computed by warm-ups.", labels=labels)
        chunks = GaugeMetricFamily("dedup_backend_chunks", "Shared chunks, by state.", labels=[*labels, "state"])
        for warm_up in asyncio.run_coroutine_threadsafe(status(), self._loop).result():
            built.add_metric([warm_up["url"], warm_up["model"]], warm_up["built_tokens"])
            for state, count in warm_up["chunks"].items():
                chunks.add_metric([warm_up["url"], warm_up["model"], state], count)
        yield from (built, chunks)
