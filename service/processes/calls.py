"""What a worker may ask of the supervisor."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from aiohttp import web

from service.gateway.admin import fleet_status
from service.gateway.backends.pool import Suspicion
from service.gateway.control import ControlPlane, LocalPlacement
from service.gateway.routing import PromptKeys
from service.http.routes.dashboard import admin_stats
from service.http.routes.operations import admin_metrics
from service.http.state import STATE
from service.nominations.intake import Preamble
from service.tenancy.caller import Caller

_REPORTS = {write.__name__: write for write in (admin_metrics, admin_stats, fleet_status)}


class SupervisorCalls:
    """Serves one worker. Its tickets are released when it ends, however it does.

    The worker has authenticated its callers, and checked who may see a report.
    """

    def __init__(self, app: web.Application, gateway: ControlPlane) -> None:
        self._app, self._state, self._gateway = app, app[STATE], gateway
        self._places: dict[int, ExitStack] = {}
        self._placements: dict[int, LocalPlacement] = {}

    def all(self) -> list[Callable[..., Any]]:
        own = (self.charge, self.admit, self.place, self.move, self.release, self.suspect, self.report)
        state = self._state
        passed_on = state.require_ready, state.erase_cached, state.release_chunks, state.finish_observing
        return [*own, self.queue_preamble, *passed_on]

    async def charge(self, tenant: str) -> None:
        await self._state.rates.admit(self._caller(tenant))

    def admit(self, ticket: int, tenant: str, count: int) -> None:
        held = ExitStack()
        held.enter_context(self._state.admit(self._caller(tenant), count))
        self._places[ticket] = held

    def place(self, ticket: int, model: str, keys: list[Any], usable: list[str], secret: str) -> tuple[str, ...]:
        self._gateway.tenants.routing_secret = secret.encode()  # The one that the keys were made with.
        self._placements[ticket] = placement = self._gateway.place(model, PromptKeys(*keys), usable)
        return placement.replicas

    def move(self, ticket: int, url: str) -> None:
        self._placements[ticket].move_to(url)

    def release(self, ticket: int) -> None:
        if held := self._places.pop(ticket, None):
            held.close()
        elif placement := self._placements.pop(ticket, None):
            placement.end()

    def suspect(self, url: str, problem: str | None, is_late: bool) -> None:
        self._gateway.suspect(self._gateway.by_url[url], Suspicion(problem, is_late))

    def queue_preamble(self, *fields: Any) -> None:
        self._state.queue_preamble(Preamble(*fields))

    async def report(self, name: str) -> str:
        return await self._state.report(self._app, _REPORTS[name])

    def close(self) -> None:
        for ticket in [*self._placements, *self._places]:
            self.release(ticket)

    def _caller(self, tenant: str) -> Caller:
        return Caller(tenant, False, self._state.settings.policy(tenant))
