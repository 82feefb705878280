"""The embedded server's model routes: OpenAI's completions and responses, Anthropic's messages, and the model list."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import replace
from functools import partial

import orjson
from aiohttp import web

from dedup import DedupError
from dedup.requests.reader import Api
from gpu import EngineError
from gpu.errors import CostlySchemaError
from service.embedded.generation import EmbeddedContext, Generation
from service.http.body import body_bytes, json_response, read_json
from service.http.drain import DrainDeadlineError
from service.http.metrics import FailureKind, Metrics
from service.http.openapi import DataList, RouteTable
from service.http.state import ARRANGED, CALLER, STATE, ServerState
from service.http.tracing.record import RECORD
from service.protocol.anthropic.replies import TokenCount
from service.protocol.anthropic.requests import CountBody, MessagesBody, parse_count
from service.protocol.apis import APIS
from service.protocol.errors import ApiError
from service.protocol.events import EventStream, error_event
from service.protocol.models import ModelCard, model_card, model_list
from service.protocol.normalise import normalised_tools
from service.protocol.openai.requests import ChatBody, CompletionBody
from service.protocol.request import GenerationRequest, Json
from service.protocol.responses.requests import ResponsesBody
from service.protocol.transcript import ReplyBody
from service.tenancy.caller import Caller

EMBEDDED = web.AppKey("embedded", EmbeddedContext)
routes = RouteTable()
_Parser = Callable[[Json], GenerationRequest]


@routes.add("POST /v1/chat/completions", ReplyBody, body=ChatBody, name="createChatCompletion")
async def chat(request: web.Request) -> web.StreamResponse:
    """OpenAI's chat completion."""
    return await _generate(request)


@routes.add("POST /v1/completions", ReplyBody, body=CompletionBody, name="createCompletion")
async def completions(request: web.Request) -> web.StreamResponse:
    """OpenAI's text completion."""
    return await _generate(request)


@routes.add("POST /v1/responses", ReplyBody, body=ResponsesBody, name="createResponse")
async def responses(request: web.Request) -> web.StreamResponse:
    """OpenAI's response, without stored state."""
    return await _generate(request)


@routes.add("POST /v1/messages", ReplyBody, body=MessagesBody, name="createMessage")
async def messages(request: web.Request) -> web.StreamResponse:
    """Anthropic's messages."""
    return await _generate(request)


@routes.add("POST /v1/messages/count_tokens", TokenCount, body=CountBody, name="countTokens")
async def count_tokens(request: web.Request) -> web.Response:
    """Count a prompt's tokens."""
    state, engine, caller = request.app[STATE], request.app[EMBEDDED].engine, request[CALLER]

    def count(body: Json) -> int:
        parsed = _parse(state, caller, parse_count, "messages", body)
        tools, variables = parsed.tools.offered or None, parsed.chat_template_kwargs
        return engine.count_tokens(parsed.prompts[0], tenant=caller.tenant, tools=tools, chat_template_kwargs=variables)

    with state.admit(caller):
        tokens = await state.workers.run(caller.tenant, partial(count, await read_json(request)))
    return json_response(TokenCount(input_tokens=tokens))


@routes.add("GET /v1/models", DataList[ModelCard], name="listModels", allow_head=False)
async def models(request: web.Request) -> web.Response:
    """List the one model."""
    return json_response(model_list([_card(request)]))


@routes.add("GET /v1/models/{model:.+}", ModelCard, name="getModel", allow_head=False)
async def model(request: web.Request) -> web.Response:
    """Describe the one model, under any name."""
    return json_response(_card(request))


def _card(request: web.Request) -> Json:
    context = request.app[EMBEDDED]
    return model_card(context.model, context.engine.context_limit_for(request[CALLER].tenant), context.started_at)


async def _generate(request: web.Request) -> web.StreamResponse:
    state, context, caller = request.app[STATE], request.app[EMBEDDED], request[CALLER]
    api, stream = APIS[request.path], EventStream(request)
    with state.admit(caller):  # One place for now: the number of choices is known only after parsing.
        body = await read_json(request)
        parsed = await state.workers.run(caller.tenant, lambda: _parse(state, caller, api.parse, api.name, body))
        if api.name:  # A text completion has no system prompt.
            await state.observe(caller, body, api.name, body_bytes(request))
    (record := request[RECORD]).model = context.model
    if parsed.tolerance and caller.reuse(parsed.reuse) != "blend":
        parsed = replace(parsed, ignored=(*parsed.ignored, "tolerance"))
    state.metrics.record_ignored(parsed.ignored)
    if parsed.arranged:
        request[ARRANGED] = parsed.arranged
    state.metrics.record_arranged(caller.tenant, parsed.arranged)
    wire = api.wire_format(parsed, context.model, body)
    generation = Generation(context, caller, parsed, body, api.name, record)
    try:
        with _counting_failures(state.metrics, caller.tenant), generation.running():
            async with state.drain.until_deadline():
                transcript = await generation.start()
                async with aclosing(generation.updates(transcript)) as updates:
                    async for update in updates:
                        if parsed.stream:
                            await stream.send(b"".join(wire.events(update, transcript)))
    except ConnectionError:
        record.error = "disconnect"
        return stream.response
    except ApiError as error:
        record.error = error.code or str(error.status)
        if not stream.response.prepared:
            raise
        with suppress(ConnectionError):
            await stream.send(error_event(error, request.path, stream.events_sent))
    if parsed.stream:
        return stream.response
    whole = await state.workers.run(caller.tenant, lambda: orjson.dumps(wire.whole(transcript)))
    return web.Response(body=whole, content_type="application/json")


@contextmanager
def _counting_failures(metrics: Metrics, tenant: str) -> Iterator[None]:
    """Count a reply that ends early, and turn the engine's errors into the API's."""
    failure: FailureKind | None = "error"
    try:
        yield
        failure = None
    except DrainDeadlineError:
        raise
    except (ApiError, DedupError):
        failure = None  # A refused request is not a failure.
        raise
    except EngineError as error:
        if isinstance(error.__cause__, CostlySchemaError):
            raise ApiError(400, str(error.__cause__), code="schema_too_costly") from None
        logging.getLogger(__name__).error("%s", error, exc_info=error.__cause__)
        raise ApiError(500, str(error), code="engine_error") from None
    except (asyncio.CancelledError, ConnectionError):
        failure = "disconnect"
        raise
    finally:
        if failure:
            metrics.failure(tenant, failure)


def _parse(state: ServerState, caller: Caller, parse: _Parser, api: Api | None, body: Json) -> GenerationRequest:
    parsed, keep_order = parse(body), False  # As it was sent, so that an error names the client's own fields.
    if api and caller.arranges(body):
        arrangement = state.planner_for(None).arranger.arrange(body, api, caller.tenant)
        parsed = replace(parse(arrangement.body) if arrangement.changed else parsed, arranged=arrangement.report())
        keep_order = arrangement.shares_tools
    if parsed.is_constrained:  # The reply is JSON from its first token, so the template must not ask for thinking.
        parsed = replace(parsed, chat_template_kwargs=parsed.chat_template_kwargs | {"enable_thinking": False})
    if not caller.policy.normalise:
        return parsed
    return replace(parsed, tools=replace(parsed.tools, offered=normalised_tools(parsed.tools.offered, keep_order)))
