"""The engine's public face."""

import asyncio
import os
from collections.abc import Iterable, Sequence
from typing import Any, Self, Unpack

import torch

from dedup import Cord, DedupError, Vocabulary
from dedup.blend.rules import DEFAULT_TOLERANCE
from dedup.errors import require_int
from dedup.identity import require_name
from dedup.text.encoder import Prompt
from dedup.text.loading import TokenizerSource
from dedup.text.messages import TemplateKwargs, Tool
from dedup.tokens import checked_token_ids
from gpu.engine.config import EngineConfig
from gpu.engine.core import EngineCore
from gpu.merging import Merger
from gpu.model.loading import ModelSource, load_model
from gpu.options import PromptOptions, ReplyOptions, RequestOptions
from gpu.outputs import Prefill, Reply, SpotChecks, Stats
from gpu.request import Request
from gpu.tiers.config import Tiers

MERGES_PER_TURN = 2  # Pages between two passes.


class Engine:
    """Serves one model to many tenants from one pool of `kv_tokens` slots.

    By default the pool takes a CUDA device's free memory, and elsewhere has 32,768 slots.
    `model` is `NAME[@REVISION]` on the hub, a folder, or a loaded model, which shares its weights and stays usable.
    `blend` recomputes moved tokens until it estimates the KL divergence from a full prefill to be within `tolerance`;
    or else a fixed share `repair` of them. `calibration` is a file from `dedup calibrate`, which scales that estimate.
    The share `spot_checks` of blended replies is also computed in full, which tightens a tenant that is too far.
    `step_tokens` and `seats` bound one pass's tokens and requests.
    With `max_stall`, prefill makes a pass at most that many times longer for the requests that are decoding.
    `tiers` keep what leaves the pool. In idle time, predicted chunks may take the share `speculation` of it.
    `attention` is "triton" (the default on CUDA), "numba" (on the CPU) or "torch". While `reproducible`, logits under
    "off" and "exact" are bit-identical cold or warm, alone or in any batch. Thread-safe: requests share passes.
    """

    def __init__(
        self,
        model: ModelSource,
        vocabulary: Vocabulary | None = None,
        *,
        kv_tokens: int | None = None,
        tokenizer: TokenizerSource | None = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        tolerance: float = DEFAULT_TOLERANCE,
        repair: float | None = None,
        step_tokens: int | None = None,
        seats: int | None = None,
        max_stall: float | None = None,
        attention: str | None = None,
        reproducible: bool = True,
        cuda_graphs: bool = True,
        tiers: Tiers | None = None,
        speculation: float = 0.0,
        calibration: str | os.PathLike[str] | None = None,
        spot_checks: float = 0.0,
    ) -> None:
        config = EngineConfig(
            kv_tokens,
            tolerance,
            repair,
            step_tokens,
            seats,
            max_stall,
            attention,
            reproducible,
            cuda_graphs,
            tiers,
            speculation,
            calibration,
            spot_checks,
        )
        if not isinstance(vocabulary, Vocabulary | None):
            raise DedupError(f"vocabulary must be a Vocabulary, not {type(vocabulary).__name__}")
        vocabulary = Vocabulary() if vocabulary is None else vocabulary
        self._core = core = EngineCore(load_model(model, device, dtype, reproducible), tokenizer, vocabulary, config)
        self._loop, self._store, self._storage = core.loop, core.store, core.storage

    @property
    def context_limit(self) -> int:
        """The most tokens that a prompt and its reply may have together, for a tenant without limits of its own."""
        return min(self._core.context.context_limit, self._store.room_for(None))

    @property
    def model_sampling(self) -> dict[str, Any]:
        """The sampling options that the model's generation config sets. A request has them only if you pass them."""
        return dict(self._core.sampling_defaults)

    @property
    def tokenizer(self) -> Any:
        """The model's `transformers` tokenizer."""
        return self._core.loaded_tokenizer

    @property
    def is_calibrated(self) -> bool:
        """Whether blend's estimate has a scale for this model. Without one, blend is cautious and saves little."""
        return self._core.is_calibrated

    @property
    def blend_scale(self) -> float:
        """The factor from blend's estimate to KL divergence: the model's calibration, or else a cautious one."""
        return self._core.context.kl_scale

    @property
    def is_device_lost(self) -> bool:
        """Whether a fault has killed the CUDA context. Every request then fails until the process is restarted."""
        return self._core.runner.is_device_lost()

    def context_limit_for(self, tenant: str) -> int:
        """The least of the model's context, the pool without pins and others' reserves, and the tenant's quota."""
        return self._core.limit_for(tenant)[0]

    def generate(self, prompt: Prompt | Cord, *, tenant: str, **options: Unpack[ReplyOptions]) -> Reply:
        """Answer a string (used as it is), chat messages, token IDs or a cord.

        `reuse` is "off", "exact" (the longest prefix that is published or the tenant's own) or "blend" (that, and
        every matched run, approximately). Without `max_tokens`, the reply ends at 256 tokens or at the context limit.
        """
        reply: Reply = self._loop.run(self._core.reply_job(prompt, tenant, RequestOptions(**options)))
        return reply

    async def agenerate(self, prompt: Prompt | Cord, *, tenant: str, **options: Unpack[ReplyOptions]) -> Reply:
        """`generate` without blocking the event loop. Cancelling the task cancels the request."""
        request = await self.asubmit(prompt, tenant=tenant, **options)
        async for _ in request:
            pass
        return request.result()

    def submit(self, prompt: Prompt | Cord, *, tenant: str, **options: Unpack[ReplyOptions]) -> Request:
        """Check and queue what `generate` would answer. Iterate over the request, or call `step`, to run it."""
        return self._loop.queue(self._core.reply_job(prompt, tenant, RequestOptions(**options)))

    async def asubmit(self, prompt: Prompt | Cord, *, tenant: str, **options: Unpack[ReplyOptions]) -> Request:
        """`submit`, with tokenising in a thread. The request starts at once."""
        job = await asyncio.to_thread(self._core.reply_job, prompt, tenant, RequestOptions(**options))
        request = self._loop.queue(job)
        self._loop.step_in_background()
        return request

    def step(self) -> bool:
        """Run one pass of at most `step_tokens` over the submitted requests. Returns whether any is unfinished."""
        return self._loop.step()

    def prefill(self, prompt: Prompt | Cord, *, tenant: str, **options: Unpack[PromptOptions]) -> Prefill:
        """Compute a prompt and copy its KV out. The copy is the caller's: using it changes nothing in the pool."""
        if unknown := options.keys() - PromptOptions.__optional_keys__:
            raise TypeError(f"prefill() got an unexpected keyword argument {min(unknown)!r}")
        state: Prefill = self._loop.run(self._core.prefill_job(prompt, tenant, RequestOptions(**options)))
        return state

    def count_tokens(
        self,
        prompt: Prompt,
        *,
        tenant: str,
        tools: Sequence[Tool] | None = None,
        chat_template_kwargs: TemplateKwargs | None = None,
    ) -> int:
        """The prompt's length, even past the context limit. Keeps nothing."""
        return self._core.planner.encoder.count(prompt, tools, tenant, chat_template_kwargs)

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of some tokens, special ones included."""
        tokenizer, id_count = self._core.planner.encoder.tokenizer, self._core.id_count
        return tokenizer.decode(checked_token_ids(tokens, id_count).tolist()) if len(tokens) else ""

    def warm(self, chunk_ids: str | Iterable[str], *, pin: bool = False, blend: bool = False) -> int:
        """Build published chunks now, each as far as the context limit, and return how many tokens that took.

        With `blend`, it also builds the movable copies, which otherwise wait for the first request that moves them.
        With `pin` they stay until `unpin`, or until they are removed from the vocabulary.
        """
        copies = (False, True) if blend else (False,)
        jobs = [
            self._core.warm_job(chunk_id, pin, is_movable) for chunk_id in _several(chunk_ids) for is_movable in copies
        ]
        built = sum(map(self._loop.run, jobs))
        if self._storage:
            self._storage.flush()
        return int(built)

    def warm_schemas(self) -> None:
        """Prepare for `json_schema` now. Otherwise its first use pauses every request, for a second or more."""
        self._core.constraints.prepare()

    def unpin(self, chunk_ids: str | Iterable[str]) -> None:
        named = set(_several(chunk_ids))
        with self._loop.locked():
            self._store.unpin(lambda chunk: chunk.id in named)

    @property
    def pinned(self) -> frozenset[str]:
        return frozenset(copy.chunk.id for copy in self._store.pins)

    def set_limits(self, tenant: str, *, quota_tokens: int | None = None, reserved_tokens: int = 0) -> None:
        """A tenant caches, and runs at once, at most `quota_tokens`. Others never evict its `reserved_tokens`."""
        require_name("a tenant", tenant)
        require_int("reserved_tokens", reserved_tokens, 0)
        if quota_tokens is not None:
            require_int("quota_tokens", quota_tokens, max(reserved_tokens, 2))
        with self._loop.locked():
            self._store.set_limits(tenant, quota_tokens, reserved_tokens)
            if self._storage and quota_tokens is not None:
                self._storage.forget(tenant, chunks_too=True)

    def forget(self, tenant: str) -> bool:
        """Drop a tenant's cached KV, history and tokenised text. Its requests under way finish, and keep nothing.

        Returns False, with a warning, if a file of its blocks may be left on disk. Another call tries again.
        """
        self._core.planner.forget(tenant)
        if self._storage is None:
            return True
        self._storage.flush()
        return not self._storage.has_leftovers(tenant)

    def merge(self) -> int:
        """Keep one copy of the prefixes that tenants have each computed, and return how many tokens that freed.

        Requests go on meanwhile. Call it on a timer: after each request, it would tie freed memory to that request.
        """
        merger, freed = Merger(self._store, self._core.runner.kv), 0
        with self._loop.locked():
            duplicates = merger.duplicates()
        while duplicates:
            with self._loop.locked():
                freed += sum(merger.merge(*duplicates.pop()) for _ in range(min(len(duplicates), MERGES_PER_TURN)))
        return freed

    def refresh(self) -> None:
        """Free the KV of removed chunks now, and not at the next request."""
        self._loop.refresh()

    def stats(self) -> Stats:
        """For the operator only: these figures depend on every tenant's traffic."""
        with self._loop.locked():
            core, pool = self._core, self._store.pool
            more = {"useful_prefetched_tokens": pool.prefetch_hits, "wasted_prefetched_tokens": pool.prefetch_wasted}
            more |= {"preemptions": core.scheduler.preemptions, "swapped_tokens": len(core.context.swap)}
            more |= self._storage.stats() if self._storage else {}
            slots = pool.capacity, pool.free, pool.cached, pool.in_use, pool.peak
            return Stats(*slots, core.context.builder.built_tokens, core.runner.kv.bytes_per_token, pool.merged, **more)

    def tenant_tokens(self) -> dict[str, int]:
        """For the operator only: the logical size of each tenant's cache."""
        with self._loop.locked():
            return {tenant: quota.size for tenant, quota in self._store.quotas.items() if quota.size}

    def spot_checks(self) -> dict[str, SpotChecks]:
        """For the operator only: what each tenant's checks have measured. It never waits for a pass."""
        return self._core.spot_checker.by_tenant() if self._core.spot_checker else {}

    def host_bytes(self, tenant: str) -> int:
        """An estimate of the host memory, beside KV, that `forget` would free. It never waits for a pass."""
        return self._core.planner.tenants.host_bytes(tenant)

    def close(self) -> None:
        """Fail the requests under way, stop the background thread, and take no more."""
        self._loop.close()
        if self._storage:
            self._storage.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _several(chunk_ids: str | Iterable[str]) -> Iterable[str]:
    return chunk_ids if isinstance(chunk_ids, Iterable) and not isinstance(chunk_ids, str) else [chunk_ids]
