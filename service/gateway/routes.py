"""The gateway's model routes: the four that generate, token counts, stored responses and the list of models."""

import random
import time
from functools import partial

from aiohttp import web
from pydantic import BaseModel

from dedup import Arrangement
from dedup.requests.reader import is_translated_for_vllm
from service.gateway.backends.replica import Replica, Trust
from service.gateway.budget import Reservation
from service.gateway.context import GATEWAY
from service.gateway.endpoints import COMPLETIONS, ENDPOINTS, MESSAGES, RESPONSES, Endpoint
from service.gateway.proxy.fields import require_relayable, scrubbed
from service.gateway.proxy.final import final_body
from service.gateway.proxy.forwarder import ReplyForwarder
from service.gateway.proxy.incoming import BackendError, receiving
from service.gateway.proxy.offload import offloaded
from service.gateway.proxy.outbound import passed_headers
from service.gateway.proxy.readers import ReplyReader
from service.gateway.proxy.refusals import is_unknown_route
from service.gateway.proxy.relay import Relay
from service.gateway.proxy.request import ProxyRequest
from service.gateway.proxy.response_ids import ResponseIds, no_such_response
from service.gateway.tenants import TenantContext
from service.http.body import body_bytes, json_response, read_json
from service.http.openapi import DataList, RouteTable
from service.http.state import ARRANGED, CALLER
from service.http.tracing.record import RECORD
from service.protocol.anthropic.replies import TokenCount
from service.protocol.errors import ApiError
from service.protocol.models import ModelCard, model_card, model_list
from service.protocol.request import Json

routes = RouteTable()
_AS_SENT = web.RequestKey("as_sent", dict)


class RelayedBody(BaseModel):
    """A body with whatever other fields the backend takes."""

    model: str


@routes.add("POST /v1/chat/completions", Json, body=RelayedBody)
@routes.add("POST /v1/completions", Json, body=RelayedBody)
@routes.add("POST /v1/responses", Json, body=RelayedBody)
@routes.add("POST /v1/messages", Json, body=RelayedBody)
async def generate(request: web.Request) -> web.StreamResponse:
    """Relay a request to a backend."""
    gateway, caller, arrived_at = request.app[GATEWAY], request[CALLER], time.monotonic()
    async with gateway.state.admitted(caller):  # One place for now: the number of choices is known only after parsing.
        body, tenant, trust = await _receive(request, ENDPOINTS[request.path])
        proxied = ProxyRequest(caller, tenant, trust, ENDPOINTS[request.path], body, request.get(ARRANGED))
        proxied.as_sent, request[RECORD].model = request.get(_AS_SENT), proxied.model
        if tenant.mode != "bypass" and proxied.endpoint is not COMPLETIONS:
            as_sent = (proxied.as_sent or body) | {"model": proxied.model}
            await gateway.state.observe(caller, as_sent, proxied.endpoint.api, body_bytes(request))
        gateway.state.metrics.record_arranged(caller.tenant, proxied.arranged)
        if proxied.replies == 1:
            return await Relay(gateway, request, proxied, arrived_at).run()
    async with gateway.state.admitted(caller, proxied.replies):
        return await Relay(gateway, request, proxied, arrived_at).run()


@routes.add("POST /v1/messages/count_tokens", TokenCount, body=RelayedBody)
async def count_tokens(request: web.Request) -> web.StreamResponse:
    """Count a prompt's tokens, on a backend if one can, and otherwise with the gateway's tokenizer."""
    gateway, caller = request.app[GATEWAY], request[CALLER]
    async with gateway.state.admitted(caller):
        body, tenant, trust = await _receive(request, MESSAGES)
        model = body["model"]
        require_relayable(body)
        able = [r for r in gateway.replicas_for(model, trust) if r.healthy and r.isolation[MESSAGES] != "absent"]
        reading = gateway.reading(MESSAGES, model, trust)
        if reading.engine == "vllm" and await offloaded(request, lambda: is_translated_for_vllm(body, "messages")):
            able = []
        random.shuffle(able)  # A worker does not know the replicas' load.
        if replica := min(able, key=lambda replica: (replica.is_slow, replica.running), default=None):
            salt = tenant.maker.salt()
            sent = await offloaded(request, lambda: scrubbed(body, salt))
            return await _pass_through(request, replica, request.path, ReplyReader(MESSAGES, 1), sent, salt)
        if (planner := gateway.planners.get(model)) is None:
            raise ApiError(503, "this model's tokenizer is not loaded", code="no_tokenizer", retry_after=5)

        def count() -> int:
            (prompt,) = reading.prompts(body, planner.encoder.template)
            return planner.encoder.count(**prompt._asdict(), tenant=caller.tenant)

        return json_response(TokenCount(input_tokens=await gateway.state.workers.run(caller.tenant, count)))


@routes.add("GET /v1/responses/{id}", Json, allow_head=False)
@routes.add("DELETE /v1/responses/{id}", Json)
async def stored_response(request: web.Request, suffix: str = "") -> web.StreamResponse:
    """Read a response on the replica that stored it, or delete it if that engine can."""
    gateway, caller = request.app[GATEWAY], request[CALLER]
    async with gateway.state.admitted(caller):
        maker = (await gateway.tenants.of(caller.tenant)).maker
        ids = ResponseIds(maker)
        backend_id, tag = ids.open(request.match_info["id"])
        if (replica := next((replica for replica in gateway.replicas if replica.tag == tag), None)) is None:
            raise no_such_response()
        reader = ReplyReader(RESPONSES, 1, sealing=(ids, tag))
        path = f"{RESPONSES.path}/{backend_id}{suffix}"
        reply = await _pass_through(request, replica, path, reader, None, maker.salt())
    body = reply.body if isinstance(reply, web.Response) else None
    if isinstance(body, bytes) and is_unknown_route(reply.status, body):
        message = f"this response's backend does not serve {request.method} {RESPONSES.path}/ID{suffix}"
        if request.method == "DELETE":
            message += ", so nothing was deleted. DELETE /v1/data makes all of a tenant's responses unreachable"
        raise ApiError(reply.status, message, code="route_not_served")
    return reply


@routes.add("GET /v1/responses/{id}/input_items", Json, allow_head=False)
async def input_items(request: web.Request) -> web.StreamResponse:
    """List a stored response's input, if its engine can."""
    return await stored_response(request, "/input_items")


@routes.add("GET /v1/models", DataList[ModelCard], name="listModels", allow_head=False)
async def models(request: web.Request) -> web.Response:
    """List the models that the caller may use."""
    _, trust = await request.app[GATEWAY].look_up(request[CALLER].tenant)
    return json_response(model_list([_card(request, name, trust) for name in request.app[GATEWAY].models_for(trust)]))


@routes.add("GET /v1/models/{model:.+}", ModelCard, name="getModel", allow_head=False)
async def model(request: web.Request) -> web.Response:
    """Describe one model."""
    _, trust = await request.app[GATEWAY].look_up(request[CALLER].tenant)
    return json_response(_card(request, request.app[GATEWAY].model_named(request.match_info["model"], trust), trust))


async def _receive(request: web.Request, endpoint: Endpoint) -> tuple[Json, TenantContext, Trust]:
    """A request's final body, and its tenant."""
    gateway, caller = request.app[GATEWAY], request[CALLER]
    body, (tenant, trust) = await read_json(request), await gateway.look_up(caller.tenant)
    model, arranged = gateway.model_named(body.get("model"), trust), Arrangement(body)
    if caller.arranges(body) and tenant.mode == "on" and (planner := gateway.planners.get(model)):
        arrange = partial(gateway.reading(endpoint, model, trust).arrange, planner, body, caller.tenant)
        arranged = await gateway.state.workers.run(caller.tenant, arrange)
        request[ARRANGED] = arranged.report()
        if arranged.changed:
            request[_AS_SENT] = body
    finish = partial(final_body, endpoint, arranged.body, model, caller.policy, tenant.mode, arranged.shares_tools)
    return await offloaded(request, finish), tenant, trust


async def _pass_through(
    request: web.Request, replica: Replica, path: str, reader: ReplyReader, body: Json | None, salt: str
) -> web.StreamResponse:
    """Relay a request that generates nothing, and so needs no routing, retry or usage count."""
    forwarder, query = ReplyForwarder(request, RESPONSES, salt), request.query if body is None else None
    record = request[RECORD]
    record.backend, headers = replica.url, passed_headers(request.headers, record.id)
    sending = replica.client.call(request.method, path, body, headers, query)
    reservation = Reservation(request.app[GATEWAY].reply_budget, request[CALLER].tenant)
    try:
        async with receiving(sending, replica.client, reservation) as reply:
            return await forwarder.forward(reply, reader)
    except BackendError as error:
        return await forwarder.fail(error)


def _card(request: web.Request, model: str, trust: Trust) -> Json:
    gateway, quota = request.app[GATEWAY], request[CALLER].policy.quota_tokens
    limits = [replica.limit(model, quota) for replica in gateway.replicas_for(model, trust)]
    return model_card(model, max(filter(None, limits), default=None), gateway.started_at)
