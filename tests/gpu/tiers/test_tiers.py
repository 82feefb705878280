"""Host memory and disk behind the pool."""

import pytest
import torch

from dedup import DedupError
from gpu import Tiers
from gpu.tiers.costs import Costs
from tests.gpu.support import check_reply, run_all, tiny_model
from tests.gpu.tiers import BLEND_POOL, ask, files, flush, places
from tests.support import HEADER, ids, text

SECRET, DOCUMENT = ids(1, 150), ids(2, 200)


@places
def test_an_evicted_prompt_comes_back_to_the_bit_for_its_owner_alone(spilling, place):
    engine = spilling(place)
    cold = ask(engine, SECRET)
    flush(engine)
    assert engine.tenant_tokens().get("a", 0) == 0
    assert ask(engine, SECRET, "b", keep=False).usage.cached_tokens == 0
    assert ask(engine, SECRET, salt="other", keep=False).usage.cached_tokens == 0
    warm = ask(engine, SECRET)
    assert (warm.usage.cached_tokens, warm.miss_reason, engine.stats().loaded_tokens) == (149, None, 149)
    assert (warm.tokens, warm.logprobs) == (cold.tokens, cold.logprobs)


@places
@pytest.mark.parametrize("shared", [1, 63, 64, 65, 140])
def test_a_prompt_that_leaves_a_stored_path_loads_what_they_have_in_common(model, spilling, place, shared):
    engine, prompt = spilling(place), [*SECRET[:shared], 7, 8]
    ask(engine, SECRET)
    flush(engine)
    check_reply(model, prompt, reply := ask(engine, prompt))
    assert reply.usage.cached_tokens == shared
    assert ask(engine, SECRET).usage.cached_tokens == 149


@places
def test_an_evicted_chunk_is_loaded_and_not_built_again(vocabulary, spilling, place):
    vocabulary.publish(text(DOCUMENT))
    engine, prompt = spilling(place, repair=0.2, kv_tokens=BLEND_POOL), [7, 8, 9, *DOCUMENT, *ids(3, 40)]
    first = ask(engine, prompt, reuse="blend", keep=False)
    built = engine.stats().built_tokens
    flush(engine)
    again = ask(engine, prompt, "b", reuse="blend")
    assert (again.logprobs, again.usage) == (first.logprobs, first.usage)
    assert engine.stats().built_tokens == built
    assert engine.stats().loaded_tokens >= 200


def test_a_blended_conversation_goes_on_from_host_memory_as_it_would_have(vocabulary, spilling):
    chunk, replies = vocabulary.publish(text(DOCUMENT)), []
    prompt = [7, 8, 9, *DOCUMENT, *ids(3, 40)]
    for is_evicted in (False, True):
        engine = spilling("host", repair=0.2, kv_tokens=BLEND_POOL)
        assert ask(engine, prompt, reuse="blend").usage.moved_tokens
        if is_evicted:
            flush(engine)
        replies.append(ask(engine, [*prompt, 7, 7], reuse="blend"))
    assert replies[0] == replies[1]
    flush(engine)
    assert ask(engine, prompt, keep=False).usage.cached_tokens == 3
    vocabulary.remove(chunk)
    assert ask(engine, prompt, reuse="blend").usage.moved_tokens == 0


def test_host_memory_hands_on_to_the_disk_and_both_keep_their_budgets(model, spilling):
    engine = spilling("disk", tiers={"host_tokens": 256, "disk_bytes": 400_000})
    prompts = [ids(seed, 190) for seed in range(10)]
    for prompt in prompts:
        ask(engine, prompt)
        assert engine.stats().host_tokens <= 256
    engine._storage.flush()
    assert 300_000 < sum(path.stat().st_size for path in files(engine)) <= engine.stats().disk_bytes <= 400_000
    check_reply(model, prompts[5], reply := ask(engine, prompts[5]))
    assert (reply.usage.cached_tokens, ask(engine, prompts[0]).usage.cached_tokens) == (189, 0)


def test_one_off_prompts_do_not_flush_chunks_from_host_memory(vocabulary, spilling):
    engine, chunk = spilling("host", tiers={"host_tokens": 640}), vocabulary.publish(text(DOCUMENT))
    engine.warm(chunk)
    for seed in range(8):
        ask(engine, ids(10 + seed, 390), f"passer-by {seed}")
    assert engine.warm(chunk) == 0


def test_private_blocks_reach_the_disk_only_if_the_operator_says_so(vocabulary, spilling):
    own = vocabulary.publish(text(DOCUMENT), scope="tenant:a")
    engine = spilling("disk", tiers={"host_tokens": 64, "private_on_disk": False})
    engine.warm(own)
    ask(engine, SECRET)
    flush(engine)
    assert files(engine) == []


@places
def test_erasure_reaches_every_tier_and_spares_other_tenants(spilling, place):
    engine = spilling(place)
    for tenant in "ab":
        ask(engine, SECRET, tenant)
    flush(engine)
    before = files(engine)
    engine.forget("a")
    assert len(before) - len(files(engine)) == (3 if place == "disk" else 0)
    assert [ask(engine, SECRET, tenant).usage.cached_tokens for tenant in "ab"] == [0, 149]


@places
def test_a_removed_chunk_leaves_every_tier_and_a_groups_stays_its_own(vocabulary, spilling, place):
    vocabulary.add_member("g", "a")
    chunk, prompt = vocabulary.publish(text(DOCUMENT), scope="group:g"), [*HEADER, *DOCUMENT, 7]
    engine = spilling(place)
    engine.warm(chunk)
    flush(engine)
    assert [ask(engine, prompt, tenant, keep=False).usage.cached_tokens for tenant in "ba"] == [0, 202]
    vocabulary.remove(chunk)
    stats = engine.stats()
    assert (stats.host_tokens, stats.disk_bytes, files(engine)) == (0, 0, [])


def test_a_quota_bounds_what_a_tenant_keeps_in_all_tiers(spilling):
    engine = spilling("host")
    ask(engine, SECRET)
    flush(engine)
    engine.set_limits("a", quota_tokens=200)
    assert ask(engine, SECRET).usage.cached_tokens == 0
    flush(engine)
    assert engine.stats().host_tokens == 0


@places
def test_eight_conversations_that_spill_and_reload_each_get_their_own_reply(model, spilling, place):
    engine = spilling(place, step_tokens=64)
    prompts = [[*ids(0, 70), *ids(seed, 60)] for seed in range(1, 9)]
    for _ in range(2):
        requests = [engine.submit(prompt, tenant=str(n), max_tokens=3) for n, prompt in enumerate(prompts)]
        run_all(engine)
        for prompt, request in zip(prompts, requests, strict=True):
            check_reply(model, prompt, request.result())
        prompts = [[*prompt, *request.tokens, 7] for prompt, request in zip(prompts, requests, strict=True)]
    assert engine.stats().loaded_tokens > 500


def test_what_is_faster_to_compute_is_computed_and_counted_so(spilling):
    engine = spilling("host")
    cold = ask(engine, SECRET)
    flush(engine)
    engine._storage._loader.costs = costs = Costs(copy_a_page=1)
    costs.computed(1000, 1)
    again = ask(engine, SECRET)
    assert (again.usage, again.logprobs, engine.stats().loaded_tokens) == (cold.usage, cold.logprobs, 0)


def test_a_slow_disk_is_passed_over_and_in_the_end_tried_again():
    costs = Costs(copy_a_page=0.001)
    costs.read(0.5)
    assert costs.favour_loading(64, 1, 1)
    costs.computed(640, 1)
    assert costs.favour_loading(64, 1, 0)
    assert [costs.favour_loading(64, 1, 1) for _ in range(20)].index(True) == 16


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.slow
def test_half_precision_comes_back_from_the_disk_to_the_bit(spilling, dtype):
    engine = spilling("disk", model=tiny_model().to(dtype))
    before = engine.prefill(SECRET, tenant="a")
    flush(engine)
    after = engine.prefill(SECRET, tenant="a")
    assert after.usage.cached_tokens == 149
    for one, other in zip(before.cache.layers, after.cache.layers, strict=True):
        assert torch.equal(one.keys, other.keys)
        assert torch.equal(one.values, other.values)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"host_tokens": -1}, "host_tokens"),
        ({"host_tokens": 5}, "less than one page"),
        ({"disk_bytes": 5}, "need disk"),
        ({"disk": ""}, "path of a folder"),
        ({"disk": __file__}, "it is a file"),
        ({"disk": ".", "private_on_disk": "no"}, "True or False"),
    ],
)
def test_wrong_settings_are_refused_by_name(new_engine, settings, cause):
    with pytest.raises(DedupError, match=cause):
        new_engine(tiers=Tiers(**settings))
