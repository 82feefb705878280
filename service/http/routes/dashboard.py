"""The admin page, and the figures that it shows."""

import asyncio
import heapq
import time
from base64 import b64encode
from collections.abc import Iterator, Sequence
from hashlib import sha256
from importlib import resources

import orjson
from aiohttp import web
from pydantic import BaseModel

from dedup.identity import digest
from dedup.vocabulary import ChunkTable
from service.http.openapi import RouteTable
from service.http.problems import Problem
from service.http.routes.chunks import ChunkSummary
from service.http.state import CALLER, STATE, ServerState
from service.protocol.request import Json
from service.savings.families import FamilyTally
from service.savings.ledger import TokenSources

TOP_CHUNKS = 20

routes = RouteTable()
_FILES = resources.files("service.http")
_SCRIPT = _FILES.joinpath("admin.js").read_text(encoding="utf-8")
_PAGE = (
    _FILES.joinpath("admin.html")
    .read_text(encoding="utf-8")
    .replace("<script></script>", f"<script>{_SCRIPT}</script>")
)
_PAGE_POLICY = (
    f"default-src 'none'; script-src 'sha256-{b64encode(sha256(_SCRIPT.encode()).digest()).decode()}'; "
    "style-src 'unsafe-inline'; connect-src 'self'; img-src data:; form-action 'none'; frame-ancestors 'none'"
)


class TopChunk(ChunkSummary):
    """A chunk, with the prompt tokens that have matched it, and those that it has saved as an opening."""

    matched_tokens: int
    saved_tokens: int


class FamilyHitRate(BaseModel):
    """The shares of an opening's tokens that its family's requests started with, and that were cached."""

    id: str
    name: str | None
    requests: int
    matched: float
    cached: float


class SavingsReport(BaseModel):
    """`saved_tokens` are those that an isolated prefix cache would have computed, less builds and blend's probes."""

    saved_tokens: int
    built_tokens: int
    money: float | None
    kv_tokens: int
    kv_bytes: int | None
    history: list[dict[str, int]]


class AdminStats(BaseModel):
    """The figures on the admin page."""

    model: str
    queued: int
    problems: list[Problem]
    totals: dict[str, int]
    savings: SavingsReport
    families: list[FamilyHitRate]
    nominations: str  # Changes whenever /v1/nominations would answer otherwise.
    memory: Json | None
    blend: Json | None
    tenants: list[Json]
    chunk_count: int
    top_chunks: list[TopChunk]


@routes.add("GET /admin", str, media_type="text/html", needs_key=False)
async def page(request: web.Request) -> web.Response:
    """The admin page."""
    return web.Response(text=_PAGE, content_type="text/html", headers={"Content-Security-Policy": _PAGE_POLICY})


@routes.add("GET /admin/stats", AdminStats)
async def stats(request: web.Request) -> web.Response:
    """The admin page's figures (admin). Their form may change."""
    request[CALLER].require_admin("see these figures")
    text = await request.app[STATE].report(request.app, admin_stats)
    return web.json_response(text=text, headers={"Cache-Control": "no-store"})


async def admin_stats(app: web.Application) -> str:
    state = app[STATE]
    table, problems = ChunkTable(state.vocabulary.database), await find_problems(state)
    memory, cached = await asyncio.to_thread(state.backend.kv_stats)
    # What the event loop changes is copied here, before a thread reads it.
    totals, families = dict(state.metrics.totals), state.savings.families.snapshot()
    matched, saved = dict(state.metrics.chunk_tokens), dict(state.savings.by_chunk)
    savings = _savings(state, memory["built_tokens"] if memory else state.backend.warm_up_tokens())

    def write() -> str:
        ids, pinned, tenants = table.ids_newest_first(), state.backend.pinned_chunks(), state.metrics.by_tenant()
        top = heapq.nlargest(TOP_CHUNKS, ids, key=lambda id_: (saved.get(id_, 0), matched.get(id_, 0), id_ in pinned))
        figures = AdminStats(
            model=", ".join(state.backend.models()),
            queued=state.places.taken,
            problems=problems,
            totals=totals,
            savings=savings,
            families=_hit_rates(table, families),
            nominations=digest(state=str([(n.id, n.status, len(n.senders)) for n in state.nominees().values()]))[:16],
            memory=memory,
            blend=state.backend.blend_stats(),
            tenants=[{"name": name, **row, "kv_tokens": cached.get(name, 0)} for name, row in tenants.items()],
            chunk_count=len(ids),
            top_chunks=[
                TopChunk.of(c, pinned, matched_tokens=matched.get(c.id, 0), saved_tokens=saved.get(c.id, 0))
                for c in table.get_many(top)
            ],
        )
        return orjson.dumps(figures, default=dict).decode()

    return await asyncio.to_thread(write)


async def find_problems(state: ServerState) -> list[Problem]:
    """The backend's problems, and then the vocabulary's."""
    of_vocabulary = _vocabulary_problems(state, state.savings.families.snapshot())
    return [*state.backend.problems(), *await asyncio.to_thread(list, of_vocabulary)]


def _vocabulary_problems(state: ServerState, families: dict[str, FamilyTally]) -> Iterator[Problem]:
    shared = state.shared_listing.get_or_last().chunks
    if not shared:
        is_waiting = any(nominee.is_waiting(time.time()) for nominee in state.nominees().values())
        message = "has no public or group chunk, so nothing is shared" + ", but a nominee is waiting" * is_waiting
        yield Problem.of("nothing_published", "The vocabulary", message)
    last_published_at, live = max((chunk.published_at for chunk in shared), default=0), {chunk.id for chunk in shared}
    for chunk_id, tally in families.items():
        if chunk_id in live and (share := tally.failing_share(time.time(), last_published_at)) is not None:
            message = f"has stopped matching: its family's latest requests start with only {share:.0%} of it"
            yield Problem.of("family_stopped_matching", f"The opening {chunk_id[:12]}", message)


def _savings(state: ServerState, built: int) -> SavingsReport:
    totals, price = state.metrics.totals, state.settings.price
    measured = totals["computed_tokens"] + totals["cached_tokens"] - totals["prompt_tokens"]  # Probes and samples.
    gained = totals["shared_opening_tokens"] + totals["arranging_gain_tokens"] + totals["blend_gain_tokens"]
    saved = gained - built - measured
    kv_tokens, kv_bytes = state.savings.kv_saved()
    return SavingsReport(
        saved_tokens=saved,
        built_tokens=built,
        money=None if price is None else saved * price / 1e6,
        kv_tokens=kv_tokens,
        kv_bytes=kv_bytes,
        history=[_bar(*bar) for bar in state.savings.timeline.bars(time.time())],
    )


def _bar(at: int, counts: Sequence[int]) -> dict[str, int]:
    return {"at": at, **TokenSources(*counts)._asdict()}


def _hit_rates(table: ChunkTable, families: dict[str, FamilyTally]) -> list[FamilyHitRate]:
    rates = []
    for chunk in table.get_many(heapq.nlargest(TOP_CHUNKS, families, key=lambda id_: families[id_].requests)):
        tally = families[chunk.id]
        matched, cached = (count / tally.opening_tokens for count in (tally.matched_tokens, tally.cached_tokens))
        rates.append(
            FamilyHitRate(id=chunk.id, name=chunk.name, requests=tally.requests, matched=matched, cached=cached)
        )
    return rates
