"""The objects that the gateway's handlers share."""

import asyncio
import time

from aiohttp import web

from service.gateway.backends.client import Connections
from service.gateway.backends.info import BackendInfo
from service.gateway.backends.pool import ReplicaPool
from service.gateway.backends.replica import Replica, Trust
from service.gateway.budget import ReplyBudget
from service.gateway.endpoints import COMPLETIONS, Endpoint
from service.gateway.metrics import GatewayMetrics
from service.gateway.planners import PlannerLoader
from service.gateway.planning import PlanRunner
from service.gateway.prompts import Reading
from service.gateway.routing import Router
from service.gateway.tenants import TenantContext, TenantContexts
from service.gateway.warmup.warmer import Warmer
from service.http.state import ServerState
from service.protocol.errors import ApiError


class GatewayContext:
    """A running gateway's replicas, routers, planners and warm-ups. It must be created inside the event loop."""

    def __init__(self, state: ServerState, loader: PlannerLoader) -> None:
        self.state = state
        self.started_at = int(time.time())
        self.tenants = TenantContexts(state.settings.db)
        self._connections = Connections(state.settings.backend_idle_seconds, state.settings.backend_dead_seconds)
        self.reply_budget = ReplyBudget(state.settings.reply_buffer_bytes)
        self._loader, self.planners = loader, loader.planners
        self.pool = ReplicaPool(state.settings, self._connections, self._prepare, self._on_change)
        self.warmer = Warmer(self._connections.pooled, state.vocabulary, self.tenants.salts)
        self._warming = asyncio.create_task(self.warmer.run())
        self.metrics = GatewayMetrics(state.metrics, self.pool.replicas, self.warmer)
        self.planning = PlanRunner(state, self.metrics)
        self._routers: dict[str, Router] = {}
        self._routing_secret = b""
        state.tenants.on_forget(self._forget)

    async def close(self) -> None:
        await self.pool.close()
        await self._loader.close()
        await self.planning.close()
        self._warming.cancel()
        await asyncio.gather(self._warming, return_exceptions=True)
        await self._connections.close()
        self.tenants.close()

    def router(self, model: str) -> Router:
        """A model's router. It covers all replicas, since any of them may come to serve the model."""
        if self._routing_secret != self.tenants.routing_secret:
            self._routing_secret, self._routers = self.tenants.routing_secret, {}
        if model not in self._routers:
            urls = [replica.url for replica in self.pool.replicas]
            self._routers[model] = Router(urls, self._routing_secret, alone=not self.state.settings.shared_state)
        return self._routers[model]

    async def look_up(self, name: str) -> tuple[TenantContext, Trust]:
        """A tenant's salts and mode, and whom it may share a cache with."""
        tenant = await self.tenants.of(name)
        return tenant, Trust(tenant.groups, self.state.authenticator.keyless)

    def replicas_for(self, model: str, trust: Trust) -> list[Replica]:
        return [replica for replica in self.pool.replicas if model in replica.info.models and replica.admits(trust)]

    def reading(self, endpoint: Endpoint, model: str, trust: Trust) -> Reading:
        """How the model's replicas read a body. Where they differ, the first that could take the request decides."""
        serving = [replica for replica in self.pool.replicas if model in replica.info.models]
        first = max(serving, key=lambda r: (bool(r.endpoint_for(endpoint, trust)), r.healthy), default=None)
        if first is None:
            return Reading(endpoint)
        return Reading(endpoint, first.info.engine, first.endpoint_for(endpoint, trust) not in (endpoint, None))

    def models_for(self, trust: Trust) -> list[str]:
        return [model for model in self.pool.models() if self.replicas_for(model, trust)]

    def model_named(self, name: object, trust: Trust) -> str:
        """Resolve a request's `model`, which may be an alias, or left out if the caller has only one.

        A model that only another trust group may use looks exactly like one that does not exist.
        """
        for model in self.state.settings.models_meant_by(name):
            if self.replicas_for(model, trust):
                return model
        if name in (None, "") and len(models := self.models_for(trust)) == 1:
            return models[0]
        if not all(replica.info.models for replica in self.pool.replicas):
            raise ApiError(503, "no backend that is up serves this model", code="no_backend", retry_after=2)
        message = "model must name one of the models that /v1/models lists, or be in the setting model_aliases"
        raise ApiError(404, message, param="model", code="model_not_found")

    def _forget(self, tenant: str) -> None:
        self.tenants.forget(tenant)
        for router in self._routers.values():
            router.forget(tenant)

    async def _prepare(self, replica: Replica, info: BackendInfo) -> None:
        await self._loader.prepare(replica, info, self._start_warming)

    def _on_change(self, replica: Replica, restarted: bool) -> None:
        for router in self._routers.values() if restarted else ():
            router.restarted(replica.url)
        self.warmer.unwatch(replica.url)
        if restarted:
            self.warmer.restarted(replica.url)
        self._start_warming()

    def _start_warming(self) -> None:
        """Watch each model that can be warmed and is not watched yet."""
        for replica in self.pool.replicas:
            may_run_connector = not replica.info.is_sglang
            if may_run_connector and replica.healthy and replica.isolation[COMPLETIONS] == "salted":
                for model in replica.info.models.keys() & self.planners.keys():
                    encoder, headers = self.planners[model].encoder, replica.client.credentials
                    self.warmer.watch(replica.url, model, encoder, headers=headers, context=replica.limit(model))


GATEWAY = web.AppKey("gateway", GatewayContext)
