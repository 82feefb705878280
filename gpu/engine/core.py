"""Assembles an engine from its parts, and turns calls into jobs for its scheduler."""

from dataclasses import replace
from functools import partial
from typing import Any

from dedup import Cord, PromptError, Vocabulary, VocabularyError
from dedup.blend.calibration import CAUTIOUS_SCALE, find_scale
from dedup.blend.movable import MovableRecipe
from dedup.blend.policy import RepairPolicy
from dedup.blend.rules import TAIL
from dedup.errors import PromptTooLongError, require_int
from dedup.identity import require_name
from dedup.per_tenant import require_salt
from dedup.planning.planner import CordPlanner
from dedup.prediction import Predictor
from dedup.text.encoder import Prompt, PromptEncoder
from dedup.text.loading import TokenizerSource, load_tokenizer, numeral_tokenizer
from gpu.attention.batch import Capacity
from gpu.engine.config import EngineConfig
from gpu.engine.loop import EngineLoop
from gpu.engine.sizing import default_kv_tokens
from gpu.inputs import InputProcessor, ProcessedPrompt
from gpu.kvcache.block_store import BlockStore, ChunkCopy
from gpu.kvcache.swap import SwapSpace
from gpu.model.identity import model_fingerprint
from gpu.model.runner import ModelRunner
from gpu.model.token_ids import require_embeddings, stop_tokens
from gpu.options import RequestOptions
from gpu.prefetch.prefetcher import Prefetcher
from gpu.prefetch.queue import PrefetchQueue
from gpu.quality.spot_checks import SpotChecker
from gpu.request import EngineRequest
from gpu.sampling.detokenizer import Detokenizer
from gpu.sampling.grammar import JsonConstraints
from gpu.sampling.params import SamplingState, model_defaults
from gpu.sampling.reply_writer import ReplyWriter
from gpu.scheduler.building import ChunkBuilder
from gpu.scheduler.executor import Executor
from gpu.scheduler.jobs import EngineContext, PromptJob, WarmJob
from gpu.scheduler.pacing import Pacer
from gpu.scheduler.scheduler import Scheduler
from gpu.scheduler.vocabulary_sync import VocabularySync
from gpu.scheduler.work import Job
from gpu.tiers.opening import open_tiers

DEFAULT_MAX_TOKENS = 256
DEFAULT_SEATS = 64
PROMPT_END_TOKENS = 32  # More than any chat template's generation prompt has.
MOST_REMEMBERED_TOKENS = 2**20  # Of each tenant's tokenised text. It is in host memory, however large the card is.


class EngineCore:
    """The parts of one engine, wired together. `Engine` wraps it; benchmarks use it to reach those parts.

    It is not exported, and may change in any release.
    """

    def __init__(
        self, model: Any, tokenizer: TokenizerSource | None, vocabulary: Vocabulary, config: EngineConfig
    ) -> None:
        self.id_count = id_count = model.get_input_embeddings().num_embeddings
        source = (model.name_or_path or numeral_tokenizer(id_count)) if tokenizer is None else tokenizer
        self.loaded_tokenizer = loaded_tokenizer = load_tokenizer(source)
        require_embeddings(loaded_tokenizer, id_count)
        step_tokens = config.step_tokens or max(512 if model.device.type == "cpu" else 2048, 2 * (config.seats or 0))
        seats = config.seats or min(DEFAULT_SEATS, step_tokens - TAIL)  # A probe always fits beside all the decoding.
        tiers = config.tiers
        tiers = tiers if tiers and (tiers.host_tokens or tiers.disk or tiers.fleet) else None
        kv_tokens = config.kv_tokens or default_kv_tokens(
            model, step_tokens=step_tokens, seats=seats, attention=config.attention, has_tiers=tiers is not None
        )
        limit = min(model.config.max_position_embeddings, kv_tokens)
        self._limit_cause = "the model's context" if limit < kv_tokens else "kv_tokens"

        remembered = max(min(2 * kv_tokens, MOST_REMEMBERED_TOKENS), 2 * limit)
        encoder = PromptEncoder(loaded_tokenizer, limit, self._limit_cause, remembered, id_count)
        self._vocabulary, self.planner = vocabulary, CordPlanner(vocabulary, encoder)
        self.inputs, catalog = InputProcessor(self.planner, id_count), self.planner.catalog
        self._stop_tokens = stop_tokens(model, loaded_tokenizer)
        self.sampling_defaults = model_defaults(model.generation_config)
        self.constraints = JsonConstraints(encoder.tokenizer, id_count, self._stop_tokens, encoder.tenants)

        self.fingerprint = model_fingerprint(model)  # Before the runner swaps its layers.
        scale = find_scale(self.fingerprint, config.calibration)
        self.is_calibrated, recipe = scale is not None, MovableRecipe(encoder.tokenizer, catalog.header, id_count)
        self.runner = runner = ModelRunner(model, kv_tokens, limit, config.attention, config.reproducible)
        self.store = store = BlockStore(kv_tokens, recipe.identity)
        listing, fingerprint = catalog.listing(), encoder.tokenizer.fingerprint
        batch = runner.new_batch(store.pool, Capacity(step_tokens, seats, limit), config.cuda_graphs)
        self.storage = storage = None
        if tiers:
            self.storage = storage = open_tiers(tiers, runner, batch, store.pool, fingerprint, listing)
            store.spill = storage.spill

        sync, swap = VocabularySync(catalog, store, storage, listing), SwapSpace(store.pool, runner.kv)
        builder = ChunkBuilder(store, runner, recipe, storage, sync.is_published)
        blend = config.repair_policy(), float(config.tolerance), scale or CAUTIOUS_SCALE
        self.context = EngineContext(store, builder, swap, runner, sync, storage, limit, *blend)
        executor = Executor(runner, batch, storage.costs if storage else None)
        pacer = Pacer(config.max_stall) if config.max_stall else None
        self.scheduler = scheduler = Scheduler(executor, store, swap, pacer)

        self.prefetch_queue = prefetcher = None
        if budget := int(config.speculation * kv_tokens):
            predictor = Predictor(vocabulary, catalog)
            self.prefetch_queue = PrefetchQueue(predictor, catalog)
            prefetcher = Prefetcher(self.context, batch, self.prefetch_queue, budget, scheduler.inbox.__len__)
            self.planner.tenants.on_forget(self.prefetch_queue.forget, predictor.tenants.host_bytes)
        self.loop = loop = EngineLoop(scheduler, sync, prefetcher)

        def start(job: Job) -> None:
            loop.queue(job)
            loop.step_in_background()

        self.spot_checker = SpotChecker(float(config.spot_checks), start) if config.spot_checks else None
        if self.spot_checker:
            self.planner.tenants.on_forget(self.spot_checker.forget)

        def forget_kv(tenant: str) -> None:  # Not a method: a reference cycle would keep a dropped engine's memory.
            with loop.locked():
                scheduler.keep_nothing_of(tenant)
                store.forget(tenant)
                if storage:
                    storage.forget(tenant)

        self.planner.tenants.on_forget(forget_kv, store.host_bytes)

    def use_repair_policy(self, policy: RepairPolicy) -> None:
        """Have later requests follow `policy`. What is cached stays."""
        self.context = replace(self.context, repair_policy=policy)

    def reply_job(self, prompt: Prompt | Cord, tenant: str, options: RequestOptions) -> PromptJob:
        """Check and tokenise a request for a reply. Whatever is wrong with it is refused here, before any work."""
        request, wanted = EngineRequest(self.loop.step_in_background), options.max_tokens
        if wanted is not None:
            require_int("max_tokens", wanted, 1)
        require_name("a tenant", tenant)
        require_salt(options.salt)
        schema, compile_schema = options.json_schema, self.constraints.compile
        constraint = None if schema is None else compile_schema(schema, tenant, options.salt, options.keep)
        sampling = SamplingState(options, self.id_count, constraint, self._stop_tokens)
        text = Detokenizer(self.planner.encoder.tokenizer, options.stop, options.keep_special)
        writer = ReplyWriter(request, sampling, text, () if options.ignore_eos else self._stop_tokens)
        least = max(options.min_tokens, 1)
        processed, room = self._accept(prompt, tenant, options, least if options.truncate_reply else wanted or least)
        sampling.read_prompt(processed.run.tokens)
        request.opening_use = partial(self.inputs.opening_use, processed)
        request.prompt_end = self.planner.encoder.tokenizer.decode(processed.run.tokens[-PROMPT_END_TOKENS:].tolist())
        return self._job(request, processed, min(wanted or max(DEFAULT_MAX_TOKENS, least), room), writer)

    def prefill_job(self, prompt: Prompt | Cord, tenant: str, options: RequestOptions) -> PromptJob:
        processed, _ = self._accept(prompt, tenant, options, 0)
        return self._job(EngineRequest(self.loop.step_in_background), processed)

    def warm_job(self, chunk_id: str, pin: bool, is_movable: bool = False) -> WarmJob:
        scope, catalog = self._vocabulary.get(chunk_id).scope, self.planner.catalog
        chunk = catalog.for_scopes([scope], catalog.listing(), wait=True).get(chunk_id)
        if chunk is None:
            raise VocabularyError(f"the chunk {chunk_id} has just been removed, or the tokenizer can't encode it")
        if not self.inputs.can_build(chunk):
            raise VocabularyError(f"the chunk {chunk_id} holds a token that the model has no embedding for")
        return WarmJob(self.context, EngineRequest(self.loop.step_in_background), ChunkCopy(chunk, is_movable), pin)

    def limit_for(self, tenant: str) -> tuple[int, str]:
        """A tenant's context limit, and what sets it."""
        limits = (
            (self.context.context_limit, self._limit_cause),
            (self.store.room_for(tenant), "the unreserved part of kv_tokens"),
            (self.store.quota_of(tenant) or self.context.context_limit, "the tenant's quota"),
        )
        return min(limits, key=lambda limit: limit[0])

    def _job(
        self, request: EngineRequest, prompt: ProcessedPrompt, max_tokens: int = 0, writer: ReplyWriter | None = None
    ) -> PromptJob:
        make = self.spot_checker.job if self.spot_checker and prompt.reuse == "blend" else PromptJob
        return make(self.context, request, prompt, max_tokens, writer)

    def _accept(
        self, prompt: Prompt | Cord, tenant: str, options: RequestOptions, needed: int
    ) -> tuple[ProcessedPrompt, int]:
        """The processed prompt and the room that it leaves for a reply, which must be at least `needed` tokens."""
        processed = self.inputs.process(prompt, tenant, options)
        length, (limit, cause) = len(processed.run), self.limit_for(tenant)
        if length + needed > limit:
            facts = (
                f"the prompt's {length:,} tokens and {needed:,} to generate are "
                f"past the context limit of {limit:,} ({cause})"
            )
            if needed >= limit:  # No prompt would be short enough.
                raise PromptError(facts)
            raise PromptTooLongError(facts, (length, limit - needed))
        if self.prefetch_queue and options.keep and options.reuse != "off":
            self.prefetch_queue.note(processed, options.profile)
        return processed, limit - length
