"""The `Backend` over an engine in this process."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable
from dataclasses import asdict

from aiohttp import web
from prometheus_client.core import Metric

from dedup import DedupError
from dedup.text.loading import TokenizerSource
from gpu import Engine, EngineError
from service.embedded.generation import EmbeddedContext
from service.embedded.metrics import engine_metrics
from service.embedded.routes import EMBEDDED, routes
from service.http.backend import Backend, ChunkCache
from service.http.state import ServerState
from service.protocol.errors import ApiError
from service.protocol.parsing.reply import ReplySyntax
from service.protocol.request import Json
from service.savings.caches import Place


class EmbeddedBackend(Backend):
    """A backend that generates replies with a `gpu.Engine`. Whoever made the engine closes it."""

    routes = (routes,)
    errors = (EngineError,)

    def __init__(self, state: ServerState, engine: Engine, tokenizer: TokenizerSource | None) -> None:
        self._state, self._engine = state, engine
        self.planners = state.load_planner(tokenizer)
        self._syntax = ReplySyntax.of(engine.tokenizer)
        self._token_bytes = engine.stats().bytes_per_token
        self._limited: set[str] = set()  # The tenants whose limits the engine has been given.
        for tenant in [*state.settings.tenants, *state.authenticator.tenants_at_start]:
            if self._needs_limits(tenant):
                self._set_limits(tenant)  # Now, so that reserves which don't fit stop the start.
        engine.warm_schemas()

    async def lifespan(self, app: web.Application) -> AsyncIterator[None]:
        app[EMBEDDED] = context = EmbeddedContext(self._state, self._engine, self.models()[0], self._syntax)
        self._state.tenants.on_forget(context.replies.forget, context.replies.size_of)
        merging = asyncio.create_task(self._keep_merging(self._state.settings.merge_seconds))
        yield
        merging.cancel()
        await asyncio.wait([merging])

    def require_alive(self) -> None:
        if self._engine.is_device_lost:
            raise ApiError(503, "the GPU has failed: restart the server", code="device_lost")

    async def apply_limits(self, tenant: str) -> None:
        if self._needs_limits(tenant):
            try:
                await self._state.workers.run(tenant, lambda: self._set_limits(tenant))
            except DedupError as error:
                logging.getLogger(__name__).error("%s", error)
                raise ApiError(503, "the server has no room for this tenant's reserve", retry_after=60) from None

    async def forget(self, tenant: str) -> bool:
        return await asyncio.to_thread(self._engine.forget, tenant)

    def host_bytes(self, tenant: str) -> int:
        return self._engine.host_bytes(tenant)

    def has_reserve(self, tenant: str) -> bool:
        return tenant in self._limited and self._state.settings.policy(tenant).reserved_tokens > 0

    async def evict(self, tenant: str) -> None:
        if tenant in self._limited:
            self._limited.remove(tenant)  # So `apply_limits` sets its quota again before its next request.
            await asyncio.to_thread(self._engine.set_limits, tenant)

    def refresh(self) -> None:
        self._engine.refresh()

    def chunk_cache(self) -> ChunkCache:
        return self._engine

    def pinned_chunks(self) -> frozenset[str]:
        return self._engine.pinned

    def kv_stats(self) -> tuple[Json, dict[str, int]]:
        return asdict(self._engine.stats()), self._engine.tenant_tokens()

    def shared_token_bytes(self, place: Place) -> int:
        return self._token_bytes

    def blend_stats(self) -> Json:
        settings = self._state.settings
        tenants = [
            {"name": tenant, "checks": count, "measured_kl": total_kl / count, "tolerance": tolerance}
            for tenant, (count, total_kl, tolerance) in self._engine.spot_checks().items()
            if count
        ]
        chosen = settings.model_dump(include={"tolerance", "spot_checks"})
        return {
            **chosen,
            "is_calibrated": self._engine.is_calibrated,
            "scale": self._engine.blend_scale,
            "tenants": tenants,
        }

    def kv_metrics(self) -> Iterable[Metric]:
        return engine_metrics(self._engine)

    def _needs_limits(self, tenant: str) -> bool:
        policy = self._state.settings.policy(tenant)
        return bool(policy.quota_tokens or policy.reserved_tokens) and tenant not in self._limited

    def _set_limits(self, tenant: str) -> None:
        policy = self._state.settings.policy(tenant)
        try:
            self._engine.set_limits(tenant, quota_tokens=policy.quota_tokens, reserved_tokens=policy.reserved_tokens)
        except DedupError as error:
            raise DedupError(f"the limits of the tenant {tenant!r} don't fit: {error}") from None
        self._limited.add(tenant)

    async def _keep_merging(self, seconds: float) -> None:
        while seconds:
            await asyncio.sleep(seconds)
            await asyncio.to_thread(self._engine.merge)
