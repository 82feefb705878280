"""The routes that publish, list, remove, warm and pin chunks."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self, TypeVar

from aiohttp import web
from pydantic import BaseModel, Field, SkipValidation

from dedup import Chunk
from dedup.identity import require_scope
from dedup.outline import Outline
from dedup.planning.rendering import opening_of
from dedup.requests.reader import api_of
from dedup.tokens import MIN_RUN
from dedup.vocabulary import is_too_short
from service.http.backend import ChunkCache
from service.http.body import json_response, read_json, validated
from service.http.openapi import DataList, RouteTable
from service.http.state import CALLER, STATE, ServerState
from service.protocol.errors import ApiError
from service.tenancy.accounts import ADMIN
from service.tenancy.caller import Caller
from service.tenancy.chunk_access import ChunkAccess

routes = RouteTable()
_Result = TypeVar("_Result")
_TURNS_LEFT_OUT = "the user's turns are left out: an opening has them only as examples, which end with the assistant's"


class NewChunk(BaseModel, extra="forbid", strict=True):
    """A chunk to publish: `text`, or `messages` and `tools` for the opening that the chat template writes."""

    text: str | None = None
    messages: SkipValidation[list[dict[str, Any]] | None] = None
    tools: SkipValidation[list[dict[str, Any]] | None] = None
    model: str | None = Field(None, description="Whose chat template writes the opening, if a gateway has several.")
    name: str | None = None
    scope: str | None = Field(None, description="public, group:NAME or tenant:NAME. The caller's own by default.")
    opening: bool = Field(False, description="The text is the very start of prompts.")
    replace: bool = Field(False, description="Remove the scope's other chunks of this name.")


class ChunkFilter(BaseModel, extra="forbid"):
    """The query that narrows a list of chunks."""

    scope: str | None = None


class ChunkSummary(BaseModel):
    """A published chunk, without its text."""

    id: str
    name: str | None
    scope: str
    opening: bool
    published_at: float
    characters: int
    pinned: bool

    @classmethod
    def of(cls, chunk: Chunk, pinned: frozenset[str], **more: object) -> Self:
        fields = {name: getattr(chunk, name) for name in ("id", "name", "scope", "opening", "published_at")}
        return cls.model_validate(fields | more | {"characters": len(chunk.text), "pinned": chunk.id in pinned})


class PublishReply(ChunkSummary):
    """A new chunk, with a warning if it is unlikely to be used."""

    warning: str | None


class FullChunk(ChunkSummary):
    """A published chunk, with its text."""

    text: str


class RemovedChunk(BaseModel):
    """The receipt for a removal."""

    id: str
    removed: bool


class CachedChunk(BaseModel):
    """A chunk's state in the KV cache, and the tokens that this call prefilled."""

    id: str
    built_tokens: int
    pinned: bool


@routes.add("POST /v1/chunks", PublishReply, body=NewChunk)
async def publish(request: web.Request) -> web.Response:
    """Publish a chunk."""
    state, caller = request.app[STATE], request[CALLER]
    async with state.admitted(caller):
        new = validated(NewChunk, await read_json(request))
        return json_response(await state.file_workers.run(caller.tenant, lambda: _publish(state, caller, new)))


@routes.add("GET /v1/chunks", DataList[ChunkSummary], query=ChunkFilter)
async def list_chunks(request: web.Request) -> web.Response:
    """List the chunks that the caller may use."""
    scope = validated(ChunkFilter, dict(request.query)).scope
    if scope is not None:
        require_scope(scope)
    pinned = request.app[STATE].backend.pinned_chunks()
    listed = await _with_access(request, lambda access: [ChunkSummary.of(c, pinned) for c in access.visible(scope)])
    return json_response({"data": listed})


@routes.add("GET /v1/chunks/{id}", FullChunk)
async def show(request: web.Request) -> web.Response:
    """Read a chunk."""
    chunk = await _with_access(request, lambda access: access.get(request.match_info["id"]))
    return json_response(FullChunk.of(chunk, request.app[STATE].backend.pinned_chunks(), text=chunk.text))


@routes.add("DELETE /v1/chunks/{id}", RemovedChunk)
async def remove(request: web.Request) -> web.Response:
    """Remove a chunk."""
    state, chunk_id = request.app[STATE], request.match_info["id"]
    await _with_access(request, lambda access: state.follower.change(lambda: access.remove(chunk_id)))
    await state.release_chunks(request[CALLER].tenant, [chunk_id])
    return json_response(RemovedChunk(id=chunk_id, removed=True))


@routes.add("POST /v1/chunks/{id}/warm", CachedChunk)
async def warm(request: web.Request) -> web.Response:
    """Build a chunk's KV now (admin)."""
    return await _with_cache(request, lambda cache, chunk_id: cache.warm(chunk_id))


@routes.add("PUT /v1/chunks/{id}/pin", CachedChunk)
async def pin(request: web.Request) -> web.Response:
    """Build a chunk's KV, and keep it from eviction (admin)."""
    return await _with_cache(request, lambda cache, chunk_id: cache.warm(chunk_id, pin=True))


@routes.add("DELETE /v1/chunks/{id}/pin", CachedChunk)
async def unpin(request: web.Request) -> web.Response:
    """Let a chunk's KV be evicted again (admin)."""
    return await _with_cache(request, lambda cache, chunk_id: cache.unpin(chunk_id))


def _publish(state: ServerState, caller: Caller, new: NewChunk) -> PublishReply:
    if (new.text is None) == (new.messages is None) or (new.tools is not None and new.messages is None):
        raise ApiError(400, "give either text, or messages with any tools", param="text")
    if new.messages is not None and not isinstance(new.messages, list):
        raise ApiError(400, "messages must be a list of objects with a role", param="messages")
    if new.scope is None and caller.tenant == ADMIN:
        raise ApiError(400, "the admin must give a scope: public, group:NAME or tenant:NAME", param="scope")
    scope = caller.scope if new.scope is None else new.scope
    require_scope(scope)
    text, template, outline, warning = new.text or "", None, None, None
    if new.messages is not None:
        body = {"model": new.model, "messages": new.messages, "tools": new.tools}
        chat = state.backend.read_chat(body, api_of(body), caller.policy)
        messages = chat.messages
        if messages and messages[-1]["role"] != "assistant" and len(system := chat.system_messages()) < len(messages):
            messages, warning = system, _TURNS_LEFT_OUT
        renderer = state.planner_for(new.model).encoder.template
        # Not in `write`, which blocks writers.
        text, template = opening_of(replace(chat, messages=messages), renderer), renderer.fingerprint
        outline = Outline.of_opening(messages, chat.tools)

    def write() -> str:
        opening = new.opening or new.messages is not None
        return state.vocabulary.publish(
            text, new.name, scope=scope, opening=opening, template=template, replace=new.replace, outline=outline
        )

    chunk = state.follower.change(lambda: ChunkAccess(state.vocabulary, caller).publish(scope, write))
    return PublishReply.of(chunk, state.backend.pinned_chunks(), warning=warning or _warning(state, chunk))


def _warning(state: ServerState, chunk: Chunk) -> str | None:
    kind, _, name = chunk.scope.partition(":")
    if kind == "tenant" and not state.authenticator.could_call(name):
        return "nobody can use it yet: there is no tenant of that name"
    if kind == "group" and name not in state.vocabulary.groups():
        return "nobody can use it yet: the group has no members"
    return f"probably too short to match: a match needs {MIN_RUN} tokens" if is_too_short(chunk.text) else None


async def _with_access(request: web.Request, work: Callable[[ChunkAccess], _Result]) -> _Result:
    state, caller = request.app[STATE], request[CALLER]
    async with state.admitted(caller):
        return await state.file_workers.run(caller.tenant, lambda: work(ChunkAccess(state.vocabulary, caller)))


async def _with_cache(request: web.Request, change: Callable[[ChunkCache, str], int | None]) -> web.Response:
    request[CALLER].require_admin("warm and pin chunks")
    backend, chunk_id = request.app[STATE].backend, request.match_info["id"]
    cache = backend.chunk_cache()
    built = await _with_access(request, lambda access: change(cache, access.get(chunk_id).id))
    return json_response(CachedChunk(id=chunk_id, built_tokens=built or 0, pinned=chunk_id in backend.pinned_chunks()))
