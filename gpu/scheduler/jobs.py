"""The life of a request: admit, build, probe, prefill, decode, keep. Each job is a generator of work."""

from collections.abc import Generator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from dedup import DedupError
from dedup.blend.layout import MoveLayout
from dedup.blend.policy import MovedPrompt, RepairPolicy
from dedup.blend.repair import estimate_kl, harm_of, may_pay_for_probe, moved_positions
from dedup.blend.repeats import repeat_mask
from dedup.requests.options import MissReason
from dedup.tokens import MIN_RUN, true_runs
from gpu.errors import EngineError, NotFiniteError
from gpu.inputs import ProcessedPrompt
from gpu.kvcache.block_store import BlockStore, ChunkCopy, Lease
from gpu.kvcache.history import ResidentRun
from gpu.kvcache.indices import POSITION, Positions, Slots, no_slots
from gpu.kvcache.swap import SwapSpace
from gpu.model.runner import ModelRunner
from gpu.outputs import Prefill, Usage
from gpu.request import EngineRequest
from gpu.sampling.reply_writer import ReplyWriter
from gpu.sampling.sampler import Sample
from gpu.scheduler.blending.measuring import MoveGauge
from gpu.scheduler.building import Build, ChunkBuilder
from gpu.scheduler.layout import Layout, copy_for, match_prefix
from gpu.scheduler.request_kv import DECODE_SLOTS, RequestKV, Source
from gpu.scheduler.vocabulary_sync import VocabularySync
from gpu.scheduler.work import Claim, Steps, Work
from gpu.tiers.storage import TieredStorage


@dataclass(frozen=True)
class EngineContext:
    """What all the jobs of one engine share."""

    store: BlockStore
    builder: ChunkBuilder
    swap: SwapSpace
    runner: ModelRunner
    vocabulary: VocabularySync
    storage: TieredStorage | None
    context_limit: int
    repair_policy: RepairPolicy
    tolerance: float
    kl_scale: float  # From blend's estimate to this model's KL divergence.


class WarmJob:
    """Builds as much of a chunk's copy as a request could use, ahead of any."""

    is_elastic, is_ready = False, True
    _build: Build
    _lease: Lease

    def __init__(self, context: EngineContext, request: EngineRequest, copy: ChunkCopy, pin: bool) -> None:
        self.request, self.keep = request, True
        self.tenant: str | None = None
        self._store, self._builder, self._context_limit = context.store, context.builder, context.context_limit
        self._copy, self._pin, self._computed = copy, pin, 0

    def claim(self) -> Claim:
        context, room, recipe = self._context_limit, self._store.room_for(None), self._builder.recipe
        if self._copy.is_movable:
            context, room = (
                context - recipe.longest_lead,
                room - recipe.scratch(len(self._copy.chunk.built_tokens(room))),
            )
        self._build = build = self._builder.find({self._copy: max(min(context, room), 0)})[self._copy]
        return Claim(build.slots, build.missing + build.scratch, len(build.tokens))

    def start(self, lease: Lease) -> Steps:
        self._lease = lease
        return self._steps(self._build, lease)

    def written_slots(self) -> Slots:
        return no_slots()

    def preempt(self, kept: int) -> None:
        self._computed += self._builder.keep_unfinished(self._build)
        self._lease.hold_only(no_slots())

    def close(self) -> None:
        pass

    def _steps(self, build: Build, lease: Lease) -> Steps:
        yield from self._builder.complete(build, lease)
        self._computed += build.computed
        while self._builder.is_published(build.chunk) and not self._builder.write(build):
            yield None
        if self._pin and self._builder.is_published(build.chunk):
            try:
                self._store.pin(self._copy, build.tokens, build.slots)
            except DedupError as refusal:
                return refusal
        return self._computed


class PromptJob:
    """Generates up to `max_tokens` with `writer`; without one, ends by copying the prompt's KV out.

    The layout, the repairs and the usage are each decided once, so that a preemption changes nothing but the time.
    """

    _kv: RequestKV  # From the first admission on.

    def __init__(
        self,
        context: EngineContext,
        request: EngineRequest,
        prompt: ProcessedPrompt,
        max_tokens: int = 0,
        writer: ReplyWriter | None = None,
    ) -> None:
        self.request, self.keep, self.is_elastic = request, prompt.keep, False
        self.tenant: str | None = prompt.tenant
        self._context, self._prompt, self._writer = context, prompt, writer
        self._store, self._policy = context.store, context.repair_policy
        self._prompt_length = request.prompt_tokens = len(prompt.run)
        # The last generated token never goes through the model, so it needs no slot.
        self._limit = self._prompt_length + max(max_tokens - 1, 0)
        # Moves never count on the tenant's own reserve: whether that had to be evicted would depend on other tenants.
        self._capacity = context.store.room_for(None)
        self.layout, self._has_started = Layout(), False
        self._miss_reason: MissReason | None = "reuse_off"
        self._builds: dict[ChunkCopy, Build] = {}  # Those that it lacks.
        self._computed: np.ndarray | None = None  # Marks the prompt's literals and repairs, once those are chosen.
        self._measured = self._rebuilt = 0
        self._tolerance = min(prompt.tolerance or context.tolerance, context.tolerance)
        self._estimated_kl = 0.0
        self.logits_wanted = 0  # For how many of the reply's first tokens to fill `logits`.
        self.logits: list[torch.Tensor] = []

    @property
    def is_ready(self) -> bool:
        return True

    @property
    def estimated_kl(self) -> float | None:
        """Once the repairs are chosen: the larger of what it newly moves and what it inherits."""
        is_blended = self.layout.exact_until(self._prompt_length) < self._prompt_length
        return self._estimated_kl if self._policy.keeps_tolerance or not is_blended else None

    def claim(self) -> Claim:
        return self._claim_to_resume() if self._has_started else self._claim_to_start()

    def start(self, lease: Lease) -> Steps:
        if self._has_started:
            positions, slots = self._kv.survivors()
            self._kv.slots[positions] = slots
            return self._steps()
        self._has_started, layout = True, self.layout
        self._kv = kv = RequestKV(self._store.pool, self._context.swap, lease, self._prompt.run.tokens, self._limit)
        for start, slots in layout.owned:
            kv.place(slice(start, start + len(slots)), slots, Source.COMPUTE if start < layout.exact else Source.SWAP)
        for part in layout.borrowed:
            kv.sources[part.start : part.stop] = Source.BUILD
        return self._steps()

    def written_slots(self) -> Slots:
        return self._kv.written_slots()

    def preempt(self, kept: int) -> None:
        self.is_elastic = False
        for build in self._builds.values():
            self._context.builder.keep_unfinished(build)
        self._kv.truncate(kept)

    def close(self) -> None:
        self._kv.free_host_copies()

    def _claim_to_start(self) -> Claim:
        context, prompt, size = self._context, self._prompt, min(self._prompt_length + DECODE_SLOTS, self._limit)
        if prompt.reuse != "off":
            own = self._store.private(prompt.tenant, prompt.salt)
            usable = prompt.still_usable(context.vocabulary.listing)
            self.layout = match_prefix(usable, own, context.storage, self._tolerance, context.tolerance)
            # The layout always fits an otherwise empty pool. So does the reply: a request can drop what its moves took.
            if prompt.reuse == "blend":
                limits = context.builder.recipe, self._capacity - size, context.context_limit
                self.layout.add_moves(
                    usable, own, partial(MoveLayout[ResidentRun], prompt.run.tokens, self._policy, *limits)
                )
            tolerance = self._tolerance if prompt.reuse == "blend" else None
            reason = own.recent.miss_reason(prompt.run.tokens, self.layout.inherited, tolerance)
            self._miss_reason = "not_kept" if reason == "first_request" and not self.keep else reason
        layout = self.layout
        self._builds = context.builder.find(layout.builds)
        private = size - layout.inherited - layout.moved + self._policy.max_repairs(layout.moved)
        may_swap = layout.inherited > layout.exact or any(move.is_own for move in layout.moves)
        owned = [part.slots for part in layout.owned]
        fresh = private + sum(map(len, layout.stored))
        return self._with_builds(Claim(np.concatenate([no_slots(), *owned]), fresh, size, may_swap))

    def _claim_to_resume(self) -> Claim:
        kv, layout = self._kv, self.layout
        is_lost = kv.lost(Source.BUILD)
        copies = dict.fromkeys(copy_for(part) for part in layout.borrowed if is_lost[part.start : part.stop].any())
        self._builds = self._context.builder.find({copy: layout.builds[copy] for copy in copies})
        if copies:
            # What it has of such a chunk may be an older copy than the pool's, and the two might not fit together.
            for part in layout.borrowed:
                if copy_for(part) in copies:
                    kv.discard(kv.positions_from(Source.BUILD, part.start, part.stop), Source.BUILD)
            kv.truncate(kv.length)
        # Nor might whole chunks fit beside the reply, whose slots are then asked for as its prefill reaches them.
        size = self._prompt_length if copies else min(kv.length + DECODE_SLOTS, self._limit)
        survivors = kv.survivors()[1]
        fresh = size - len(kv.written_slots()) - len(survivors) - int(np.count_nonzero(kv.lost(Source.BUILD)))
        if self._computed is None:
            fresh += self._policy.max_repairs(layout.moved)
        return self._with_builds(Claim(survivors, fresh, size))

    def _with_builds(self, claim: Claim) -> Claim:
        builds = self._builds.values()
        resident = np.concatenate([claim.resident, *(build.slots for build in builds)])
        fresh = claim.fresh + sum(build.missing for build in builds) + self._scratch
        return claim._replace(resident=resident, fresh=fresh)

    @property
    def _scratch(self) -> int:
        return max((build.scratch for build in self._builds.values()), default=0)

    def _steps(self) -> Steps:
        yield from self._gather()
        if self._computed is None:
            self._computed = yield from self._plan_prefill()
        self.is_elastic = True
        result = yield from self._finish(self._computed)
        self._keep(self._computed, is_first=False)
        return result

    def _finish(self, computed: np.ndarray) -> Generator[Work, None, object]:
        """Compute the prompt's literals and repairs, and after a preemption whatever else it has lost. Then decode."""
        kv, writer = self._kv, self._writer
        positions = kv.unwritten(kv.length)
        if writer is None:
            logits = yield from self._compute(positions)
            self._keep(computed, is_first=True)
            return self._copy_out(logits, self._usage(computed))
        yield (work := self._sampling(writer, positions, kv, len(positions) == 1 and kv.length > self._prompt_length))
        sample = self._sampled(work)
        if kv.length == self._prompt_length:
            self._keep(computed, is_first=True)
        yield from self._decode(writer, sample)
        return writer.reply(
            self._usage(computed), self._miss_reason, self.layout.chunk_tokens(computed), self.estimated_kl
        )

    def _gather(self) -> Generator[Work | None, None, None]:
        """Get the KV that is not computed in place: from the swap space, from chunks and from the tiers."""
        context, kv, layout = self._context, self._kv, self.layout
        kv.swap_in()
        for copy, build in self._builds.items():
            self._store.pool.mark_prefetch_hit(build.slots)
            yield from context.builder.complete(build, kv.lease, is_use=self._computed is None)
            for part in layout.borrowed:
                if copy_for(part) == copy:
                    positions = kv.positions_from(Source.BUILD, part.start, part.stop)
                    kv.place(positions, build.slots[positions - part.start + part.source], Source.BUILD)
        kv.lease.waive(self._scratch)
        self._builds = {}
        while context.storage and layout.stored:
            stored = layout.stored[0]
            yield from self._fill(stored.start)
            kv.rope_positions[stored.start : stored.stop] = stored.rope_positions
            kv.allocate(np.arange(stored.start, stored.stop, dtype=POSITION))
            reached = yield from context.storage.load(stored, kv.slots)
            kv.sources[max(stored.start, layout.exact) : reached] = Source.SWAP
            self._rebuilt += stored.stop - reached
            del layout.stored[0]

    def _fill(self, stop: int) -> Generator[Work, None, None]:
        """Compute what is missing before `stop`."""
        if len(positions := self._kv.unwritten(stop)):
            yield from self._compute(positions)

    def _plan_prefill(self) -> Generator[Work, None, np.ndarray]:
        """Choose the repairs, and return which of the prompt's positions are computed."""
        kv, layout = self._kv, self.layout
        # So that the probe sees the same, whatever was lost or not loaded. No repair can change what is computed here.
        yield from self._fill(layout.moves[0].start if layout.moves else layout.inherited)
        repaired, estimated_kl = yield from self._choose_repairs(layout)
        self._estimated_kl = max(estimated_kl, layout.inherited_kl)
        self.request.newly_moved_tokens = layout.moved - len(repaired)
        kv.lease.waive(self._policy.max_repairs(layout.moved) - len(repaired))
        kv.discard(repaired, Source.COMPUTE)
        computed = np.arange(self._prompt_length) >= layout.inherited
        computed[moved_positions(layout.moves)] = False
        computed[repaired] = True
        return computed

    def _choose_repairs(self, layout: Layout) -> Generator[Work, None, tuple[Positions, float]]:
        """The newly moved positions to recompute, and the estimated KL of the others if the policy measures it."""
        moves, policy, scale = layout.moves, self._policy, self._context.kl_scale
        if not moves:
            return np.empty(0, dtype=POSITION), 0.0
        gauge, harm = MoveGauge(self._store.pool, self._context.runner.kv, self._kv, moves), None
        if policy.needs_probe(layout.moved):
            staleness = yield from gauge.staleness()
            if policy.keeps_tolerance and not may_pay_for_probe(
                staleness, self._prompt_length, scale, self._tolerance, has_sampled=gauge.computed > 0
            ):
                self._measured = gauge.computed
                return moved_positions(moves), 0.0
            harm = harm_of(staleness, (yield from gauge.attention()), scale)
        self._measured = gauge.computed
        repaired = policy.choose(MovedPrompt(self._prompt.run.tokens, moves, self._tolerance, harm, gauge.values))
        estimated_kl = estimate_kl(moves, harm, repaired) if harm is not None and policy.keeps_tolerance else 0.0
        return repaired.astype(POSITION), estimated_kl

    def _decode(self, writer: ReplyWriter, sample: Sample) -> Generator[Work, None, None]:
        kv = self._kv
        while True:
            writer.add(sample, is_last=kv.length == self._limit)
            if writer.stopped or kv.length == self._limit:
                return
            positions = np.array([kv.length], dtype=POSITION)
            has_slot = kv.append(sample.token)
            yield (work := self._sampling(writer, positions, None if has_slot else kv, True))
            sample = self._sampled(work)

    def _sampling(
        self, writer: ReplyWriter, positions: Positions, unbacked: RequestKV | None, is_decoding: bool
    ) -> Work:
        wants_logits = len(self.logits) < self.logits_wanted
        return Work(self._kv.tokens, self._kv.slots, positions, writer.sampling, unbacked, is_decoding, wants_logits)

    def _sampled(self, work: Work) -> Sample:
        result: Sample | EngineError = work.result
        if isinstance(result, EngineError):
            raise result
        if work.wants_logits:
            self.logits.append(work.logits)
        return result

    def _compute(self, positions: Positions) -> Generator[Work, None, torch.Tensor]:
        kv = self._kv
        yield (work := Work(kv.tokens, kv.slots, positions, kv=kv, wants_logits=True))
        result: torch.Tensor = work.result
        if not result.isfinite().all():  # Checked before anything is kept, or a later request would inherit the NaN.
            raise NotFiniteError
        return result

    def _usage(self, computed: np.ndarray) -> Usage:
        count, prefilled = self._prompt_length, int(np.count_nonzero(computed))
        cached, moved = count - prefilled - self._rebuilt, count - prefilled - self.layout.exact
        return Usage(count, cached, moved, prefilled + self._measured + self._rebuilt)

    def _copy_out(self, logits: torch.Tensor, usage: Usage) -> Prefill:
        runner, pool, block_table = self._context.runner, self._store.pool, self._kv.slots[:-1]
        cache = runner.copy_out(pool.physical[block_table], pool.rope_position[block_table])
        input_ids = torch.tensor(self._kv.tokens, dtype=torch.int64, device=runner.device)[None]
        return Prefill(cache, input_ids, logits.float().clone(), usage, self.estimated_kl)

    def _keep(self, computed: np.ndarray, *, is_first: bool) -> None:
        """Cache the prompt as soon as it is computed, and the whole sequence at the end."""
        if self._prompt.reuse == "off" or not self.keep or not self._kv.lease.may_keep:
            return
        length = self._kv.length
        tokens, slots = self._kv.tokens[:length], self._kv.slots[:length]
        own, exact = self._store.private(self._prompt.tenant, self._prompt.salt), self.layout.exact_until(length)
        own.exact.insert(tokens[:exact], slots[:exact], is_use=is_first)
        if exact < length:
            own.blended.drop_past(tokens, self._tolerance)
            own.blended.insert(tokens, slots, is_use=is_first, estimated_kl=self._estimated_kl)
        if is_first:
            own.recent.add(self._prompt.run.tokens, self._estimated_kl if exact < length else None)
        else:
            computed = np.concatenate([computed, np.ones(length - len(computed), dtype=np.bool_)])
            if runs := [slice(start, stop) for start, stop in true_runs(computed) if stop - start >= MIN_RUN]:
                repeats = repeat_mask(tokens)
                for run in runs:
                    own.history.add(tokens[run], slots[run], repeats[run])
        self._store.enforce_quota(own.exact.quota)
