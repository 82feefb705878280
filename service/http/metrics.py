"""The Prometheus metrics that every server has. A label is a tenant, a route or a fixed word, never part of a body."""

import collections
from collections.abc import Iterable, Mapping
from typing import Literal, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector

from dedup import Cord
from dedup.identity import is_history_id
from dedup.planning.opening_use import OpeningUse, cord_matches
from service.protocol.ignored import label_of
from service.protocol.transcript import TokenUsage
from service.savings.ledger import TokenSources

FailureKind = Literal["error", "disconnect"]

_TOTALS = {
    "replies": "Replies that the model finished.",
    "prompt_tokens": "Prompt tokens of those replies.",
    "cached_tokens": "Prompt tokens that were not computed for their request.",
    "own_prefix_tokens": "The part of the cached tokens that an isolated prefix cache would have had too.",
    "shared_opening_tokens": "The part of the cached tokens that came from a shared opening.",
    "arranging_gain_tokens": "The part of the cached tokens that came from one only because of arranging.",
    "blend_gain_tokens": "The part of the cached tokens that blend moved for their request.",
    "moved_tokens": "The part of the cached tokens that is approximate.",
    "computed_tokens": "Prompt tokens put through the model.",
    "generated_tokens": "Tokens generated.",
    "plans": "Prompts planned by /v1/plan or by the gateway.",
    "planned_tokens": "Tokens of those prompts.",
    "matched_tokens": "The part of the planned tokens that lies in a chunk.",
}
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    """One server's Prometheus registry, with its per-tenant token counters."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.chunk_tokens: collections.Counter[str] = collections.Counter()  # Matched, by published chunk.
        self.openings_used: set[str] = set()
        ProcessCollector(registry=registry)
        self.totals = self.zeros()  # Over all tenants, evicted ones included.
        self._counters: dict[str, Counter] = {}
        self._series: dict[tuple[str, tuple[str, ...]], Counter] = {}  # Finding one costs more than adding to it.
        self._by_tenant: set[str] = set()
        for name, meaning in _TOTALS.items():
            self.counter(name, meaning, "tenant")
        self.counter("failures", "Replies that ended early.", "tenant", "kind")
        self.counter("responses", "HTTP responses.", "route", "status")
        self.counter("ignored_fields", "Fields that had no effect.", "field")
        self.counter("arranged_requests", "Requests that arranging changed.", "tenant")
        self._first_token = Histogram(
            "dedup_first_token_seconds", "From a request's arrival.", buckets=_SECONDS, registry=registry
        )

    def counter(self, name: str, meaning: str, *labels: str) -> None:
        """Declare a counter. If its first label is the tenant, `forget` clears it."""
        self._counters[name] = Counter(f"dedup_{name}", meaning, labels, registry=self.registry)
        if labels[:1] == ("tenant",):
            self._by_tenant.add(name)

    def is_by_tenant(self, name: str) -> bool:
        return name in self._by_tenant

    def add(self, name: str, *labels: str, amount: int = 1) -> None:
        if (series := self._series.get((name, labels))) is None:
            counter = self._counters[name]
            series = self._series[name, labels] = counter.labels(*labels) if labels else counter
        series.inc(amount)
        if name in self.totals:
            self.totals[name] += amount

    def time_first_token(self, seconds: float) -> None:
        self._first_token.observe(seconds)

    def forget(self, tenant: str) -> None:
        """Drop an evicted tenant's series. To Prometheus, its return looks like a counter's reset."""
        failures = [("failures", (tenant, kind)) for kind in get_args(FailureKind)]
        for name, labels in [*((name, (tenant,)) for name in self._by_tenant), *failures]:
            if self._series.pop((name, labels), None):
                self._counters[name].remove(*labels)

    def record(self, tenant: str, usage: TokenUsage, generated_tokens: int, first_token_seconds: float | None) -> None:
        """Count one finished reply."""
        self._add(
            tenant,
            replies=1,
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.cached_tokens,
            moved_tokens=usage.moved_tokens,
            computed_tokens=usage.computed_tokens,
            generated_tokens=generated_tokens,
        )
        if first_token_seconds is not None:  # It is unknown for a relayed reply that is not streamed.
            self.time_first_token(first_token_seconds)

    def record_sources(self, tenant: str, sources: TokenSources) -> None:
        self._add(
            tenant,
            own_prefix_tokens=sources.own_prefix,
            shared_opening_tokens=sources.shared_opening,
            arranging_gain_tokens=sources.arranging_gain,
            blend_gain_tokens=sources.blend_gain,
        )

    def record_plan(self, tenant: str, cord: Cord, opening: OpeningUse) -> None:
        self.record_use(opening)
        matches = list(cord_matches(cord))
        self._add(tenant, plans=1, planned_tokens=len(cord.tokens), matched_tokens=sum(count for _, count in matches))
        for chunk, count in matches:
            if not is_history_id(chunk):
                self.chunk_tokens[chunk] += count

    def record_use(self, opening: OpeningUse) -> None:
        if opening.family:
            self.openings_used.add(opening.family)

    def take_openings_used(self) -> set[str]:
        used, self.openings_used = self.openings_used, set()
        return used

    def record_ignored(self, names: Iterable[str]) -> None:
        for name in names:
            self.add("ignored_fields", label_of(name))

    def record_arranged(self, tenant: str, report: Mapping[str, object] | None) -> None:
        if report and any(report.values()):
            self.add("arranged_requests", tenant)

    def failure(self, tenant: str, kind: FailureKind) -> None:
        self.add("failures", tenant, kind)

    def response(self, route: str, status: int) -> None:
        self.add("responses", route, str(status))

    def by_tenant(self) -> Mapping[str, Mapping[str, int]]:
        totals: dict[str, dict[str, int]] = collections.defaultdict(self.zeros)
        for name in _TOTALS:
            for sample in (sample for family in self._counters[name].collect() for sample in family.samples):
                if sample.name.endswith("_total"):
                    totals[sample.labels["tenant"]][name] = int(sample.value)
        return dict(totals)

    @staticmethod
    def zeros() -> dict[str, int]:
        return dict.fromkeys(_TOTALS, 0)

    def _add(self, tenant: str, **amounts: int) -> None:
        for name, amount in amounts.items():
            self.add(name, tenant, amount=amount)
