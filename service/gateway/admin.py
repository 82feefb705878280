"""The gateway's admin routes: the state of the replicas, and each tenant's rollout mode."""

import asyncio

from aiohttp import web
from pydantic import BaseModel, Field

from service.gateway.backends.probe import Isolation
from service.gateway.backends.replica import PROBING, Replica
from service.gateway.context import GATEWAY
from service.gateway.control import ControlPlane
from service.http.body import json_response, read_json, validated
from service.http.openapi import RouteTable
from service.http.state import CALLER, STATE
from service.protocol.errors import ApiError
from service.protocol.request import Json
from service.tenancy.modes import Mode, Modes

routes = RouteTable()


class ModeChange(BaseModel, extra="forbid"):  # Or a misspelt field would switch the default.
    """A new rollout mode for one tenant, or for the default."""

    tenant: str | None = Field(None, description="Without it, the default for all tenants that have no mode.")
    mode: Mode | None = Field(description="Null makes a tenant follow the default again.")


class ModeTable(BaseModel):
    """The default rollout mode, and the tenants that have their own."""

    default: Mode
    tenants: dict[str, Mode]


class ReplicaStatus(BaseModel):
    """What the gateway knows of one backend."""

    url: str
    healthy: bool
    slow: bool
    probing: bool
    problem: str | None
    running: int
    models: dict[str, dict[str, int | None]]
    kv_tokens: int | None
    trust_group: str | None
    isolation: dict[str, Isolation]
    warnings: list[str]


class FleetStatus(BaseModel):
    """Every backend, and the warm-up state of each model on each."""

    data: list[ReplicaStatus]
    warming: list[Json]


@routes.add("GET /admin/fleet", FleetStatus)
async def fleet(request: web.Request) -> web.Response:
    """What is known of each backend (admin)."""
    request[CALLER].require_admin("see the fleet")
    return web.json_response(text=await request.app[STATE].report(request.app, fleet_status))


@routes.add("GET /admin/modes", ModeTable)
async def list_modes(request: web.Request) -> web.Response:
    """Tenants' modes (admin)."""
    request[CALLER].require_admin("see tenants' modes")
    return json_response(await asyncio.to_thread(_table, request.app[GATEWAY].tenants.modes))


@routes.add("PUT /admin/modes", ModeTable, body=ModeChange)
async def set_mode(request: web.Request) -> web.Response:
    """Switch a tenant's mode, or the default (admin)."""
    gateway, caller = request.app[GATEWAY], request[CALLER]
    caller.require_admin("switch tenants' modes")
    change = validated(ModeChange, await read_json(request))
    if change.tenant and not await asyncio.to_thread(gateway.state.authenticator.could_call, change.tenant):
        raise ApiError(404, "there is no tenant of that name", param="tenant", code="tenant_not_found")
    await asyncio.to_thread(gateway.tenants.modes.set, change.tenant, change.mode, caller.actor)
    return json_response(await asyncio.to_thread(_table, gateway.tenants.modes))


async def fleet_status(app: web.Application) -> str:
    gateway = app[GATEWAY]
    assert isinstance(gateway, ControlPlane)
    return FleetStatus(data=list(map(_status, gateway.replicas)), warming=gateway.warmer.status()).model_dump_json()


def _table(modes: Modes) -> ModeTable:
    return ModeTable(default=modes.of(None), tenants=modes.own())


def _status(replica: Replica) -> ReplicaStatus:
    return ReplicaStatus(
        url=replica.url,
        healthy=replica.healthy,
        slow=replica.is_slow,
        probing=replica.problem == PROBING,
        problem=replica.problem,
        running=replica.running,
        models={name: {"context": replica.context(name), "limit": replica.limit(name)} for name in replica.info.models},
        kv_tokens=replica.kv_tokens,
        trust_group=replica.settings.trust_group,
        isolation={endpoint.path: isolation for endpoint, isolation in replica.isolation.items()},
        warnings=list(replica.warnings()) if replica.isolation else [],
    )
