"""The gateway's record of one backend, and which tenants may safely use it."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass

from dedup.identity import digest
from service.config.backends import BackendSettings
from service.gateway.backends.client import BackendClient
from service.gateway.backends.info import BackendInfo
from service.gateway.backends.probe import Isolation, ProbeResult
from service.gateway.endpoints import Endpoint, upstream_endpoints

TAG_LENGTH = 8  # Of the digest that names a replica in a stored response's ID.
UNCHECKED, PROBING = "it has not been checked yet", "it has just come up, and is being probed"


@dataclass(frozen=True)
class Trust:
    """Whom a caller may share a cache with."""

    groups: frozenset[str]
    alone: bool  # The server has no keys, and so one tenant.


class Replica:
    """One backend's health, capacity, load and cache isolation."""

    def __init__(self, settings: BackendSettings, client: BackendClient) -> None:
        self.settings = settings
        self.client = client
        self.url = settings.url
        self.tag = digest(url=settings.url)[:TAG_LENGTH]
        self.info = BackendInfo({})
        self.findings: dict[Endpoint, ProbeResult] = {}
        self.problem: str | None = UNCHECKED
        self.is_slow = False  # It is late in answering, so it gets only what no other replica can take.
        self.running = 0
        self.suspected = asyncio.Event()  # Set to have it checked at once.

    @property
    def healthy(self) -> bool:
        return self.problem is None

    @property
    def isolation(self) -> dict[Endpoint, Isolation]:
        return {endpoint: finding.isolation for endpoint, finding in self.findings.items()}

    @property
    def kv_tokens(self) -> int | None:
        return self.settings.kv_tokens or self.info.kv_tokens

    def context(self, model: str) -> int | None:
        return self.info.models[model].context

    def enforced_context(self, model: str) -> int | None:
        """The length at which the backend itself refuses a request or ends a reply. SGLang allows for its KV."""
        reported = self.info.kv_tokens if self.info.is_sglang else None
        kv_tokens = reported and max(reported, self.settings.kv_tokens or 0)  # Only the gateway enforces a lower one.
        return min(filter(None, (self.context(model), kv_tokens)), default=None)

    def limit(self, model: str, quota_tokens: int | None = None) -> int | None:
        """The most tokens that a prompt and its reply may have together, if that is known."""
        return min(filter(None, (self.context(model), self.kv_tokens, quota_tokens)), default=None)

    def admits(self, trust: Trust) -> bool:
        """Whether the caller is in this replica's trust group, if it has one.

        Outsiders are refused even with the cache off, since their prompts would stay in it for the group to hit.
        """
        return self.settings.trust_group is None or self.settings.trust_group in trust.groups

    def endpoint_for(self, endpoint: Endpoint, trust: Trust) -> Endpoint | None:
        """The backend's endpoint that can safely serve this caller's request to `endpoint`, if there is one."""
        safe = (upstream for upstream in upstream_endpoints(endpoint) if self._is_safe(upstream, trust))
        return next(safe, None) if self.admits(trust) else None

    def needs_cache_off(self, upstream: Endpoint, trust: Trust) -> bool:
        return self.findings[upstream].isolation == "uncached" and not self._may_share_cache(trust)

    def ignores_salt_of(self, trust: Trust) -> bool:
        """Whether another salt could reach what it has cached for this caller."""
        return self._may_share_cache(trust) and not set(self.isolation.values()) <= {"salted", "absent"}

    def warnings(self) -> Iterator[str]:
        """What the operator should know about this replica. Each is a sentence without its subject, the URL."""
        for model, served in self.info.models.items():
            if served.context and self.kv_tokens and self.kv_tokens < served.context:
                yield (
                    f"advertises a context of {served.context:,} tokens for {model}, but has KV for "
                    f"{self.kv_tokens:,}: that is the limit"
                )
        if self.kv_tokens is None:
            remedy = "start SGLang with --enable-metrics" if self.info.is_sglang else "set kv_tokens"
            yield f"does not tell its KV capacity: {remedy}, or only its advertised context is enforced"
        if set(self.isolation.values()) == {"absent"}:
            yield "refuses a short request with a cache_salt on every route, so it serves nobody"
        for (warning, seen), paths in self._paths_by_warning().items() if self.settings.trust_group is None else ():
            yield f"{warning.format(', '.join(paths))}. The probe saw {seen}"

    def _paths_by_warning(self) -> dict[tuple[str, str], list[str]]:
        paths: dict[tuple[str, str], list[str]] = {}
        for endpoint, finding in self.findings.items():
            warning = (_ASSUMPTION_WARNINGS if finding.is_assumed else _ISOLATION_WARNINGS).get(finding.isolation)
            if warning:
                paths.setdefault((warning, finding.seen), []).append(endpoint.path)
        return paths

    def _may_share_cache(self, trust: Trust) -> bool:
        return self.admits(trust) and (trust.alone or self.settings.trust_group is not None)

    def _is_safe(self, upstream: Endpoint, trust: Trust) -> bool:
        isolation = self.findings[upstream].isolation if self.findings else "absent"
        return isolation in ("salted", "uncached") or (isolation != "absent" and self._may_share_cache(trust))


_ISOLATION_WARNINGS: dict[Isolation, str] = {
    "uncached": "has no cache that keeps salts apart on {}, so tenants get it with its prompt cache off. "
    "A trust_group would keep the cache",
    "pooled": "shares its cache between salts on {}, so no tenant's request goes there. A trust_group would allow it",
    "unverified": "reports no cache hits on {}, so its salts can't be checked and no tenant's request goes there. "
    'Make it report them, or set a trust_group, or salts = "trusted" if it honours salts, or salts = "uncached" if '
    "it keeps no prefix cache",
}
_ASSUMPTION_WARNINGS: dict[Isolation, str] = {
    "salted": "is assumed to keep salts apart on {}",
    "uncached": "is assumed to keep no prefix cache on {}",
}
