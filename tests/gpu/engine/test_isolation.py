from dataclasses import replace

import pytest
import torch

from dedup import Cord, CordError, Planner, Segment
from tests.gpu.support import check_reply, run_all
from tests.support import HEADER, ids, numerals, text

DOCUMENT, SECRET, QUESTION = ids(1, 150), ids(2, 120), ids(3, 40)
MOVED = [7, *DOCUMENT, *QUESTION]


def ask(engine, prompt, tenant, reuse="blend"):
    return engine.generate(prompt, tenant=tenant, reuse=reuse, max_tokens=2)


@pytest.mark.parametrize("reuse", ["exact", "blend"])
@pytest.mark.parametrize("guess", [SECRET, [9, *SECRET, *QUESTION]], ids=["as a prefix", "moved"])
def test_another_tenants_text_changes_nothing(new_engine, reuse, guess):
    seen, fresh = new_engine(), new_engine()
    ask(seen, SECRET, "a", reuse)
    assert ask(seen, guess, "b", reuse) == ask(fresh, guess, "b", reuse)
    assert ask(seen, SECRET, "a", reuse).usage.cached_tokens == 119


def test_a_shared_block_knows_nothing_of_the_request_that_caused_it(vocabulary, new_engine):
    vocabulary.publish(text(DOCUMENT))
    outcomes = []
    for secret in (SECRET, ids(9, 120)):
        engine = new_engine()
        ask(engine, [*secret, *DOCUMENT, *QUESTION], "a")
        store = engine._store
        physical_slots = torch.from_numpy(store.pool.physical[store.published("public", is_movable=True).slots()])
        stored = [tensor[:, physical_slots] for tensor in engine._core.runner.kv.views()]
        outcomes.append((*stored, engine.prefill(MOVED, tenant="b", reuse="blend").logits))
    assert outcomes[0][0].shape[1] == 152
    assert all(torch.equal(one, other) for one, other in zip(*outcomes, strict=True))


@pytest.mark.parametrize("scope", ["group:legal", "tenant:a"])
@pytest.mark.parametrize("prompt", [[*HEADER, *DOCUMENT, 7], MOVED], ids=["as a prefix", "moved"])
def test_a_resident_chunk_serves_its_scope_alone(vocabulary, engine, scope, prompt):
    vocabulary.publish(text(DOCUMENT), scope=scope)
    vocabulary.add_member("legal", "a")
    assert ask(engine, prompt, "a").usage.cached_tokens > 120
    assert ask(engine, prompt, "b").usage.cached_tokens == 0


def test_a_planned_cord_gives_the_reply_of_its_prompt_through_json(vocabulary, new_engine):
    vocabulary.publish(text(DOCUMENT))
    planner = Planner(vocabulary, numerals())
    planner.plan(SECRET, tenant="a")
    cord = planner.plan(SECRET + MOVED, tenant="a")  # With a history chunk that the engine has never computed.
    assert len([segment for segment in cord.segments if segment.chunk]) == 2
    reply = ask(new_engine(), Cord.from_json(cord.to_json()), "a")
    assert reply == ask(new_engine(), SECRET + MOVED, "a")
    assert 150 > sum(reply.chunk_tokens.values()) == reply.usage.moved_tokens > 0


@pytest.mark.parametrize("reuse", ["off", "exact", "blend"])
def test_a_forged_or_stale_cord_is_refused_and_changes_nothing(vocabulary, engine, reuse):
    public, removed = vocabulary.publish_many([text(DOCUMENT), text(ids(4, 150))])
    private = vocabulary.publish(text(SECRET), scope="tenant:a")
    planner = Planner(vocabulary, numerals())
    stale = planner.plan(ids(4, 150), tenant="b")
    vocabulary.remove(removed)
    planner.plan(ids(5, 100), tenant="a")
    cords = {
        "stale or forged": stale,
        "outside this tenant's scope": planner.plan(SECRET, tenant="a"),
        "history outside": planner.plan(ids(5, 100), tenant="a"),
        "tokens differ": Cord([7, *DOCUMENT[1:]], [Segment(0, 150, public)]),
        "its tokens differ": Cord(DOCUMENT, [Segment(0, 150, public, 10**9)]),
        "another tokenizer": replace(planner.plan(DOCUMENT, tenant="b"), tokenizer="0" * 32),
    }
    before = engine.stats()
    for cause, cord in cords.items():
        with pytest.raises(CordError, match=cause):
            ask(engine, cord, "b", reuse)
    assert engine.stats() == before

    def refusal(chunk):
        with pytest.raises(CordError) as raised:
            ask(engine, Cord(SECRET, [Segment(0, 120, chunk)]), "b", reuse)
        return str(raised.value).replace(chunk, "ID")

    assert refusal(private) == refusal("0" * 64)


def test_removing_a_chunk_returns_its_memory_and_cuts_the_paths_that_use_it(model, vocabulary, new_engine):
    engine = new_engine(repair=0)
    gone, _ = vocabulary.publish_many([text(DOCUMENT), text(DOCUMENT[:80] + SECRET)])
    prompts = {"a": [*ids(6, 30), *DOCUMENT, *QUESTION], "b": [*HEADER, *DOCUMENT, 7]}
    for tenant, prompt in prompts.items():
        ask(engine, prompt, tenant)
    vocabulary.remove(gone)
    assert engine.stats().cached_tokens == 2 * 82 + 30  # Both copies of the other chunk's start, and a's own.
    assert ask(engine, prompts["a"], "a").usage.moved_tokens == 80
    check_reply(model, prompts["b"], ask(engine, prompts["b"], "b"))


@pytest.mark.parametrize("steps", range(5))
@pytest.mark.parametrize("change", ["remove", "leave"])
def test_a_chunk_withdrawn_in_mid_request_is_not_kept(vocabulary, new_engine, steps, change):
    engine = new_engine(step_tokens=100)
    chunk = vocabulary.publish(text(DOCUMENT), scope="group:legal")
    vocabulary.add_member("legal", "a")
    request = engine.submit(MOVED, tenant="a", reuse="blend", max_tokens=5)
    for _ in range(steps):
        engine.step()
    vocabulary.remove(chunk) if change == "remove" else vocabulary.remove_member("legal", "a")
    run_all(engine)
    assert (request.result().usage.moved_tokens > 0) == (steps > 0)
    assert ask(engine, MOVED, "a").usage.moved_tokens <= 23  # Repairs ahead of the first shared slot are its own.
    engine.forget("a")
    assert change == "leave" or engine.stats().cached_tokens == 0


def test_forgetting_a_tenant_drops_its_cache_alone_even_while_it_runs(engine):
    ask(engine, SECRET, "a")
    ask(engine, SECRET, "b")
    request = engine.submit(DOCUMENT, tenant="a", max_tokens=4)
    engine.step()
    engine.forget("a")
    run_all(engine)
    assert (len(request.result().tokens), engine.stats().cached_tokens) == (4, 121)
    assert ask(engine, [9, *SECRET, *DOCUMENT], "a").usage.cached_tokens == 0
