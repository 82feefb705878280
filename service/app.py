"""Assembles the server: the HTTP layer, one backend and, optionally, the shared state."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from aiohttp import web

from dedup.text.loading import TokenizerSource
from service.config.settings import Settings
from service.http import openapi
from service.http.backend import Backend
from service.http.middleware import admit_caller, render_errors, report_arranging
from service.http.routes import chunks, dashboard, nominations, operations, plan, privacy
from service.http.state import STATE, ServerState
from service.http.tracing.tracer import add_request_id
from service.plan_only import PlanOnlyBackend
from service.tenancy.admission import RateLimits

if TYPE_CHECKING:
    from gpu import Engine


def create_app(
    settings: Settings, engine: "Engine | None" = None, tokenizer: TokenizerSource | None = None
) -> web.Application:
    """Build the application. It serves `engine` if there is one, else `settings.backends`, else plans alone.

    The engine's vocabulary must be the file `settings.db`, and the caller closes the engine. `tokenizer` overrides
    the one that the settings name.
    """
    choose_backend = partial(_choose_backend, engine=engine, tokenizer=tokenizer)
    return assemble(settings, lambda rates: ServerState(settings, rates, choose_backend))


def assemble(settings: Settings, make_state: Callable[[RateLimits], ServerState]) -> web.Application:
    """The application around some kind of state, connected to the shared state if the settings name one."""
    app = _shared(settings, make_state) if settings.shared_state else app_for(make_state(RateLimits()))
    app.cleanup_ctx.append(app[STATE].nominating.lifespan)  # A gateway's workers leave this to their supervisor.
    return app


def _shared(settings: Settings, make_state: Callable[[RateLimits], ServerState]) -> web.Application:
    from service.sharing.sidecar import Sidecar  # Needs the `valkey` extra.

    assert settings.shared_state
    sidecar = Sidecar(settings.shared_state, settings.db)
    app = app_for(state := make_state(sidecar.rates))
    sidecar.catch_up(state.vocabulary)  # Before the backend starts: a gateway derives its salts from the shared secret.
    state.metrics.registry.register(sidecar)
    state.nominating.nominator.exchange = sidecar.sightings
    state.readiness_checks.append(sidecar.require_synced)
    app.cleanup_ctx.insert(0, sidecar.lifespan)
    return app


def app_for(state: ServerState) -> web.Application:
    app = web.Application(
        middlewares=[render_errors, admit_caller],
        client_max_size=state.settings.max_body_bytes,
        handler_args={"auto_decompress": False},  # `read_json` does it, within the caller's limits.
    )
    app[STATE] = state
    app.on_response_prepare.extend([report_arranging, add_request_id])
    app.cleanup_ctx.append(state.backend.lifespan)
    app.cleanup_ctx.append(state.follower.lifespan)
    app.on_cleanup.append(lambda _: state.close())
    common = [module.routes for module in (plan, chunks, nominations, privacy, operations, dashboard)]
    openapi.add_routes(app, [*common, *state.backend.routes])
    return app


def _choose_backend(state: ServerState, engine: "Engine | None", tokenizer: TokenizerSource | None) -> Backend:
    if engine is not None:
        from service.embedded.backend import EmbeddedBackend  # The only backend that loads torch.

        return EmbeddedBackend(state, engine, tokenizer)
    if state.settings.backends:
        from service.gateway.backend import GatewayBackend
        from service.gateway.control import ControlPlane
        from service.gateway.planners import PlannerLoader

        return GatewayBackend(state, lambda: ControlPlane(state, PlannerLoader(state.vocabulary, tokenizer)))
    return PlanOnlyBackend(state, tokenizer)
