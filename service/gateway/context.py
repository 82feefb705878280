"""The objects that the gateway's handlers share."""

import time
from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from aiohttp import web

from dedup import Planner
from service.gateway.backends.client import Connections
from service.gateway.backends.pool import Suspicion, replicas_of
from service.gateway.backends.replica import Replica, Trust
from service.gateway.budget import ReplyBudget
from service.gateway.endpoints import Endpoint
from service.gateway.metrics import declare_counters
from service.gateway.planning import PlanRunner
from service.gateway.prompts import Reading
from service.gateway.routing import PromptKeys
from service.gateway.tenants import TenantContext, TenantContexts
from service.http.state import ServerState
from service.protocol.errors import ApiError


class Placement(Protocol):
    """Where the router has put a request. It counts as running on the first of `replicas`, until it is moved."""

    replicas: tuple[str, ...]

    def move_to(self, url: str) -> None:
        """Count another attempt, in place of the last."""


class GatewayContext(ABC):
    """What one process needs to relay requests. It must be created inside the event loop.

    `ControlPlane` adds the health checks and the routers. A worker leaves those to its supervisor.
    """

    def __init__(self, state: ServerState) -> None:
        self.state = state
        self.started_at = int(time.time())
        self.tenants = TenantContexts(state.settings.db)
        self._connections = Connections(state.settings.backend_idle_seconds, state.settings.backend_dead_seconds)
        self.reply_budget = ReplyBudget(state.settings.reply_buffer_bytes)
        self.replicas = replicas_of(state.settings, self._connections)
        self.by_url = {replica.url: replica for replica in self.replicas}
        self.planners: dict[str, Planner] = {}  # By model.
        self.planning = PlanRunner(state)
        declare_counters(state.metrics)
        state.tenants.on_forget(self.tenants.forget)

    async def start(self) -> None:
        return

    async def close(self) -> None:
        await self.planning.close()
        await self._connections.close()
        self.tenants.close()

    def models(self) -> list[str]:
        return list(dict.fromkeys(model for replica in self.replicas for model in replica.info.models))

    async def look_up(self, name: str) -> tuple[TenantContext, Trust]:
        """A tenant's salts and mode, and whom it may share a cache with."""
        tenant = await self.tenants.of(name)
        return tenant, Trust(tenant.groups, self.state.authenticator.keyless)

    def replicas_for(self, model: str, trust: Trust) -> list[Replica]:
        return [replica for replica in self.replicas if model in replica.info.models and replica.admits(trust)]

    def reading(self, endpoint: Endpoint, model: str, trust: Trust) -> Reading:
        """How the model's replicas read a body. Where they differ, the first that could take the request decides."""
        serving = [replica for replica in self.replicas if model in replica.info.models]
        first = max(serving, key=lambda r: (bool(r.endpoint_for(endpoint, trust)), r.healthy), default=None)
        if first is None:
            return Reading(endpoint)
        return Reading(endpoint, first.info.engine, first.endpoint_for(endpoint, trust) not in (endpoint, None))

    def models_for(self, trust: Trust) -> list[str]:
        return [model for model in self.models() if self.replicas_for(model, trust)]

    def model_named(self, name: object, trust: Trust) -> str:
        """Resolve a request's `model`, which may be an alias, or left out if the caller has only one.

        A model that only another trust group may use looks exactly like one that does not exist.
        """
        for model in self.state.settings.models_meant_by(name):
            if self.replicas_for(model, trust):
                return model
        if name in (None, "") and len(models := self.models_for(trust)) == 1:
            return models[0]
        if not all(replica.info.models for replica in self.replicas):
            raise ApiError(503, "no backend that is up serves this model", code="no_backend", retry_after=2)
        message = "model must name one of the models that /v1/models lists, or be in the setting model_aliases"
        raise ApiError(404, message, param="model", code="model_not_found")

    @abstractmethod
    def suspect(self, replica: Replica, suspicion: Suspicion) -> None:
        """Have a replica checked now, because a request failed there."""

    @abstractmethod
    def placing(self, model: str, keys: PromptKeys, usable: Collection[str]) -> AbstractAsyncContextManager[Placement]:
        """Route a request among the `usable` replicas. It counts as load until the block ends."""


GATEWAY = web.AppKey("gateway", GatewayContext)
