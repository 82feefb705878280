"""A preempted request resumes with the bits, the usage and the cache that it would have had."""

import numpy as np
import pytest
import torch

from dedup import Vocabulary
from gpu import EngineError, Tiers
from gpu.kvcache.swap import SwapSpace
from tests.gpu.support import always_load_from_tiers, check_idle, check_reply, engine_of, poison_free_slots, run_all
from tests.support import HEADER, ids, text

POOL = 900
OPENING, DOCUMENT, OWN = ids(1, 90), ids(2, 150), ids(3, 100)
EARLIER = [*HEADER, *OPENING, 7, *OWN, *DOCUMENT, *ids(4, 40)]
PROMPTS = {
    "next turn": [*EARLIER, 8, *DOCUMENT[20:120], *ids(5, 40)],
    "rearranged": [*HEADER, *OPENING, 8, *DOCUMENT[30:], 9, *OWN, *DOCUMENT[:100], *ids(5, 40)],
}
OPTIONS = {"max_tokens": 6, "temperature": 1.0, "seed": 3, "frequency_penalty": 0.5}


def scene(model, reuse, **settings):
    """An engine in which tenant a has had one turn."""
    vocabulary = Vocabulary()
    vocabulary.publish_many([text(OPENING), text(DOCUMENT)])
    engine = engine_of(model, vocabulary, **{"kv_tokens": POOL, "step_tokens": 64, "repair": 0.2, **settings})
    engine.generate(EARLIER, tenant="a", reuse=reuse, max_tokens=1)
    return engine, vocabulary


def preempt(engine, share_kept, evict=True):
    """Cuts every running request back, whatever the policy would do, and then empties the cache."""
    queues, store = engine._core.scheduler._queues, engine._store
    for entry in list(queues.running):
        queues.preempt(entry, int(share_kept * len(entry.job.written_slots())))
    if evict:
        store.make_room(store.pool.capacity, None)
    store.validate()
    poison_free_slots(engine)


def finish(engine, request):
    run_all(engine)
    check_idle(engine)
    return request.result()


@pytest.mark.parametrize(
    ("reuse", "prompt", "settings"),
    [
        ("off", "next turn", {}),
        ("exact", "next turn", {}),
        ("blend", "next turn", {}),
        ("blend", "rearranged", {}),
        ("blend", "rearranged", {"repair": None, "tolerance": 0.05}),
    ],
)
def test_preempted_before_any_pass_and_by_any_amount_a_request_gives_the_same_reply(model, reuse, prompt, settings):
    def reply(after, share_kept, evict):
        engine, _ = scene(model, reuse, **settings)
        request = engine.submit(PROMPTS[prompt], tenant="a", reuse=reuse, **OPTIONS)
        for _ in range(after):
            engine.step()
        was_done = request.done
        preempt(engine, share_kept, evict)
        swapped.append(engine.stats().swapped_tokens)
        return was_done, finish(engine, request)

    swapped = []
    _, expected = reply(100, 1, False)
    for after in range(1, 100):
        was_done, resumed = reply(after, *[(0, True), (0.5, True), (0, False), (0.85, True)][after % 4])
        assert resumed == expected, after
        if was_done:
            break
    assert bool(expected.usage.moved_tokens) == any(swapped) == (reuse == "blend")


@pytest.mark.parametrize("change", ["nothing", "keep=False", "forget", "withdraw"])
@pytest.mark.parametrize("prompt", PROMPTS)
def test_a_blended_reply_survives_repeated_preemption_and_the_loss_of_all_it_was_made_from(model, prompt, change):
    options = {"tenant": "a", "reuse": "blend", "keep": change != "keep=False", **OPTIONS}
    expected = scene(model, "blend")[0].generate(PROMPTS[prompt], **options)
    engine, vocabulary = scene(model, "blend")
    request, random = engine.submit(PROMPTS[prompt], **options), np.random.default_rng(0)
    engine.step()
    preempt(engine, 0)
    if change == "forget":
        engine.forget("a")
    for chunk in vocabulary.chunks() if change == "withdraw" else ():
        vocabulary.remove(chunk.id)
    for _ in range(12):
        for _ in range(random.integers(1, 9)):
            engine.step()
        preempt(engine, random.choice([0, 0.3, 0.7, 0.95]))
    assert finish(engine, request) == expected
    assert engine.stats().preemptions > 5
    assert change == "nothing" or engine.tenant_tokens() == {}
    assert change != "withdraw" or engine.stats().cached_tokens == 0


@pytest.mark.parametrize("after", [1, 2, 4])
def test_a_blended_path_that_came_from_host_memory_is_preempted_like_any_other(model, after):
    def reply(is_preempted):
        engine, _ = scene(model, "blend", tiers=Tiers(host_tokens=4096))
        always_load_from_tiers(engine)
        preempt(engine, 0)
        request = engine.submit(PROMPTS["next turn"], tenant="a", reuse="blend", **OPTIONS)
        for _ in range(after if is_preempted else 0):
            engine.step()
        preempt(engine, 0)
        return finish(engine, request), engine.stats()

    (expected, stats), (resumed, preempted) = reply(False), reply(True)
    assert resumed == expected
    assert stats.loaded_tokens > 200
    assert preempted.preemptions == 1


def test_a_huge_max_tokens_changes_no_move_and_the_whole_reply_still_fits(model):
    """The move needs its chunk up to the match's end, for which the pool has no room beside the reply."""
    vocabulary, prompt = Vocabulary(), [7, *ids(1, 200)[120:], *ids(2, 32)]
    vocabulary.publish(text(ids(1, 200)))
    options = {"tenant": "a", "reuse": "blend", "truncate_reply": True}
    expected = engine_of(model, vocabulary, repair=0.1).generate(prompt, max_tokens=712 - len(prompt), **options)
    engine = engine_of(model, vocabulary, kv_tokens=712, repair=0.1)
    request = engine.submit(prompt, max_tokens=262_144, **options)
    while len(request.tokens) < 582:
        engine.step()
    preempt(engine, 0)
    assert finish(engine, request) == expected
    assert expected.usage.moved_tokens == 72


def test_endless_requests_of_several_tenants_all_end_with_the_replies_that_they_get_alone(model, new_engine):
    engine = new_engine(kv_tokens=160, step_tokens=64)
    prompts = [ids(number // 2, 30 + 5 * number) for number in range(5)]  # Some share a prefix.
    options = {"max_tokens": 10**6, "truncate_reply": True}
    sent = [engine.submit(prompt, tenant=str(number // 2), **options) for number, prompt in enumerate(prompts)]
    run_all(engine)
    assert engine.stats().preemptions >= 5
    for prompt, request in zip(prompts, sent, strict=True):
        assert request.result().logprobs == engine.generate(prompt, tenant="alone", reuse="off", **options).logprobs
    check_reply(model, prompts[0], sent[0].result())


def test_a_preempted_build_goes_on_from_where_it_was(vocabulary, new_engine):
    engine = new_engine(step_tokens=64)
    vocabulary.publish(text(DOCUMENT), opening=True)
    request = engine.submit([*DOCUMENT, 7], tenant="a", max_tokens=1)
    engine.step()
    preempt(engine, 0, evict=False)
    assert finish(engine, request).usage.cached_tokens == engine.stats().built_tokens == 150


def test_requests_that_share_a_blended_path_share_its_host_copy_and_a_cancellation_frees_it(model):
    engine, _ = scene(model, "blend")
    sent = [engine.submit([*EARLIER, 20 + number], tenant="a", reuse="blend") for number in range(5)]
    engine.step()
    preempt(engine, 0)
    assert 0 < engine.stats().swapped_tokens < len(EARLIER)
    for request in sent:
        request.cancel()
    check_idle(engine)


def test_while_the_swap_space_is_full_only_requests_that_could_add_to_it_wait(model, monkeypatch):
    engine, _ = scene(model, "blend")
    engine.submit(ids(8, 10), tenant="c", max_tokens=20)
    with monkeypatch.context() as patches:
        patches.setattr(SwapSpace, "is_full", True)
        blended = engine.submit([*EARLIER, 7], tenant="a", reuse="blend", max_tokens=1)
        plain = engine.submit(ids(9, 10), tenant="b", reuse="blend", max_tokens=1)
        for _ in range(5):
            engine.step()
        assert (blended.done, plain.done) == (False, True)
    assert finish(engine, blended).usage.moved_tokens


def test_a_request_whose_kv_cannot_be_swapped_out_fails_alone(model, monkeypatch):
    def no_memory(*_):
        raise torch.OutOfMemoryError

    engine, _ = scene(model, "blend")
    victim = engine.submit([*EARLIER, 7], tenant="a", reuse="blend")
    engine.step()
    monkeypatch.setattr(SwapSpace, "save", no_memory)
    check_reply(model, ids(9, POOL - 2), engine.generate(ids(9, POOL - 2), tenant="b", max_tokens=1))
    with pytest.raises(EngineError, match="OutOfMemoryError"):
        finish(engine, victim)
