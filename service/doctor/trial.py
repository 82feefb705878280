"""The trial: a prompt that starts with a public chunk, sent under a salt that has never been used.

Such a salt is to the cache what a new tenant is, so any cached token must have been shared. It needs no account, and
so leaves nothing in the vocabulary.
"""

import secrets
from dataclasses import replace
from http import HTTPStatus
from typing import NamedTuple

from pydantic import BaseModel

from service.audit.client.json_fields import first_count
from service.doctor.client import DoctorClient, ExaminationError, ServerAnswer
from service.doctor.facts import ReportedReplica, ServerFacts, Shown, read
from service.doctor.results import Advice, StepResult, StepStatus, verdict
from service.protocol.request import Json
from service.tenancy.accounts import ADMIN, LOCAL

REPLY_SECONDS = 600  # A miss is a whole prefill, and may queue behind tenants' requests.
_MAX_HALVINGS = 8
_MARKER_TOKENS = 256  # Well past the shortest run that a plan matches.


class ListedChunk(BaseModel):
    """An entry of /v1/chunks."""

    id: Shown
    opening: bool
    published_at: float
    characters: int


class _ChunkList(BaseModel):
    data: list[ListedChunk]


class _ChunkText(BaseModel):
    text: str


class _RolloutModes(BaseModel):
    default: Shown
    tenants: dict[str, Shown]


class _PlannedSegments(BaseModel):
    segments: list[Json]


class _Hit(NamedTuple):
    cached: int | None  # None if the reply does not say.
    prompt: int


class _UndecidedError(ExaminationError):
    """The trial could not prove anything, through no fault in the path that it tests."""


async def run_trial(client: DoctorClient, facts: ServerFacts) -> StepResult:
    """One trial for each model that has a warm opening. The router chooses the replica."""
    models = _warm_models(facts) if facts.kind == "gateway" else [facts.stats.model]
    if not models or facts.has("nothing_published"):
        return StepResult("trial", StepStatus.SKIPPED, "there is no warm opening to try")
    try:
        notes = await _require_mode_on(client) if facts.kind == "gateway" else ()
        trial = _SharedHitTrial(client, facts, await _likeliest_chunks(client))
        results = [await trial.of(model) for model in models]
    except ExaminationError as error:
        status = StepStatus.SKIPPED if isinstance(error, _UndecidedError) else StepStatus.FAILED
        return StepResult("trial", status, "it could not be run", (error.advice,))
    problems = tuple(problem for result in results for problem in result.problems)
    if len(results) == 1:
        return replace(results[0], notes=notes)
    hits = tuple(
        f"{client.quote(model)}: {r.summary}" for model, r in zip(models, results, strict=True) if not r.problems
    )
    summary = f"a new salt got a hit on {len(hits)} of {len(models)} models"
    return StepResult("trial", verdict(results), summary, problems, hits + notes)


class _SharedHitTrial:
    def __init__(self, client: DoctorClient, facts: ServerFacts, chunks: list[ListedChunk]) -> None:
        self._client, self._facts, self._chunks = client, facts, chunks
        self._is_gateway = facts.kind == "gateway"

    async def of(self, model: str) -> StepResult:
        for chunk in self._chunks:
            hit = await self._send(model, chunk)
            if hit.cached:
                summary = (
                    f"a new salt got {hit.cached:,} of {hit.prompt:,} prompt tokens from the chunk {chunk.id[:12]}"
                )
                return StepResult("trial", StepStatus.OK, summary)
        status, remedy = self._explain_miss(model, hit)
        message = f"{self._client.quote(model)} reports no cached token for a prompt that starts with a public chunk"
        return StepResult("trial", status, "a new salt got no hit", (Advice(message, remedy),))

    def _explain_miss(self, model: str, hit: _Hit) -> tuple[StepStatus, str]:
        if not self._is_gateway:
            return StepStatus.FAILED, "A match needs 64 tokens. `dedup plan` shows what a prompt of yours matches."
        warm = {one.url for one in self._facts.warming if one.model == model and one.holds_any}
        if any(model in r.models and r.trust_group is None and r.url not in warm for r in self._facts.healthy):
            return StepStatus.SKIPPED, "The router may have chosen a replica that is not warm. Warm them all first."
        if hit.cached is None:
            return StepStatus.FAILED, "Start vLLM with --enable-prompt-tokens-details, or it reports no hit."
        return StepStatus.FAILED, (
            "Try again, since a replica may just have lost its blocks. Then see its log, and check that its connector "
            "reads this gateway's vocabulary or shared state, and not a copy."
        )

    async def _send(self, model: str, chunk: ListedChunk) -> _Hit:
        text = (await read(self._client, f"/v1/chunks/{chunk.id}", _ChunkText)).text
        for halvings in range(_MAX_HALVINGS):
            answer = await self._from_cold_cache(model, *self._request(chunk, text[: len(text) >> halvings]))
            if answer.error("code") != "context_length_exceeded":
                break
        if answer.status != HTTPStatus.OK:
            raise await self._refusal(model, answer)
        cached = first_count(answer.document, "usage.prompt_tokens_details.cached_tokens")
        return _Hit(cached, first_count(answer.document, "usage.prompt_tokens") or 0)

    def _request(self, chunk: ListedChunk, text: str) -> tuple[str, Json]:
        if not chunk.opening:
            messages = [{"role": "system", "content": text}, {"role": "user", "content": "42"}]
            return "/v1/chat/completions", {"messages": messages}
        # An opening has its first token already, and vLLM would put another BOS before it.
        return "/v1/completions", {"prompt": text} | ({"add_special_tokens": False} if self._is_gateway else {})

    async def _from_cold_cache(self, model: str, path: str, body: Json) -> ServerAnswer:
        body = body | {"model": model, "max_tokens": 1}
        if self._is_gateway:
            # A gateway gives such a request a random salt whatever `narrow_by` says, and keeps no record of its text.
            # The connector sees only the salt, so it serves the request like any other.
            answer = await self._client.call(path, body | {"reuse": "off"}, seconds=REPLY_SECONDS)
            if answer.error("param") != "reuse":
                return answer
        await self._require_narrowing(model)
        return await self._client.call(path, body | _new_narrowing() | {"reuse": "exact"}, seconds=REPLY_SECONDS)

    async def _require_narrowing(self, model: str) -> None:
        """Plan random tokens under two narrowings. If the second matches the first, the policy ignores them."""
        body = {"model": model, "prompt": [10 + secrets.randbelow(90) for _ in range(_MARKER_TOKENS)]}
        for _ in range(2):
            plan = await read(self._client, "/v1/plan", _PlannedSegments, body | _new_narrowing())
        if any(segment.get("chunk") for segment in plan.segments):
            raise _UndecidedError(
                "The policy has narrow_by = [], so a hit could come from the admin's own cache",
                f'Set narrow_by = ["cache_salt"] under [tenants.{await _own_name(self._client)}] in the settings file.',
            )

    async def _refusal(self, model: str, answer: ServerAnswer) -> ExaminationError:
        """Without the error's message, in which an engine may quote the prompt."""
        if answer.error("param") == "reuse":
            remedy = f'Add "exact" to reuse under [tenants.{await _own_name(self._client)}] in the settings file.'
            return _UndecidedError("The admin's policy does not allow exact reuse", remedy)
        code = answer.error("code") or ""
        status = f"{answer.status} {code}" if code.isidentifier() else answer.status
        message = self._client.quote(f"The request for {model} got {status}")
        if answer.status == HTTPStatus.TOO_MANY_REQUESTS:
            return _UndecidedError(message, "Try again in a minute, or raise the admin's limits.")
        return ExaminationError(message, "See the logs of the server and its backends.")


def _warm_models(facts: ServerFacts) -> list[str]:
    """The admin is in no trust group. Nor can a hit prove anything where a replica's cache may ignore salts."""
    open_replicas = {replica.url: replica for replica in facts.healthy if replica.trust_group is None}
    unsure = list(filter(_may_ignore_salts, open_replicas.values()))
    warm = (one.model for one in facts.warming if one.holds_any and one.url in open_replicas)
    return [model for model in dict.fromkeys(warm) if not any(model in replica.models for replica in unsure)]


def _may_ignore_salts(replica: ReportedReplica) -> bool:
    return any(found not in ("salted", "absent") for path, found in replica.isolation.items() if "completions" in path)


async def _likeliest_chunks(client: DoctorClient) -> list[ListedChunk]:
    """The public chunk that is first to get room in a connector, and the longest, in case that one is too short."""
    if not (chunks := (await read(client, "/v1/chunks?scope=public", _ChunkList)).data):
        raise _UndecidedError("No chunk is public, and a new tenant is in no group", "Publish one: `dedup vocab add`.")
    first = min(chunks, key=lambda chunk: (not chunk.opening, chunk.published_at))
    longest = max(chunks, key=lambda chunk: chunk.characters)
    return [first] if first is longest else [first, longest]


async def _require_mode_on(client: DoctorClient) -> tuple[str, ...]:
    """The connector serves only the mode `on`, and the doctor switches no mode. Returns notes for the result."""
    modes = await read(client, "/admin/modes", _RolloutModes)
    mode_of = {name: modes.tenants.get(name, modes.default) for name in (ADMIN, LOCAL)}
    if set(mode_of.values()) != {"on"} and mode_of[name := await _own_name(client)] != "on":
        raise _UndecidedError(
            f"The trial runs as {name}, whose mode {mode_of[name]} gets nothing from the connector",
            f"Run `dedup tenant mode on {name}`, which changes nothing for any other tenant.",
        )
    if modes.default == "on":
        return ()
    return (f"The default mode is {modes.default}, which gets no such hit: `dedup tenant mode on --default` ends that",)


async def _own_name(client: DoctorClient) -> str:
    """A server without keys ignores the one that it is sent."""
    is_keyless = not client.has_key or (await client.call("/v1/audit?limit=1", with_key=False)).status == HTTPStatus.OK
    return LOCAL if is_keyless else ADMIN


def _new_narrowing() -> Json:
    """Every field that a policy may narrow by."""
    value = f"doctor-{secrets.token_hex(16)}"
    return {"cache_salt": value, "prompt_cache_key": value, "user": value, "metadata": {"user_id": value}}
