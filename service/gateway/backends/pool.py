"""Health checks of the backends."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import aiohttp

from service.config.settings import Settings
from service.gateway.backends.client import (
    NETWORK_ERRORS,
    BackendClient,
    Connections,
    OversizedReplyError,
    is_unreachable,
    never_connected,
)
from service.gateway.backends.info import BackendInfo, UnhealthyError, fetch_info
from service.gateway.backends.probe import Isolation, ProbeResult, probe
from service.gateway.backends.replica import PROBING, UNCHECKED, Replica
from service.gateway.endpoints import ENDPOINTS, Endpoint

INFO_SECONDS = 5  # It doubles with each check that is late, up to `backend_dead_seconds`.
PROBE_SECONDS = 120  # For one route. A busy engine queues the probes like any request.
REPROBE_SECONDS = 30  # Until a route that the probe left closed is tried again. It doubles each time.
MAX_REPROBE_SECONDS = 3600
_MAX_FAILURES = 2  # One check may be late, or meet a connection that has just been closed.
_BELIEFS: dict[str, Isolation] = {"trusted": "salted", "uncached": "uncached"}  # By the setting `salts`.
_log = logging.getLogger(__name__)


class Suspicion(NamedTuple):
    """What a request's failure says about its replica."""

    problem: str | None = None  # Why it is down, if that is certain.
    is_late: bool = False

    @classmethod
    def of(cls, error: BaseException | None) -> Self:
        """Only a refused connection proves a replica down, since one tenant's request could cause any other failure."""
        return cls(_cause(error)) if error and is_unreachable(error) else cls(None, never_connected(error))


def replicas_of(settings: Settings, connections: Connections) -> list[Replica]:
    """A record for each backend, not yet checked. What its own settings leave out, the server's fill in."""
    given, replicas = settings.model_dump(include={"tokenizer", "kv_tokens"}, exclude_unset=True), []
    for backend in settings.backends:
        own = backend.model_copy(update={name: getattr(backend, name) or value for name, value in given.items()})
        replicas.append(Replica(own, BackendClient(connections, backend.url, backend.key or settings.backend_key)))
    return replicas


@dataclass
class _Checks:
    """How one replica's latest checks went, and when the next are due."""

    seconds: float  # The time limit of the next check.
    late: int = 0  # Checks in a row that timed out, with no other sign of life.
    broken: int = 0  # Checks in a row whose connection broke.
    probed_at: float = 0
    reprobe_seconds: float = 0
    unproven: BackendInfo | None = None  # The process whose probe has begun, and has not reached its end.


class ReplicaPool:
    """All replicas, each with a task that checks its health.

    A replica takes requests only once its cache isolation has been probed, and is probed again whenever it may have
    restarted. `prepare` is awaited before a replica serves a new model. `on_change` is called at each change of health,
    with whether the replica has restarted.

    Lateness makes a replica slow, not unhealthy: a busy engine is late, and so is any when this process stalls.
    It is taken for dead only after `backend_dead_seconds` without a byte from it, on any connection.
    """

    def __init__(
        self,
        settings: Settings,
        replicas: list[Replica],
        prepare: Callable[[Replica, BackendInfo], Awaitable[None]],
        on_change: Callable[[Replica, bool], None],
    ) -> None:
        self._seconds, self._prepare, self._on_change = settings.health_seconds, prepare, on_change
        self._dead_seconds = settings.backend_dead_seconds
        self.replicas = replicas
        self._checks = {replica: _Checks(INFO_SECONDS) for replica in self.replicas}
        self._watchers: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        """Check every replica once, and then keep checking. One that is not up yet joins when it is."""
        await asyncio.gather(*map(self.check, self.replicas))
        self._watchers = [asyncio.create_task(self._watch(replica)) for replica in self.replicas]

    async def close(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        await asyncio.gather(*self._watchers, return_exceptions=True)

    def suspect(self, replica: Replica, suspicion: Suspicion) -> None:
        """Check a replica now, because a request failed there."""
        if suspicion.problem:
            self._mark_unhealthy(replica, suspicion.problem)
        elif suspicion.is_late:
            self._mark_slow(replica)
        replica.suspected.set()

    async def check(self, replica: Replica) -> None:
        checks, started = self._checks[replica], time.monotonic()
        try:
            async with asyncio.timeout(checks.seconds):
                info = await fetch_info(replica.client, replica.info if replica.healthy else BackendInfo({}))
            replica.client.heard()
            replica.is_slow, checks.late, checks.broken = False, 0, 0
            checks.seconds = max(INFO_SECONDS, min(2 * (time.monotonic() - started), self._dead_seconds))
            await self._mark_healthy(replica, info)
        except (*NETWORK_ERRORS, UnhealthyError) as error:
            if self._proves_dead(replica, error, started) or not replica.healthy:
                self._mark_unhealthy(replica, _cause(error))
        else:
            await self._probe_again(replica)

    def _proves_dead(self, replica: Replica, error: Exception, started: float) -> bool:
        """Count a failed check that began at `started`, and return whether the replica must now be taken out."""
        checks, heard_at = self._checks[replica], replica.client.heard_at
        if isinstance(error, UnhealthyError | OversizedReplyError) or is_unreachable(error):
            return True
        if not (isinstance(error, TimeoutError) or never_connected(error)):
            checks.broken += 1
            return checks.broken >= _MAX_FAILURES
        checks.seconds = max(INFO_SECONDS, min(2 * checks.seconds, self._dead_seconds))
        checks.late = checks.late + 1 if heard_at < started else 0
        if checks.late < _MAX_FAILURES:
            return False
        self._mark_slow(replica)
        return time.monotonic() - heard_at >= self._dead_seconds

    async def _watch(self, replica: Replica) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._seconds):  # In Python 3.11, `wait_for` can swallow a cancellation.
                    await replica.suspected.wait()
            replica.suspected.clear()
            await self.check(replica)

    async def _mark_healthy(self, replica: Replica, info: BackendInfo) -> None:
        known = replica.info
        if info == known and replica.healthy:
            return
        same_process = replace(info, models=known.models) == known and (info.process or replica.healthy)
        restarted = not (same_process and info.models.keys() & known.models.keys())
        if restarted:
            await self._probe_all(replica, info)
        await self._prepare(replica, info)
        if replica.problem not in (None, UNCHECKED):
            _log.warning("%s is %s", replica.url, "back" if known.models else "up")
        replica.info, replica.problem = info, None
        for warning in replica.warnings() if restarted else ():
            _log.warning("%s %s", replica.url, warning)
        self._on_change(replica, restarted)

    async def _probe_all(self, replica: Replica, info: BackendInfo) -> None:
        checks = self._checks[replica]
        # Once a probe of this process has failed, that failure stays its problem through the later tries.
        if replica.healthy or (replica.problem != UNCHECKED and info != checks.unproven):
            self._mark_unhealthy(replica, PROBING)
        checks.unproven = info
        replica.findings = {endpoint: await _probe(replica, info, endpoint) for endpoint in ENDPOINTS.values()}
        checks.unproven, checks.probed_at, checks.reprobe_seconds = None, time.monotonic(), REPROBE_SECONDS

    async def _probe_again(self, replica: Replica) -> None:
        """Give the routes that the probe left closed another chance, with back-off."""
        checks = self._checks[replica]
        if time.monotonic() < checks.probed_at + checks.reprobe_seconds:
            return
        checks.probed_at = time.monotonic()
        checks.reprobe_seconds = min(2 * checks.reprobe_seconds, MAX_REPROBE_SECONDS)
        for endpoint in [endpoint for endpoint, finding in replica.findings.items() if not finding.is_settled]:
            try:
                finding = await _probe(replica, replica.info, endpoint)
            except (*NETWORK_ERRORS, UnhealthyError):  # The next check judges its health.
                return
            if finding.isolation != replica.findings[endpoint].isolation:
                replica.findings[endpoint] = finding
                message = "%s is now found to be %s on %s. The probe saw %s"
                _log.warning(message, replica.url, finding.isolation, endpoint.path, finding.seen)
                self._on_change(replica, False)

    def _mark_slow(self, replica: Replica) -> None:
        if replica.healthy and not replica.is_slow:
            _log.warning("%s is slow to answer, so other replicas are preferred", replica.url)
        replica.is_slow = True

    def _mark_unhealthy(self, replica: Replica, problem: str) -> None:
        if replica.problem != problem:
            _log.warning("%s takes no requests: %s", replica.url, problem)
        was_healthy, replica.problem = replica.healthy, problem
        if was_healthy:
            self._on_change(replica, False)


async def _probe(replica: Replica, info: BackendInfo, endpoint: Endpoint) -> ProbeResult:
    """Probe one route. The operator's word counts only where the probe could see nothing."""
    async with asyncio.timeout(PROBE_SECONDS):
        finding = await probe(replica.client, info, endpoint)
    salts = replica.settings.salts
    if finding.isolation == "unverified" and salts in _BELIEFS:
        return ProbeResult(_BELIEFS[salts], f'{finding.seen}, but its settings say salts = "{salts}"', is_assumed=True)
    return finding


def _cause(error: BaseException) -> str:
    if isinstance(error, UnhealthyError | OversizedReplyError):
        return str(error)
    if isinstance(error, aiohttp.ClientConnectorError):
        return f"it can't be reached ({type(error.os_error).__name__})"
    return "it does not answer in time" if isinstance(error, TimeoutError) else "it breaks its connections"
