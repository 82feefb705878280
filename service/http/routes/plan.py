"""The route that plans a prompt into a cord."""

from typing import Annotated, Any, Literal

import orjson
from aiohttp import web
from pydantic import BaseModel, Field, SkipValidation

from dedup import Arrangement, Cord, Planner, Segment
from dedup.planning.cord import FORMAT_VERSION
from dedup.planning.opening_use import OpeningUse, cord_matches
from dedup.planning.rendering import PromptArguments, prompt_of
from dedup.prediction.forecast import Source
from dedup.requests.reader import api_of
from service.http.backend import Backend
from service.http.body import body_bytes, read_json, validated
from service.http.openapi import RouteTable
from service.http.state import CALLER, STATE
from service.protocol.errors import ApiError
from service.protocol.openai.requests import completion_prompts
from service.protocol.transcript import ArrangingReport
from service.tenancy.caller import Caller

routes = RouteTable()


class PlanRequest(BaseModel):
    """Any body that the model's routes take, with one prompt. Fields that do not shape the prompt are ignored."""

    # The planner checks these, off the event loop.
    prompt: Annotated[SkipValidation[str | list[int] | None], Field(description="Text as it is, or token IDs.")] = None
    messages: SkipValidation[list[dict[str, Any]] | None] = None
    input: Annotated[SkipValidation[str | list[dict[str, Any]] | None], Field(description="Of /v1/responses.")] = None
    tools: SkipValidation[list[dict[str, Any]] | None] = None
    user: str | None = None
    prompt_cache_key: str | None = None
    cache_salt: str | None = None
    arrange: bool | None = Field(None, description="False declines the arranging that the tenant's policy turns on.")


class PredictedChunk(BaseModel):
    """A chunk that is likely in the tenant's next request, or in prompts like this one."""

    chunk: str
    probability: float
    when: Literal["next", "together"]
    source: Source


class PredictedText(BaseModel):
    """A kind of literal text that comes with this prompt's chunks."""

    kind: str
    probability: float


class ArrangedRequest(ArrangingReport):
    """What arranging has moved, and the body to send to any engine in the request's place."""

    body: dict[str, Any]


class PlanResponse(BaseModel):
    """A prompt's cord, and what is predicted from it."""

    version: int
    tokenizer: str
    tokens: list[int]
    segments: list[Segment]
    predictions: list[PredictedChunk]
    text_kinds: list[PredictedText]
    arranged: ArrangedRequest | None = Field(None, description="Absent unless arranging is on.")


@routes.add("POST /v1/plan", PlanResponse, body=PlanRequest)
async def plan(request: web.Request) -> web.Response:
    """Plan a prompt into a cord, and predict what comes next."""
    state, caller = request.app[STATE], request[CALLER]
    async with state.admitted(caller):
        body = await read_json(request)
        planner = state.planner_for(body.get("model"))
        cord, use, written = await state.workers.run(caller.tenant, lambda: _plan(state.backend, planner, caller, body))
        await state.observe(caller, body, None, body_bytes(request))
    state.metrics.record_plan(caller.tenant, cord, use)
    return web.Response(body=written, content_type="application/json")


def _plan(backend: Backend, planner: Planner, caller: Caller, body: dict[str, Any]) -> tuple[Cord, OpeningUse, bytes]:
    policy, prompt = caller.policy, _plain_prompt(validated(PlanRequest, body))
    arrangement, more = Arrangement(body), {}
    if prompt is None:
        if caller.arranges(body):
            arrangement = planner.arrange(body, tenant=caller.tenant)
            more = {"arranged": arrangement.report() | {"body": arrangement.body}}
        chat = backend.read_chat(arrangement.body, api_of(body), policy, arrangement.shares_tools)
        prompt = prompt_of(chat, planner.encoder.template)
    salt, keep = caller.salt(body), policy.retention_seconds != 0
    profile = policy.profile and keep
    cord = planner.plan(**prompt._asdict(), tenant=caller.tenant, salt=salt, keep=keep, profile=profile)
    forecast = planner.predict(cord, tenant=caller.tenant, salt=salt, profile=profile)
    # Written directly, since `PlanResponse` would make a Python object of each token.
    head = {"version": FORMAT_VERSION, "tokenizer": cord.tokenizer, "tokens": cord.tokens, "segments": cord.segments}
    published = planner.catalog.for_tenant(caller.tenant)
    use = OpeningUse.of(cord.tokens, *published.longest_prefix(cord.tokens), published, cord_matches(cord))
    return cord, use, orjson.dumps(head | forecast.to_dict() | more, option=orjson.OPT_SERIALIZE_NUMPY)


def _plain_prompt(fields: PlanRequest) -> PromptArguments | None:
    """The text or token IDs, or None if the request holds a conversation."""
    prompt: Any = fields.prompt
    if (prompt is None) == (fields.messages is None and fields.input is None):
        raise ApiError(400, "give either prompt (a string or token IDs), or messages or input", param="prompt")
    if prompt is None:
        return None
    if not isinstance(prompt, str | list) or len(prompts := completion_prompts(prompt)) > 1:
        raise ApiError(400, "prompt must be one string, or one list of token IDs", param="prompt")
    if fields.tools:
        raise ApiError(400, "tools need a prompt that is a list of messages", param="tools")
    return PromptArguments(prompts[0])
