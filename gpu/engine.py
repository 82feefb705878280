"""The engine's public face."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from dedup import Cord, DedupError, PromptError, Vocabulary, VocabularyError
from dedup.blending import DEFAULT_REPAIR, TAIL
from dedup.catalog import Catalog
from dedup.errors import is_number, require_int
from dedup.text.encoder import Prompt, PromptEncoder
from dedup.text.loading import TokenizerSource, load_tokenizer, numeral_tokenizer
from dedup.text.messages import Tool
from gpu.building import Builder
from gpu.intake import Intake, Reuse
from gpu.jobs import PromptJob, WarmJob, Workshop
from gpu.layout import Limits
from gpu.model.batch import Batch
from gpu.model.runner import ModelRunner
from gpu.model.support import ModelSource, load_model
from gpu.results import Prefill, Reply, Request, Stats
from gpu.sampling import Sampler
from gpu.scheduler import Job, Scheduler
from gpu.store.block_store import BlockStore
from gpu.withdrawal import Withdrawals

DEFAULT_MAX_TOKENS = 256
MAX_RUNNING = 64
_LOCK_POLL_SECONDS = 0.005


class Engine:
    """Serves one model to many tenants from one pool of `kv_tokens` slots.

    `model` is a Hugging Face name, a folder, or a loaded model, whose weights are shared and which stays usable.
    `repair` is the share of newly moved tokens that `blend` recomputes. `step_tokens` is the budget of one pass.
    `attention` is "triton" (the default on CUDA) or "torch". Safe between threads, whose requests share passes.
    """

    def __init__(
        self,
        model: ModelSource,
        vocabulary: Vocabulary | None = None,
        *,
        kv_tokens: int = 32_768,
        tokenizer: TokenizerSource | None = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        repair: float = DEFAULT_REPAIR,
        step_tokens: int = 2048,
        attention: str | None = None,
    ) -> None:
        require_int("kv_tokens", kv_tokens, 2)
        require_int("step_tokens", step_tokens, 2 * TAIL)
        if not is_number(repair) or not 0 <= repair <= 1:
            raise DedupError(f"repair must be a share from 0 to 1, not {repair!r}")
        if not isinstance(vocabulary, Vocabulary | None):
            raise DedupError(f"vocabulary must be a Vocabulary, not {type(vocabulary).__name__}")
        self._vocabulary = Vocabulary() if vocabulary is None else vocabulary
        loaded = load_model(model, device, dtype)
        id_count = loaded.get_input_embeddings().num_embeddings
        if tokenizer is None:
            tokenizer = loaded.name_or_path or numeral_tokenizer(id_count)
        loaded_tokenizer = load_tokenizer(tokenizer)
        limit = min(loaded.config.max_position_embeddings, kv_tokens)

        self._limit_cause = "the model's context" if limit < kv_tokens else "kv_tokens"
        self._encoder = PromptEncoder(loaded_tokenizer, limit, self._limit_cause, 2 * kv_tokens, id_count)
        self._catalog = Catalog(self._vocabulary, self._encoder.tokenizer, self._encoder.template.header)
        self._intake = Intake(self._encoder, self._catalog, id_count)
        runner = ModelRunner(loaded, kv_tokens, limit, attention)
        store = BlockStore(kv_tokens)
        self._shop = Workshop(
            store,
            Builder(store),
            runner,
            Withdrawals(self._catalog, store),
            self._encoder.tokenizer,
            Limits(kv_tokens, limit, float(repair)),
            _stop_tokens(loaded, loaded_tokenizer),
        )
        max_running = min(MAX_RUNNING, step_tokens - TAIL)  # A probe always fits beside everyone's decoding.
        batch = Batch(store.pool, step_tokens, max_running * limit, runner.group, runner.device)
        self._scheduler = Scheduler(runner, batch, max_running)
        self._lock = threading.RLock()

    @property
    def context_limit(self) -> int:
        """The most tokens that a prompt and its reply may have together: the lesser of the model's and the pool's."""
        return self._shop.limits.context

    def generate(
        self,
        prompt: Prompt | Cord,
        *,
        tenant: str,
        tools: Sequence[Tool] | None = None,
        reuse: Reuse = "exact",
        max_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int | None = None,
        seed: int | None = None,
    ) -> Reply:
        """Answer a string (used as it is), chat messages, token IDs or a cord.

        `reuse` is "off", "exact" (the longest prefix that is published or the tenant's own) or "blend" (that, and
        every matched run, approximately). Without `max_tokens`, the reply ends at 256 tokens or at the context limit.
        """
        request = self.submit(
            prompt,
            tenant=tenant,
            tools=tools,
            reuse=reuse,
            max_tokens=max_tokens,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            seed=seed,
        )
        self._wait_for(request)
        return request.result()

    def submit(
        self,
        prompt: Prompt | Cord,
        *,
        tenant: str,
        tools: Sequence[Tool] | None = None,
        reuse: Reuse = "exact",
        max_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int | None = None,
        seed: int | None = None,
    ) -> Request:
        """Check and queue what `generate` would answer, for `step` to work on."""
        request = Request()
        sampler = Sampler(temperature, top_p, top_k, seed)
        if max_tokens is not None:
            require_int("max_tokens", max_tokens, 1)
        order = self._intake.order(prompt, tools, tenant, reuse)
        room = self.context_limit - len(order.prompt)
        if (max_tokens or 1) > room:
            raise PromptError(
                f"the prompt's {len(order.prompt):,} tokens and {max_tokens or 1:,} to generate are "
                f"past the context limit of {self.context_limit:,} ({self._limit_cause})"
            )
        job = PromptJob(self._shop, request, order, max_tokens or min(DEFAULT_MAX_TOKENS, room), sampler)
        return self._queue(job)

    def step(self) -> bool:
        """Run one pass of at most `step_tokens` over the submitted requests. Returns whether any is unfinished."""
        with self._up_to_date():
            self._scheduler.step()
            return bool(self._scheduler.running or self._scheduler.waiting)

    def cancel(self, request: Request) -> None:
        """End a request and free its slots. Does nothing if it is done."""
        with self._lock:
            self._scheduler.cancel(request)

    def prefill(
        self, prompt: Prompt | Cord, *, tenant: str, tools: Sequence[Tool] | None = None, reuse: Reuse = "exact"
    ) -> Prefill:
        """Compute a prompt and copy its KV out. The copy is the caller's: using it changes nothing in the pool."""
        job = PromptJob(self._shop, Request(), self._intake.order(prompt, tools, tenant, reuse), 0, None)
        state: Prefill = self._wait_for(self._queue(job))
        return state

    def warm(self, chunk_ids: str | Iterable[str]) -> int:
        """Build published chunks now, each as far as the context limit, and return how many tokens that took."""
        jobs = []
        for chunk_id in (
            chunk_ids if isinstance(chunk_ids, Iterable) and not isinstance(chunk_ids, str) else [chunk_ids]
        ):
            scope = self._vocabulary.get(chunk_id).scope
            chunk = self._catalog.for_scopes([scope], self._catalog.listing(), wait=True).get(chunk_id)
            if chunk is None:
                raise VocabularyError(f"the chunk {chunk_id} has just been removed")
            if not self._intake.can_build(chunk):
                raise VocabularyError(f"the chunk {chunk_id} holds a token that the model has no embedding for")
            jobs.append(WarmJob(self._shop, chunk, self.context_limit))
        return sum(self._wait_for(self._queue(job)) for job in jobs)

    def forget(self, tenant: str) -> None:
        """Drop a tenant's cached KV, history and tokenised text. Its running requests finish, and keep nothing."""
        with self._lock:
            self._encoder.forget(tenant)
            self._shop.store.forget(tenant)

    def stats(self) -> Stats:
        """For the operator only: these figures depend on every tenant's traffic."""
        with self._up_to_date():
            shop, pool = self._shop, self._shop.store.pool
            built, size = shop.builder.built_tokens, shop.runner.bytes_per_token
            return Stats(pool.capacity, pool.free, pool.cached, pool.in_use, pool.peak, built, size)

    @contextmanager
    def _up_to_date(self) -> Iterator[None]:
        while not self._catch_up(timeout=-1):
            pass
        try:
            yield
        finally:
            self._lock.release()

    def _catch_up(self, timeout: float) -> bool:
        """Try to take the lock, and to bring the store up to date with the vocabulary. If True, the caller holds it."""
        change, applied = self._shop.withdrawals.read(), False
        if self._lock.acquire(timeout=timeout):
            try:
                applied = self._shop.withdrawals.apply(change)
            finally:
                if not applied:
                    self._lock.release()
        return applied

    def _queue(self, job: Job) -> Request:
        self._scheduler.waiting.append(job)
        return job.request

    def _wait_for(self, request: Request) -> Any:
        try:
            while not request.done:
                # While another thread steps, it works on this request too, and may finish it.
                if self._catch_up(_LOCK_POLL_SECONDS):
                    try:
                        self._scheduler.step()
                    finally:
                        self._lock.release()
        finally:
            if not request.done:
                self.cancel(request)
        return request._value()


def _stop_tokens(model: Any, tokenizer: Any) -> frozenset[int]:
    stop = model.generation_config.eos_token_id
    stop = tokenizer.eos_token_id if stop is None else stop
    return frozenset([stop] if isinstance(stop, int) else stop or ())
