"""The middleware around every handler: error responses, authentication, and limits on rate and memory."""

import logging
from contextlib import suppress

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler

from dedup import DedupError
from dedup.errors import FieldError, PromptTooLongError
from dedup.vocabulary import UnavailableError
from service.http.body import ALLOWANCE, BodyAllowance
from service.http.state import ARRANGED, CALLER, STATE
from service.http.tracing.record import RECORD
from service.protocol.errors import ApiError, error_response
from service.protocol.events import within_write_limit
from service.tenancy.admission import ByteClaim

_OPEN_ROUTES = frozenset({"/health", "/ready", "/openapi.json", "/admin"})  # They show nothing of any tenant.
_LARGE_BYTES = 64 * 1024  # A smaller response fits in the socket's buffers.
_log = logging.getLogger(__name__)


@web.middleware
async def render_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Turn exceptions into error responses, and trace and count every response."""
    state, route = request.app[STATE], _route(request)
    with state.tracer.tracing(request, route) as record:
        response = await _respond(request, handler)
        record.status = response.status
    state.metrics.response(route, response.status)
    return response


async def _respond(request: web.Request, handler: Handler) -> web.StreamResponse:
    allowed = None
    try:
        return await handler(request)
    except ApiError as error:
        refusal = error
    except DedupError as error:
        refusal = as_api_error(error)
    except request.app[STATE].backend.errors as error:
        refusal = ApiError(500, str(error), code="engine_error")
    except web.HTTPClientError as error:
        message = f"{error.reason}: {request.method} {request.path[:100]}. /openapi.json lists the routes"
        refusal, allowed = ApiError(error.status, message), error.headers.get("Allow")
    request[RECORD].error = refusal.code or str(refusal.status)
    response = error_response(refusal, request.path)
    if allowed:
        response.headers["Allow"] = allowed
    return response


@web.middleware
async def admit_caller(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Authenticate the caller and charge its rate limit, before the body is read."""
    route, state = _route(request), request.app[STATE]
    if route in _OPEN_ROUTES:
        return await handler(request)
    caller = await state.authenticator.identify(request)
    if caller is not None:
        request[CALLER], request[RECORD].tenant = caller, caller.tenant
    if route == "/metrics":
        return await handler(request)
    if caller is None:
        message = "give an API key, as `Authorization: Bearer KEY` or `X-Api-Key: KEY`"
        raise ApiError(401, message, code="missing_api_key")
    with state.drain.request(), state.bytes_in_flight.claim(caller) as claim:
        if not route.startswith("/admin/") or not caller.is_admin:
            await state.rates.admit(caller)
        request[ALLOWANCE] = BodyAllowance(claim, state.workers)
        async with state.memory.using(caller.tenant):
            if not caller.is_admin or state.authenticator.keyless:  # The admin's key gets no KV reserve.
                await state.backend.apply_limits(caller.tenant)
            response = await handler(request)
        await _send_if_large(request, response, claim)
        return response


async def _send_if_large(request: web.Request, response: web.StreamResponse, claim: ByteClaim) -> None:
    """Send a large response under the request's claim. aiohttp would hold it for a reader for ever, uncounted."""
    if isinstance(response, web.Response) and isinstance(response.body, bytes) and len(response.body) > _LARGE_BYTES:
        claim.grow_to(claim.size + len(response.body), may_refuse=request.method == "GET")  # Others have had effects.
        with suppress(ConnectionError):
            await response.prepare(request)
            await within_write_limit(request, response.write_eof())


def _route(request: web.Request) -> str:
    resource = request.match_info.route.resource
    return resource.canonical if resource else "unknown"


def as_api_error(error: DedupError) -> ApiError:
    if isinstance(error, UnavailableError):
        _log.error("%s", error)
        message = f"the vocabulary can't be used now: {error.reason}"
        return ApiError(503, message, code="vocabulary_unavailable", retry_after=5)
    if isinstance(error, PromptTooLongError):
        return ApiError(400, str(error), code="context_length_exceeded")
    return ApiError(400, str(error), param=error.path if isinstance(error, FieldError) else None)


async def report_arranging(request: web.Request, response: web.StreamResponse) -> None:
    """Say in a header how much was moved, since the body of a relayed reply is the backend's own."""
    if (report := request.get(ARRANGED)) is not None:
        response.headers["X-Dedup-Arranged"] = orjson.dumps(report).decode()
