"""What a gateway has once, however many processes relay for it: health checks, warm-ups and the routers."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager

from service.gateway.backends.info import BackendInfo
from service.gateway.backends.pool import ReplicaPool, Suspicion
from service.gateway.backends.replica import Replica
from service.gateway.context import GatewayContext, Placement
from service.gateway.endpoints import COMPLETIONS
from service.gateway.metrics import FleetMetrics
from service.gateway.planners import PlannerLoader
from service.gateway.routing import CAPACITY, PromptKeys, Route, Router
from service.gateway.warmup.warmer import Warmer
from service.http.state import ServerState


class LocalPlacement:
    """A `Placement` on this process's router. Its owner calls `end`."""

    def __init__(self, gateway: GatewayContext, router: Router, route: Route) -> None:
        self._gateway, self._router, self._route = gateway, router, route
        self.replicas = route.replicas
        self._start(route.replicas[0], route.reason)

    def move_to(self, url: str) -> None:
        self.end()
        self._start(url, "retry")

    def end(self) -> None:
        self._replica.running -= 1
        self._router.end(self._attempt)

    def _start(self, url: str, reason: str) -> None:
        self._gateway.state.metrics.add("routed", url, reason)
        self._attempt, self._replica = self._router.start(self._route, url), self._gateway.by_url[url]
        self._replica.running += 1


class ControlPlane(GatewayContext):
    """A gateway that checks, warms and chooses its replicas itself. It calls `on_change` when their health changes."""

    def __init__(
        self, state: ServerState, loader: PlannerLoader, workers: int = 1, on_change: Callable[[], None] = lambda: None
    ) -> None:
        super().__init__(state)
        self._loader, self.planners, self._announce = loader, loader.planners, on_change
        self.pool = ReplicaPool(state.settings, self.replicas, self._prepare, self._on_change)
        self.warmer = Warmer(self._connections.pooled, state.vocabulary, self.tenants.salts)
        self._warming = asyncio.create_task(self.warmer.run())
        state.metrics.registry.register(FleetMetrics(self.replicas, self.warmer))
        self._routers: dict[str, Router] = {}
        self._routing_secret = b""
        self._remembered = CAPACITY * workers  # So that more traffic does not shorten its memory.
        state.tenants.on_forget(self._forget)

    async def start(self) -> None:
        """Raises `DedupError` if a tokenizer that the settings name can't be loaded."""
        for replica in self.replicas:
            if replica.settings.tokenizer:
                await self._loader.load(replica.settings.tokenizer)
        await self.pool.start()

    async def close(self) -> None:
        await self.pool.close()
        await self._loader.close()
        self._warming.cancel()
        await asyncio.gather(self._warming, return_exceptions=True)
        await super().close()

    def suspect(self, replica: Replica, suspicion: Suspicion) -> None:
        self.pool.suspect(replica, suspicion)

    @asynccontextmanager
    async def placing(self, model: str, keys: PromptKeys, usable: Collection[str]) -> AsyncIterator[Placement]:
        placement = self.place(model, keys, usable)
        try:
            yield placement
        finally:
            placement.end()

    def place(self, model: str, keys: PromptKeys, usable: Collection[str]) -> LocalPlacement:
        router = self._router(model)
        return LocalPlacement(self, router, router.route(keys, usable))

    def _router(self, model: str) -> Router:
        """A model's router. It covers all replicas, since any of them may come to serve the model."""
        if self._routing_secret != self.tenants.routing_secret:
            self._routing_secret, self._routers = self.tenants.routing_secret, {}
        if model not in self._routers:
            alone = not self.state.settings.shared_state
            self._routers[model] = Router(
                list(self.by_url), self._routing_secret, alone=alone, capacity=self._remembered
            )
        return self._routers[model]

    def _forget(self, tenant: str) -> None:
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
        self._announce()

    def _start_warming(self) -> None:
        """Watch each model that can be warmed and is not watched yet."""
        for replica in self.pool.replicas:
            may_run_connector = not replica.info.is_sglang
            if may_run_connector and replica.healthy and replica.isolation[COMPLETIONS] == "salted":
                for model in replica.info.models.keys() & self.planners.keys():
                    encoder, headers = self.planners[model].encoder, replica.client.credentials
                    self.warmer.watch(replica.url, model, encoder, headers=headers, context=replica.limit(model))
