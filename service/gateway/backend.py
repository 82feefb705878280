"""The `Backend` over other engines."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable

from aiohttp import web

from dedup.requests.chat import Chat
from dedup.requests.reader import Api
from service.config.settings import Policy
from service.gateway import admin, routes
from service.gateway.backends.replica import Trust
from service.gateway.context import GATEWAY, GatewayContext
from service.gateway.control import ControlPlane
from service.gateway.endpoints import CHAT, MESSAGES, RESPONSES
from service.gateway.problems import fleet_problems
from service.gateway.proxy.final import final_body
from service.http.backend import Backend, ChunkCache
from service.http.problems import Problem
from service.http.state import ServerState
from service.protocol.errors import ApiError
from service.protocol.request import Json
from service.savings.caches import Place

_BY_API = {endpoint.api: endpoint for endpoint in (CHAT, MESSAGES, RESPONSES)}
_DELETED = ["its own published chunks", "this sidecar's history of its prompts, tokenised text and routing records"]
_DELETED_ELSEWHERE = ["the same on other sidecars, within two seconds or when they next reach the shared state"]
_UNREACHABLE = [
    "KV that backends cached under its salts, which they keep until they evict it",
    "responses that backends stored, which they keep until they drop them",
]
_STILL_REACHABLE = ["KV on backends that ignore salts, which its trust group can hit until it is evicted"]


class GatewayBackend(Backend):
    """A backend that relays each request to a replica of an OpenAI-compatible engine, under its tenant's salt."""

    routes = (admin.routes, routes.routes)
    _gateway: GatewayContext  # It needs the running event loop, so `lifespan` creates it.

    def __init__(self, state: ServerState, make_gateway: Callable[[], GatewayContext]) -> None:
        self._state, self._make_gateway = state, make_gateway
        self.planners = {}

    async def lifespan(self, app: web.Application) -> AsyncIterator[None]:
        app[GATEWAY] = self._gateway = gateway = self._make_gateway()
        self.planners = gateway.planners
        try:
            await gateway.start()
            yield
        finally:
            await gateway.close()

    def models(self) -> list[str]:
        return self._gateway.models()

    def read_chat(self, body: Json, api: Api, policy: Policy, keep_tool_order: bool = False) -> Chat:
        gateway, models = self._gateway, self.models()
        meant = [name for name in self._state.settings.models_meant_by(body.get("model")) if name in models]
        model, endpoint = next(iter(meant or models), ""), _BY_API.get(api, CHAT)
        reading = gateway.reading(endpoint, model, Trust(frozenset(), self._state.authenticator.keyless))
        chat = reading.chat(final_body(endpoint, body, model, policy, "on", keep_tool_order))
        chat.require_whole()
        return chat

    def require_ready(self) -> None:
        if not any(replica.healthy for replica in self._gateway.replicas):
            raise ApiError(503, "no backend is up", code="no_backend", retry_after=2)

    async def erase_remote(self, tenant: str) -> Json:
        """Rotate the tenant's salt, since no engine offers a way to delete one salt's KV."""
        await asyncio.to_thread(self._gateway.tenants.salts.rotate, tenant)
        _, trust = await self._gateway.look_up(tenant)
        exposed = any(replica.ignores_salt_of(trust) for replica in self._gateway.replicas)
        reachable = _STILL_REACHABLE if exposed else []
        deleted = _DELETED + (_DELETED_ELSEWHERE if self._state.settings.shared_state else [])
        return {"erased": not exposed, "deleted": deleted, "unreachable": _UNREACHABLE, "still_reachable": reachable}

    def refresh(self) -> None:
        self._gateway.tenants.refresh()

    def shared_token_bytes(self, place: Place) -> int | None:
        return self._control.warmer.token_bytes(*place)

    def warm_up_tokens(self) -> int:
        return self._control.warmer.built_tokens

    def problems(self) -> Iterable[Problem]:
        return fleet_problems(self._control)

    @property
    def _control(self) -> ControlPlane:
        assert isinstance(self._gateway, ControlPlane)  # A worker leaves savings and reports to its supervisor.
        return self._gateway

    def chunk_cache(self) -> ChunkCache:
        raise ApiError(400, "this server runs no model, so it holds no KV: it warms its backends by itself")
