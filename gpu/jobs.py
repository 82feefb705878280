"""The life of a request: admit, build, probe, prefill, decode, keep. Each job is a generator of work."""

import time
from collections.abc import Collection, Generator, Iterable
from dataclasses import dataclass

import numpy as np
import torch

from dedup.blending import TAIL
from dedup.published import PublishedChunk
from dedup.text.tokenizer import Tokenizer
from dedup.tokens import Tokens, true_runs
from gpu.building import Build, Builder
from gpu.errors import EngineError
from gpu.intake import Order
from gpu.layout import Layout, Limits, lay_out
from gpu.model.runner import ModelRunner
from gpu.results import Prefill, Reply, Request, Usage
from gpu.sampling import Sampler
from gpu.scheduler import Steps, Work
from gpu.store.block_store import BlockStore, Lease
from gpu.store.pool import ABSENT, Positions, Slots, no_slots
from gpu.withdrawal import Withdrawals

DECODE_SLOTS = 16  # Taken at a time, so that nothing is evicted for tokens that are never generated.


@dataclass(frozen=True)
class Workshop:
    """What all the jobs of one engine share."""

    store: BlockStore
    builder: Builder
    runner: ModelRunner
    withdrawals: Withdrawals
    tokenizer: Tokenizer
    limits: Limits
    stop_tokens: Collection[int]


class WarmJob:
    """Builds the first `length` tokens of a chunk ahead of any request."""

    def __init__(self, shop: Workshop, chunk: PublishedChunk, length: int) -> None:
        self.request = Request()
        self._shop, self._chunk, self._length = shop, chunk, length

    def admit(self) -> tuple[Lease, Steps] | None:
        build = self._shop.builder.find({self._chunk: self._length})[self._chunk]
        lease = self._shop.store.lease(None, build.slots, build.missing)
        return (lease, self._steps(build, lease)) if lease else None

    def _steps(self, build: Build, lease: Lease) -> Steps:
        yield from self._shop.builder.complete(build, lease, lambda: self._shop.withdrawals.is_published(self._chunk))
        return build.computed


class PromptJob:
    """Generates up to `max_tokens` with `sampler`; without one, ends by copying the prompt's KV out."""

    def __init__(
        self, shop: Workshop, request: Request, order: Order, max_tokens: int, sampler: Sampler | None
    ) -> None:
        self.request = request
        self._shop, self._order, self._sampler = shop, order, sampler
        self._prompt_length = len(order.prompt)
        # The last generated token never goes through the model, so it needs no slot.
        self._length = self._prompt_length + max(max_tokens - 1, 0)
        self._tokens: Tokens = np.resize(order.prompt.tokens, self._length)
        self._table: Slots = np.full(self._length, ABSENT, dtype=np.int32)

    def admit(self) -> tuple[Lease, Steps] | None:
        shop, tenant = self._shop, self._order.tenant
        layout = Layout()
        if self._order.reuse != "off":
            order = self._order.still_usable(shop.withdrawals.listing)
            layout = lay_out(order, shop.store.private(tenant), self._length, shop.limits)
        builds = shop.builder.find(layout.builds)
        resident = [no_slots(), *(part.slots for part in layout.owned), *(build.slots for build in builds.values())]
        private = self._length - layout.inherited - layout.moved + shop.limits.repairs(layout.moved)
        lease = shop.store.lease(tenant, np.concatenate(resident), private + sum(b.missing for b in builds.values()))
        return (lease, self._steps(layout, builds, lease)) if lease else None

    def _steps(self, layout: Layout, builds: dict[PublishedChunk, Build], lease: Lease) -> Steps:
        shop, count = self._shop, self._prompt_length
        for build in builds.values():
            yield from shop.builder.complete(build, lease, lambda: lease.may_keep)
        for start, slots in layout.owned:
            self._table[start : start + len(slots)] = slots
        for start, stop, chunk, source in layout.borrowed:
            self._table[start:stop] = builds[chunk].slots[source : source + stop - start]
        literal = self._table == ABSENT

        repaired, probed = yield from self._choose_repairs(layout, lease)
        self._table[repaired] = lease.allocate(shop.store.pool.frame[self._table[repaired]])
        self._give_slots(np.flatnonzero(self._table[:count] == ABSENT), lease)
        positions = np.union1d(np.flatnonzero(literal[:count]), repaired).astype(np.int32)
        logits = yield from self._compute(positions)
        cached = count - len(positions)
        usage = Usage(count, cached, cached - layout.exact, len(positions) + probed)
        self._keep(layout, lease, count)

        result: Prefill | Reply
        if self._sampler is None:
            result = self._copy_out(logits, usage)
        else:
            result = yield from self._decode(self._sampler, logits, usage, lease)
        written = count + max(len(self.request.tokens) - 1, 0)
        self._keep(layout, lease, written, history=true_runs(literal[:written]))
        return result

    def _choose_repairs(self, layout: Layout, lease: Lease) -> Generator[Work, None, tuple[Positions, int]]:
        """The newly moved positions that the prompt's tail attends to most, and how many tokens it took to ask."""
        moved = np.concatenate([no_slots(), *(np.arange(*move, dtype=np.int32) for move in sorted(layout.moves))])
        budget = self._shop.limits.repairs(len(moved))
        if budget in (0, len(moved)):
            return moved[:budget], 0
        tail = np.arange(self._prompt_length - TAIL, self._prompt_length, dtype=np.int32)
        self._give_slots(tail, lease)
        mass = yield from self._compute(tail, probe=True)
        self._shop.store.pool.written[self._table[tail]] = False  # The probe saw no literals, so its KV is void.
        return moved[np.argsort(-mass.cpu().numpy()[moved], kind="stable")[:budget]], TAIL

    def _decode(
        self, sampler: Sampler, logits: torch.Tensor, usage: Usage, lease: Lease
    ) -> Generator[Work, None, Reply]:
        request, first_token_seconds = self.request, 0.0
        for position in range(self._prompt_length, self._length + 1):
            token, logprob = sampler.sample(logits)
            first_token_seconds = first_token_seconds or time.perf_counter() - request._arrived
            request.logprobs.append(logprob)
            request.tokens.append(token)
            if token in self._shop.stop_tokens or position == self._length:
                break
            self._tokens[position] = token
            if self._table[position] == ABSENT:
                self._give_slots(np.arange(position, min(position + DECODE_SLOTS, self._length)), lease)
            logits = yield from self._compute(np.array([position], dtype=np.int32))
        stopped = token in self._shop.stop_tokens
        text = self._shop.tokenizer.decode(request.tokens[:-1] if stopped else request.tokens, skip_special=True)
        tokens, logprobs = list(request.tokens), list(request.logprobs)
        return Reply(text, tokens, logprobs, usage, "stop" if stopped else "length", first_token_seconds)

    def _copy_out(self, logits: torch.Tensor, usage: Usage) -> Prefill:
        runner, table = self._shop.runner, self._table[:-1]
        cache = runner.copy_out(table, self._shop.store.pool.frame[table])
        input_ids = torch.tensor(self._tokens, dtype=torch.int64, device=runner.device)[None]
        return Prefill(cache, input_ids, logits.float().clone(), usage)

    def _compute(self, positions: Positions, probe: bool = False) -> Generator[Work, None, torch.Tensor]:
        work = Work(self._tokens, self._table, positions, wants_logits=not probe, is_probe=probe)
        yield work
        # Checked before anything is kept, or a later request would inherit the NaN.
        if work.result is None or not work.result.isfinite().all():
            raise EngineError("the model's output is not finite; float16 may be too narrow for it")
        return work.result

    def _give_slots(self, positions: np.ndarray, lease: Lease) -> None:
        self._table[positions] = lease.allocate(positions)

    def _keep(self, layout: Layout, lease: Lease, length: int, history: Iterable[tuple[int, int]] = ()) -> None:
        if self._order.reuse == "off" or not lease.may_keep:
            return
        own, exact = self._shop.store.private(self._order.tenant), layout.exact_until(length)
        own.exact.insert(self._tokens[:exact], self._table[:exact])
        if exact < length:
            own.blended.insert(self._tokens[:length], self._table[:length])
        for start, stop in history:
            own.history.add(self._tokens[start:stop], self._table[start:stop])
