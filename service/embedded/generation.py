"""Runs a request's choices, each on the engine or from the reply cache."""

import asyncio
import hashlib
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial

import orjson

from dedup import DedupError
from dedup.identity import digest
from dedup.planning.opening_use import OpeningUse
from dedup.planning.rendering import prompt_of
from dedup.requests.options import SamplingParams
from dedup.requests.reader import Api
from gpu import Delta, Engine, Request, Usage
from gpu.request import EngineRequest
from service.embedded.constraints import constraint_of
from service.embedded.reply_cache import CachedReply, ReplyCache, WritePermit
from service.http.state import ServerState
from service.http.tracing.record import RequestRecord
from service.protocol.errors import ApiError
from service.protocol.parsing.reply import ReplyParser, ReplySyntax
from service.protocol.request import GenerationRequest, Json, Prompt
from service.protocol.transcript import ChoiceUpdate, Finish, TextDelta, TokenLogprob, Transcript
from service.savings.ledger import AsSent, ReplyReuse
from service.tenancy.caller import Caller

Events = AsyncGenerator[TextDelta | Finish, None]


@dataclass(frozen=True)
class EmbeddedContext:
    """What the embedded server's handlers share."""

    state: ServerState
    engine: Engine
    model: str
    syntax: ReplySyntax
    replies: ReplyCache = field(default_factory=ReplyCache)
    started_at: int = field(default_factory=lambda: int(time.time()))


@dataclass(frozen=True)
class _ChoiceJob:
    prompt: Prompt
    options: Json
    key: bytes | None  # In the reply cache, if it may be kept there.


class Generation:
    """The work of one HTTP request: an engine request, or a cached reply, for each of its choices.

    Call `start`, and read `updates`, inside `with generation.running()`.
    """

    def __init__(
        self,
        context: EmbeddedContext,
        caller: Caller,
        parsed: GenerationRequest,
        body: Json,
        api: Api | None,
        record: RequestRecord,
    ) -> None:
        self._record = record
        self._as_sent = (body, api) if api and parsed.arranged and any(parsed.arranged.values()) else None
        self._state, self._engine, self._replies = context.state, context.engine, context.replies
        self._caller, self._parsed, self._syntax = caller, parsed, context.syntax
        self._reuse, self._salt = caller.reuse(parsed.reuse), caller.salt(body)
        defaults: Json = {"temperature": 1.0, "max_tokens": self._engine.context_limit_for(caller.tenant)}
        self._sampling = SamplingParams(**defaults | self._engine.model_sampling | parsed.sampling)
        self._requests: list[Request] = []
        self._streams: list[Events] = []
        self._permit: WritePermit | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Hold the request's places in the queues, and on exit cancel whatever is unfinished."""
        with ExitStack() as stack:
            stack.enter_context(self._state.admit(self._caller, self._parsed.choice_count))
            if seconds := self._seconds_in_reply_cache():
                self._permit = stack.enter_context(self._replies.permit(self._caller.tenant, seconds))
            try:
                yield
            finally:
                for request in self._requests:
                    request.cancel()

    async def start(self) -> Transcript:
        """Submit every choice. Raises `DedupError` for whatever the engine refuses."""
        tenant, workers = self._caller.tenant, self._state.workers
        prompt_tokens, prompt_ends = [], []
        for job in await workers.run(tenant, self._jobs):
            if job.key and (reply := self._replies.get(tenant, job.key)):
                prompt_tokens.append(reply.finish.usage.prompt_tokens)
                prompt_ends.append(reply.prompt_end)
                self._streams.append(self._replayed(reply))
            else:
                request, opening = await workers.run(tenant, partial(self._submit, job))
                prompt_tokens.append(request.prompt_tokens)
                prompt_ends.append(request.prompt_end)
                self._streams.append(self._generated(request, opening, job.key))
        parsers = await workers.run(tenant, lambda: [ReplyParser(self._parsed, self._syntax, e) for e in prompt_ends])
        return Transcript(self._parsed, self._reuse, prompt_tokens, parsers)

    async def updates(self, transcript: Transcript) -> AsyncGenerator[ChoiceUpdate, None]:
        """Add the choices' tokens to the transcript as they arrive. Raises `EngineError` if a choice fails."""
        pending = {asyncio.ensure_future(anext(stream, None)): index for index, stream in enumerate(self._streams)}
        try:
            while pending:
                done, _ = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    index = pending.pop(task)
                    if (event := task.result()) is not None:
                        yield transcript.add(index, event)
                        pending[asyncio.ensure_future(anext(self._streams[index], None))] = index
        finally:
            for task in pending:
                task.cancel()
            await asyncio.gather(*pending, return_exceptions=True)
            for stream in self._streams:
                await stream.aclose()

    def _seconds_in_reply_cache(self) -> float:
        """How long to cache the reply: 0 unless it is deterministic and `exact`.

        A blended reply depends on what happens to be cached, and `off` asks that nothing be reused.
        """
        policy, sampling = self._caller.policy, self._sampling
        if self._reuse != "exact" or (sampling.temperature and sampling.seed is None):
            return 0
        retention = policy.retention_seconds
        return policy.reply_cache_seconds if retention is None else min(policy.reply_cache_seconds, retention)

    def _jobs(self) -> list[_ChoiceJob]:
        parsed, jobs = self._parsed, []
        shared = {
            "tools": parsed.tools.offered or None,
            "chat_template_kwargs": parsed.chat_template_kwargs,
            "json_schema": constraint_of(parsed),
            "keep_special": self._syntax.markers(parsed),
            "reuse": self._reuse,
            "tolerance": parsed.tolerance,
            "salt": self._salt,
            "keep": self._caller.policy.retention_seconds != 0,
            "profile": self._caller.policy.profile,
            "truncate_reply": True,
        }
        shared |= asdict(self._sampling)
        seed = self._sampling.seed
        for prompt in parsed.prompts:
            for number in range(parsed.choices_per_prompt):
                options = shared | {"seed": None if seed is None else (seed + number) % 2**64}
                key = _key(prompt, options, parsed.logprobs) if self._permit else None
                jobs.append(_ChoiceJob(prompt, options, key))
        return jobs

    def _submit(self, job: _ChoiceJob) -> tuple[EngineRequest, OpeningUse]:
        request = self._engine.submit(job.prompt, tenant=self._caller.tenant, **job.options)
        self._requests.append(request)  # Here, since a cancelled handler never gets the return value.
        assert isinstance(request, EngineRequest)
        return request, request.opening_use()

    async def _generated(self, request: EngineRequest, opening: OpeningUse, key: bytes | None) -> Events:
        deltas = []
        async for delta in request:
            deltas.append(TextDelta(delta.text, self._logprob(delta) if self._parsed.logprobs else None))
            yield deltas[-1]
        reply = request.result()
        self._state.metrics.chunk_tokens.update(reply.chunk_tokens)
        await self._count(
            reply.usage, len(reply.tokens), reply.first_token_seconds, opening, request.newly_moved_tokens
        )
        finish = Finish(reply.finish_reason, reply.stop_string, len(reply.tokens), reply.usage, reply.miss_reason)
        if self._reuse == "blend":
            finish = replace(finish, estimated_kl=reply.estimated_kl)
        if key and self._permit:
            kept = deltas if self._parsed.logprobs else [TextDelta(reply.text)]
            self._replies.put(self._permit, key, CachedReply(kept, finish, request.prompt_end))
        yield finish

    async def _replayed(self, reply: CachedReply) -> Events:
        for delta in reply.deltas:
            yield delta
        count = reply.finish.usage.prompt_tokens
        usage = Usage(prompt_tokens=count, cached_tokens=count, moved_tokens=0, computed_tokens=0)
        await self._count(usage, 0, 0.0, OpeningUse())
        yield replace(reply.finish, usage=usage, miss_reason=None, replayed=True)

    async def _count(
        self, usage: Usage, generated: int, first_token_seconds: float, opening: OpeningUse, newly_moved: int = 0
    ) -> None:
        tenant, is_kept = self._caller.tenant, self._caller.policy.retention_seconds != 0
        cache = digest(salt=ascii(self._salt))[:16] if is_kept else None
        reuse = ReplyReuse(tenant, usage.prompt_tokens, usage.cached_tokens, newly_moved, opening, cache=cache)
        if self._as_sent and self._state.savings.own_prefix(reuse) < reuse.prefix_tokens:
            as_sent = await self._state.workers.run(tenant, lambda: self._plan_as_sent(usage.prompt_tokens))
            reuse = reuse._replace(as_sent=as_sent)
        self._state.metrics.record(tenant, usage, generated, first_token_seconds)
        self._state.metrics.record_use(opening)
        self._state.count_reuse(reuse)
        self._record.add_reply(usage, generated, first_token_seconds)

    def _plan_as_sent(self, arranged_tokens: int) -> AsSent | None:
        assert self._as_sent is not None
        planner, tenant, policy = self._state.planner_for(None), self._caller.tenant, self._caller.policy
        try:
            prompt = prompt_of(self._state.backend.read_chat(*self._as_sent, policy), planner.encoder.template)
            tokens = planner.plan(**prompt._asdict(), tenant=tenant, keep=False).tokens
        except (ApiError, DedupError):  # A template may refuse it as it was sent.
            return None
        return AsSent(planner.catalog.for_tenant(tenant).longest_prefix(tokens)[1], arranged_tokens - len(tokens))

    def _logprob(self, delta: Delta) -> TokenLogprob:
        decode = self._engine.decode
        alternatives = tuple(TokenLogprob(decode([token]), logprob) for token, logprob in delta.top_logprobs)
        return TokenLogprob(decode([delta.token]), delta.logprob, alternatives)


def _key(*parts: object) -> bytes:
    return hashlib.sha256(orjson.dumps(parts, option=orjson.OPT_NON_STR_KEYS)).digest()
