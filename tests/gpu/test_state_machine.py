"""A stateful model test of the store and the scheduler, in a tiny pool whose free cells hold NaN."""

from functools import cache
from unittest.mock import patch

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from dedup import DedupError, PromptError, Vocabulary
from gpu import EngineError, merging
from tests.gpu.support import check_idle, check_reply, engine_of, poison_free_slots, tiny_model
from tests.support import HEADER, ids, text

POOL = 300
POISON = 9  # A pass that holds this token fails after its first layer.
PARTS = [ids(1, 70), ids(1, 30) + ids(2, 45), ids(3, 100), ids(4, 12), ids(5, 40)]  # The first two split a block.
SCOPES = ["public", "group:g", "tenant:a"]
TENANTS = st.sampled_from("abc")
PUBLISHABLE = st.integers(0, 2)
PROMPTS = st.builds(
    lambda header, parts, end: HEADER * header + [token for part in parts for token in part] + end,
    st.integers(0, 1),
    st.lists(st.sampled_from(PARTS), min_size=1, max_size=4),
    st.sampled_from([[], [], [], [7], [7, 8], [POISON]]),
)


@cache
def shared_model():
    return tiny_model()


@cache
def reference(prompt):
    """Alone, in an empty pool and with no reuse. Itself checked against stock `transformers`."""
    engine = engine_of(shared_model(), kv_tokens=2 * POOL)
    reply = engine.generate(prompt, tenant="x", reuse="off", max_tokens=3, logit_bias={POISON: -100})
    if POISON not in engine.generate(prompt, tenant="x", max_tokens=3).tokens:
        check_reply(shared_model(), prompt, reply)
    return reply


class EngineMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.vocabulary, self.sent, self.cancelled, self.at_risk = Vocabulary(), [], set(), set()
        self.engine = engine_of(shared_model(), self.vocabulary, kv_tokens=POOL, step_tokens=64)
        self.engine._shop.runner._model.model.layers[1].register_forward_pre_hook(self.fail_on_poison)
        self.seen = {tenant: [] for tenant in "abc"}  # Since each was last erased.
        self.ever_published = False

    def fail_on_poison(self, *_):
        if (self.engine._scheduler._batch.tokens.filled == POISON).any():
            raise torch.OutOfMemoryError

    @rule(
        sends=st.lists(st.tuples(TENANTS, PROMPTS, st.sampled_from(["exact", "blend", "off"])), min_size=1, max_size=3)
    )
    def admit(self, sends):
        for tenant, prompt, reuse in sends:
            fits = len(prompt) + 3 <= self.engine.context_limit_for(tenant)
            try:
                request = self.engine.submit(
                    prompt, tenant=tenant, reuse=reuse, max_tokens=3, logit_bias={POISON: -100}
                )
            except PromptError:
                assert not fits
            else:
                assert fits
                self.sent.append((request, prompt, reuse, not self.seen[tenant]))
                self.seen[tenant].append(request)

    @precondition(lambda self: self.sent)
    @rule(count=st.sampled_from([1, 1, 2, 5, 30]))
    def step(self, count):
        for _ in range(count):
            busy = self.engine.step()
            self.the_accounts_balance()
            if not busy:
                return

    @precondition(lambda self: self.sent)
    @rule(which=st.integers(0, 9))
    def abort(self, which):
        request = self.sent[which % len(self.sent)][0]
        request.cancel()
        self.cancelled.add(request)

    @rule(part=PUBLISHABLE, scope=st.sampled_from(SCOPES), opening=st.booleans())
    def publish(self, part, scope, opening):
        self.vocabulary.publish(text(PARTS[part]), scope=scope, opening=opening)
        self.ever_published = True

    @precondition(lambda self: len(self.vocabulary))
    @rule(which=st.integers(0, 9), action=st.sampled_from(["remove", "remove", "pin", "unpin"]))
    def change_a_chunk(self, which, action):
        chunk = self.vocabulary.chunks()[which % len(self.vocabulary)].id
        if action == "pin":
            self.shrink_the_room(lambda: self.engine.warm(chunk, pin=True))
        else:
            (self.vocabulary.remove if action == "remove" else self.engine.unpin)(chunk)

    @rule(tenant=TENANTS)
    def join_or_leave(self, tenant):
        is_member = tenant in self.vocabulary.groups().get("g", ())
        (self.vocabulary.remove_member if is_member else self.vocabulary.add_member)("g", tenant)

    @rule(tenant=TENANTS, quota=st.sampled_from([None, 120, 250]), reserved=st.sampled_from([0, 50, 120]))
    def limit(self, tenant, quota, reserved):
        self.shrink_the_room(lambda: self.engine.set_limits(tenant, quota_tokens=quota, reserved_tokens=reserved))

    @rule(tenant=TENANTS)
    def erase(self, tenant):
        self.engine.forget(tenant)
        self.seen[tenant] = []
        assert tenant not in self.engine.tenant_tokens()

    @rule()
    def merge(self):
        sizes, free = self.engine.tenant_tokens(), self.engine.stats().free_tokens
        with patch.object(merging, "PAGE", 16):
            assert self.engine.merge() == self.engine.stats().free_tokens - free
        assert self.engine.tenant_tokens() == sizes

    def shrink_the_room(self, change):
        """What was accepted before may no longer fit."""
        self.at_risk.update(request for request, *_ in self.sent)
        refusal = "half of kv_tokens"
        try:
            change()
        except DedupError as error:
            refusal = str(error)
        assert "half of kv_tokens" in refusal

    @invariant()
    def the_accounts_balance(self):
        stats, store = self.engine.stats(), self.engine._shop.store
        store.validate()
        assert stats.free_tokens + stats.cached_tokens + stats.in_use_tokens == POOL
        assert all(share.size <= (share.quota or share.size) for share in store.shares.values())
        assert all(self.seen[tenant] for tenant in self.engine.tenant_tokens())
        poison_free_slots(self.engine)

    @invariant()
    def finished_requests_are_right(self):
        for entry in [entry for entry in self.sent if entry[0].done]:
            self.sent.remove(entry)
            self.check(*entry)

    def check(self, request, prompt, reuse, is_first):
        if isinstance(error := request._outcome, EngineError):
            excuses = {
                "the request was cancelled": request in self.cancelled,
                "the request failed: OutOfMemoryError": POISON in prompt,
                "the request no longer fits the pool": request in self.at_risk,
            }
            assert excuses[str(error)]
            return
        reply, expected = request.result(), reference(tuple(prompt))
        assert POISON not in prompt
        assert reply.usage.cached_tokens < reply.usage.prompt_tokens == len(prompt)
        assert reuse == "blend" or not reply.usage.moved_tokens
        if reuse == "off" or (is_first and not self.ever_published):
            assert reply.usage.cached_tokens == 0
        if not reply.usage.moved_tokens:
            assert (reply.tokens, reply.logprobs) == (expected.tokens, expected.logprobs)

    def teardown(self):
        self.step(1000)
        self.finished_requests_are_right()
        assert not self.sent
        for tenant in "abc":
            self.engine.forget(tenant)
        for chunk in self.vocabulary.chunks():
            self.vocabulary.remove(chunk.id)
        assert self.engine.stats().free_tokens == POOL
        check_idle(self.engine)


TestEngineMachine = EngineMachine.TestCase
TestEngineMachine.settings = settings(max_examples=40, stateful_step_count=50)
