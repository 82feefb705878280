"""A stateful model test of the store and the scheduler, in a tiny pool whose free cells hold NaN.

It is a seeded walk with fixed odds, and counts what it reached. Hypothesis's machines seldom reached a blended hit.
"""

import random
from collections import Counter
from concurrent.futures import wait
from functools import cache

import numpy as np
import pytest
import torch

from dedup import DedupError, PromptError
from gpu import EngineError, Tiers, merging
from tests.gpu.support import (
    after_each_pass,
    always_load_from_tiers,
    before_each_preemption,
    check_reply,
    engine_of,
    poison_free_slots,
    tiny_model,
)
from tests.gpu.tiers import files
from tests.support import HEADER, ids, text

POOL, TENANTS = 400, "abc"
POISON = 9  # A pass that holds this token fails after it has written its KV.
OPTIONS = {"logit_bias": {POISON: -100}}
MAX_TOKENS = [3, 3, 3, 3, 20]
PARTS = [ids(1, 70), ids(1, 30) + ids(2, 45), ids(3, 100), ids(4, 12), ids(5, 40)]  # The first two split a block.
ODDS = {
    "admit": 20,
    "ask_again": 20,
    "step": 40,
    "abort": 3,
    "publish": 5,
    "remove": 2,
    "pin": 1,
    "unpin": 2,
    "join_or_leave": 2,
    "limit": 2,
    "erase": 2,
    "merge": 6,
    "squeeze": 6,
}


@cache
def reference(prompt, max_tokens):
    """Alone, in an empty pool and with no reuse. Itself checked against stock `transformers`."""
    engine, model = reference_engine()
    reply = engine.generate(prompt, tenant="x", reuse="off", max_tokens=max_tokens, **OPTIONS)
    check_reply(model, prompt, engine.generate(prompt, tenant="x", reuse="off", max_tokens=1))
    return reply.tokens, reply.logprobs


@cache
def reference_engine():
    return engine_of(model := tiny_model(), kv_tokens=POOL), model


class Machine:
    is_squeezing = False

    def __init__(self, engine, vocabulary, seed):
        self.engine, self.vocabulary, self.random = engine, vocabulary, random.Random(seed)
        self.open, self.asked, self.cancelled, self.at_risk, self.reached = [], [], set(), set(), Counter()
        self.has_asked = set()  # The tenants that have, since they were last erased.
        self.sent_by, self.overtaken = {}, set()
        self.preempted = {}  # For each request: its job, and the KV that each position has had.
        after_each_pass(engine, self.fail_on_poison)
        before_each_preemption(engine, self.note_preemption)

    def kv_of(self, job):
        pool, runner, slots = self.engine._store.pool, self.engine._core.runner, job._kv.slots
        positions = np.flatnonzero((slots >= 0) & pool.written[slots])
        physical_slots = pool.physical[slots[positions]].tolist()
        kv = torch.stack([tensor[:, physical_slots] for tensor in runner.kv.views()]).movedim(2, 0).cpu().numpy()
        return {position: one.tobytes() for position, one in zip(positions.tolist(), kv, strict=True)}

    def note_preemption(self, job, kept):
        self.reached["preempted by the scheduler"] += not self.is_squeezing
        if job.tenant and job._computed is not None and kept < len(job.written_slots()):
            self.preempted.setdefault(job.request, (job, {}))[1].update(self.kv_of(job))

    def squeeze(self):
        """Preempts more often, and more deeply, than the scheduler would, and evicts what that leaves."""
        queues, store = self.engine._core.scheduler._queues, self.engine._store
        if self.asked and self.random.random() < 0.5:  # A next turn, which may move or inherit the last one.
            tenant, prompt = self.asked[-1]
            self.step(100)
            self.send(tenant, [7, *prompt[-200:]], "blend", 12)
        self.step(self.random.choice([1, 4, 8]))
        if queues.running:
            entry, self.is_squeezing = self.random.choice(queues.running), True
            queues.preempt(entry, self.random.choice([0, len(entry.job.written_slots()) // 3]))
            store.make_room(-store.shortfall(0), None)
            self.is_squeezing = False

    def fail_on_poison(self, batch):
        if (batch.tokens.filled == POISON).any():
            raise torch.OutOfMemoryError

    def admit(self):
        parts = self.random.choices(PARTS, k=self.random.choice([1, 2, 2, 3, 5]))
        end = self.random.choices([[], [7], [POISON]], [6, 3, 1])[0]
        prompt = HEADER * self.random.randrange(2) + [token for part in parts for token in part] + end
        self.send(self.random.choice(TENANTS), prompt)

    def ask_again(self):
        """What is cached matters only when a prompt comes back: from its tenant or another, in place or moved."""
        if self.asked:
            tenant, prompt = self.random.choice(self.asked[-3:])
            self.step(self.random.choice([0, 8, 30]))
            self.send(self.random.choice([tenant, tenant, *TENANTS]), self.random.choice([[], [], [7]]) + prompt)

    def send(self, tenant, prompt, reuse=None, max_tokens=None):
        reuse = reuse or self.random.choices(["off", "exact", "blend"], [1, 4, 5])[0]
        options = {"max_tokens": max_tokens or self.random.choice(MAX_TOKENS), **OPTIONS}
        if len(prompt) + options["max_tokens"] > self.engine.context_limit_for(tenant):
            with pytest.raises(PromptError, match="past the"):
                self.engine.submit(prompt, tenant=tenant, reuse=reuse, **options)
            self.reached["refused"] += 1
            return
        request = self.engine.submit(prompt, tenant=tenant, reuse=reuse, **options)
        self.open.append((request, prompt, reuse, tenant not in self.has_asked))
        self.sent_by[request] = tenant
        self.has_asked.add(tenant)
        self.asked.append((tenant, prompt))

    def step(self, count=2):
        for _ in range(count):
            if not self.engine.step():
                return
            self.check()

    def abort(self):
        if self.open:
            self.cancelled.add(request := self.random.choice(self.open)[0])
            request.cancel()

    def publish(self):
        scope = self.random.choice(["public", "public", "group:g", "tenant:a"])
        self.vocabulary.publish(text(self.random.choice(PARTS[:3])), scope=scope, opening=self.random.random() < 0.3)

    def remove(self):
        self.with_a_chunk(self.vocabulary.remove)

    def pin(self):
        options = {"pin": True, "blend": len(self.asked) % 2 == 0}
        self.with_a_chunk(lambda chunk: self.shrink_the_room(lambda: self.engine.warm(chunk, **options)))

    def unpin(self):
        self.engine.unpin(self.engine.pinned)

    def with_a_chunk(self, action):
        if chunks := sorted(chunk.id for chunk in self.vocabulary.chunks()):
            action(self.random.choice(chunks))

    def join_or_leave(self):
        tenant = self.random.choice(TENANTS)
        is_member = tenant in self.vocabulary.groups().get("g", ())
        (self.vocabulary.remove_member if is_member else self.vocabulary.add_member)("g", tenant)

    def limit(self):
        limits = {"quota_tokens": self.random.choice([None, None, 250]), "reserved_tokens": self.random.choice([0, 90])}
        self.shrink_the_room(lambda: self.engine.set_limits(self.random.choice(TENANTS), **limits))

    def shrink_the_room(self, change):
        self.at_risk.update(request for request, *_ in self.open)  # What was accepted may no longer fit.
        try:
            change()
        except DedupError as error:
            if "half of kv_tokens" not in str(error):
                raise

    def erase(self):
        if self.asked:
            self.engine.forget(tenant := self.asked[-1][0])
            self.has_asked.discard(tenant)

    def merge(self):
        sizes, free = self.engine.tenant_tokens(), self.engine.stats().free_tokens
        freed = self.engine.merge()
        assert (self.engine.tenant_tokens(), self.engine.stats().free_tokens) == (sizes, free + freed)
        self.reached["merged"] += bool(freed)

    def check(self):
        stats, store = self.engine.stats(), self.engine._store
        store.validate()
        assert stats.free_tokens + stats.cached_tokens + stats.in_use_tokens == POOL
        assert store.pins or all(quota.size <= (quota.limit or quota.size) for quota in store.quotas.values())
        for copy, lease in store.pins.items():
            assert len(store.tree_of(copy).lookup(copy.chunk.built_tokens())) >= len(lease.held[0])
        assert not any(store.private(tenant).exact.size for tenant in store._tenants.keys() - self.has_asked)
        for request, (job, before) in self.preempted.items():
            if not request.done:  # Blended or not, what it gets back is what it had.
                assert all(before.get(position, kv) == kv for position, kv in self.kv_of(job).items())
        self.reached["swapped"] += bool(stats.swapped_tokens)
        poison_free_slots(self.engine)
        for number, (request, *_) in enumerate(self.open):  # A short request may start before its tenant's long one.
            later = [other for other, *_ in self.open[number + 1 :] if self.sent_by[other] == self.sent_by[request]]
            if not request.tokens and any(other.tokens for other in later):
                self.overtaken.add(request)
        for entry in [entry for entry in self.open if entry[0].done]:
            self.open.remove(entry)
            self.check_outcome(*entry)

    def check_outcome(self, request, prompt, reuse, is_first):
        if isinstance(error := request._outcome, EngineError):
            excuses = {
                "the request was cancelled": request in self.cancelled,
                "the request failed: OutOfMemoryError": POISON in prompt,
                "the request no longer fits the pool": request in self.at_risk,
            }
            assert excuses[str(error)]
            self.reached[str(error).split()[-1]] += 1
            return
        reply = request.result()
        usage, published = reply.usage, sum(reply.chunk_tokens.values())
        is_first &= request not in self.overtaken
        assert POISON not in prompt
        assert usage.cached_tokens < usage.prompt_tokens == len(prompt)
        assert usage.cached_tokens <= (0 if reuse == "off" else published if is_first else len(prompt))
        assert reuse == "blend" or not usage.moved_tokens
        if not usage.moved_tokens:
            assert (reply.tokens, reply.logprobs) == reference(tuple(prompt), len(reply.tokens))
        if request in self.preempted:
            self.reached["resumed blended" if usage.moved_tokens else "resumed exact"] += 1
        self.reached["blended" if usage.moved_tokens else "exact hit" if usage.cached_tokens else "miss"] += 1
        self.reached["evicted"] += reply.miss_reason == "evicted"


@pytest.mark.parametrize(("seed", "has_tiers"), [(0, False), (1, False), (2, True), (3, True)])
def test_after_every_step_the_accounts_balance_and_exact_replies_equal_their_reference(
    vocabulary, new_engine, monkeypatch, tmp_path, seed, has_tiers
):
    monkeypatch.setattr(merging, "PAGE", 16)
    tiers = Tiers(host_tokens=256, disk=tmp_path, disk_bytes=200_000, private_on_disk=True) if has_tiers else None
    machine = Machine(
        engine := new_engine(kv_tokens=POOL, step_tokens=64, seats=2 + seed, tiers=tiers), vocabulary, seed
    )
    if has_tiers:  # The walk must not follow the clock.
        always_load_from_tiers(engine)
        read = engine._storage.disk.read
        engine._storage.disk.read = lambda page: wait([read(page)]).done.pop()
    for action in machine.random.choices(list(ODDS), list(ODDS.values()), k=450):
        getattr(machine, action)()
        machine.check()
    machine.step(10_000)
    machine.check()
    assert not machine.open
    expected = {"miss", "exact hit", "blended", "evicted", "merged", "refused", "cancelled", "OutOfMemoryError"}
    expected |= {"preempted by the scheduler", "resumed exact", "resumed blended", "swapped"}
    assert set(+machine.reached) >= expected

    for tenant in TENANTS:
        engine.forget(tenant)
    for chunk in vocabulary.chunks():
        vocabulary.remove(chunk.id)
    stats = engine.stats()
    assert (stats.free_tokens, stats.host_tokens, stats.disk_bytes, stats.swapped_tokens) == (POOL, 0, 0, 0)
    assert not has_tiers or (stats.loaded_tokens and not files(engine))
