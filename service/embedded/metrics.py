"""The embedded engine's statistics, as Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily

from gpu import Engine


def engine_metrics(engine: Engine) -> Iterator[Metric]:
    pool = engine.stats()
    slots = GaugeMetricFamily("dedup_kv_tokens", "The pool's slots.", labels=["state"])
    for name, count in (("free", pool.free_tokens), ("cached", pool.cached_tokens), ("in_use", pool.in_use_tokens)):
        slots.add_metric([name], count)
    own = GaugeMetricFamily("dedup_tenant_kv_tokens", "The size of a tenant's cache.", labels=["tenant"])
    for tenant, count in engine.tenant_tokens().items():
        own.add_metric([tenant], count)
    yield from (slots, own)
    yield GaugeMetricFamily("dedup_kv_bytes", "The part of the pool that holds something.", pool.kv_bytes)
    yield GaugeMetricFamily("dedup_merged_tokens", "The slots that merging saves.", pool.merged_tokens)
    yield CounterMetricFamily("dedup_built_tokens", "Computed to build published chunks.", pool.built_tokens)
    yield CounterMetricFamily("dedup_preemptions", "Running requests that had to wait again.", pool.preemptions)
    yield GaugeMetricFamily("dedup_swapped_tokens", "Preempted requests' KV in host memory.", pool.swapped_tokens)
    yield GaugeMetricFamily("dedup_host_tokens", "In host memory, behind the pool.", pool.host_tokens)
    yield GaugeMetricFamily("dedup_disk_bytes", "The blocks on disk.", pool.disk_bytes)
    yield CounterMetricFamily("dedup_disk_dropped_tokens", "Pushed out or not written.", pool.disk_dropped_tokens)
    yield CounterMetricFamily("dedup_loaded_tokens", "From host memory, disk or the fleet.", pool.loaded_tokens)
    prefetched = CounterMetricFamily("dedup_prefetched_tokens", "Fetched on a prediction.", labels=["outcome"])
    prefetched.add_metric(["useful"], pool.useful_prefetched_tokens)
    prefetched.add_metric(["wasted"], pool.wasted_prefetched_tokens)
    yield prefetched
    yield from _blend_metrics(engine)


def _blend_metrics(engine: Engine) -> Iterator[Metric]:
    yield GaugeMetricFamily("dedup_blend_calibrated", "1 if the model has a calibration.", engine.is_calibrated)
    measured = SummaryMetricFamily("dedup_blend_measured_kl", "From a full prefill, in spot checks.", labels=["tenant"])
    held_to = GaugeMetricFamily("dedup_blend_tolerance", "After tightening. 0 means exact.", labels=["tenant"])
    for tenant, (checks, total_kl, tolerance) in engine.spot_checks().items():
        measured.add_metric([tenant], checks, total_kl)
        held_to.add_metric([tenant], tolerance)
    yield from (measured, held_to)
