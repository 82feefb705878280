import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from dedup import DedupError, PromptError
from gpu import EngineError
from tests.gpu.support import after_each_pass, assert_close, check_reply, run_all
from tests.support import HEADER, ID_COUNT, ids, text

DOCUMENT, QUESTION = ids(1, 150), ids(2, 40)


def watch_passes(engine, monkeypatch):
    """For each pass, (tokens, whether it is a probe) of each sequence."""
    runner, passes = engine._core.runner, []
    run = runner.run

    def watched(batch):
        passes.append([(len(sequence.positions), sequence.attention_mass is not None) for sequence in batch.sequences])
        return run(batch)

    monkeypatch.setattr(runner, "run", watched)
    return passes


def fail_next_pass(engine, error=torch.OutOfMemoryError):
    def fail(_):
        remove()
        raise error("out of memory")

    remove = after_each_pass(engine, fail)


def test_one_pass_packs_decoding_probing_building_and_prefill(model, vocabulary, new_engine, monkeypatch):
    warm, _ = vocabulary.publish_many([text(DOCUMENT), text(ids(3, 100))])
    engine = new_engine(step_tokens=200)
    engine.warm(warm, blend=True)
    prompts = [ids(4, 10), [7, *DOCUMENT, *QUESTION], [*HEADER, *ids(3, 100), 7], ids(5, 300)]
    requests = [engine.submit(prompts[0], tenant="a", max_tokens=9)]
    engine.step()
    passes = watch_passes(engine, monkeypatch)
    requests += [engine.submit(prompt, tenant="b", reuse="blend", max_tokens=3) for prompt in prompts[1:]]
    tables = [
        table.whole.data_ptr()
        for table in (engine._core.scheduler.batch.tokens, engine._core.scheduler.batch.block_tables)
    ]
    run_all(engine)
    assert passes[0] == [(1, False), (1, False), (100, False), (98, False)]
    assert sorted(passes[1]) == [(1, False), (1, False), (9, True), (189, False)]
    assert max(sum(count for count, _ in sequences) for sequences in passes) == 200
    assert tables == [
        t.whole.data_ptr() for t in (engine._core.scheduler.batch.tokens, engine._core.scheduler.batch.block_tables)
    ]
    for number in (0, 2, 3):
        check_reply(model, prompts[number], requests[number].result())
    alone = new_engine().generate(prompts[1], tenant="b", reuse="blend", max_tokens=3)
    assert_close(requests[1].result().logprobs, alone.logprobs)


@pytest.mark.parametrize("cancel_builder", [False, True])
def test_requests_wait_for_a_build_under_way_and_take_it_over_if_it_stops(
    model, vocabulary, new_engine, cancel_builder
):
    vocabulary.publish(text(DOCUMENT), opening=True)
    engine = new_engine(step_tokens=64)
    first, *others = (engine.submit([*DOCUMENT, 7], tenant=tenant, max_tokens=2) for tenant in "abcd")
    engine.step()
    assert engine._store.published("public").size == 0  # Part written, so not visible.
    if cancel_builder:
        first.cancel()
    run_all(engine)
    assert engine.stats().built_tokens == 150
    for request in others:
        check_reply(model, [*DOCUMENT, 7], request.result())


def test_every_length_around_the_pools_size_finishes_or_is_refused_at_once(model, new_engine):
    engine = new_engine(kv_tokens=128)
    assert engine.context_limit == 128
    for length in range(112, 145):
        if length + 8 <= 128:
            long = engine.submit(ids(length, length), tenant="a", max_tokens=8)
        else:
            with pytest.raises(PromptError, match="limit of 128"):
                engine.submit(ids(length, length), tenant="a", max_tokens=8)
        short = engine.submit(ids(3, 20), tenant="b", max_tokens=2)
        run_all(engine)
        check_reply(model, ids(3, 20), short.result())
        check_reply(model, ids(min(length, 120), min(length, 120)), long.result())
    assert len(engine.generate(ids(1, 125), tenant="a").tokens) == 3
    assert engine.prefill(ids(1, 128), tenant="a").cache.get_seq_length() == 127


def test_the_models_own_context_limits_a_larger_pool(new_engine):
    assert new_engine(kv_tokens=5000).context_limit == 2048


@pytest.mark.parametrize("prompt", [ids(5, 100), [*DOCUMENT, 7]], ids=["prefill", "build"])
def test_a_failed_pass_fails_its_requests_alone_and_keeps_nothing(model, vocabulary, new_engine, prompt):
    vocabulary.publish(text(DOCUMENT), opening=True)
    engine = new_engine(step_tokens=64)
    engine.generate(ids(9, 2000), tenant="earlier", reuse="off", max_tokens=1)
    fail_next_pass(engine)
    failed, behind = (engine.submit(prompt, tenant=tenant, max_tokens=3) for tenant in "ab")
    run_all(engine)
    with pytest.raises(EngineError, match=r"failed: OutOfMemoryError$"):
        failed.result()
    assert failed.tokens == []
    check_reply(model, prompt, behind.result())
    check_reply(model, prompt, engine.generate(prompt, tenant="a", max_tokens=3))


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, IndexError, ValueError])
def test_a_request_that_breaks_a_shared_pass_is_the_only_one_to_fail(model, vocabulary, engine, error):
    def fail_on_poison(batch):
        if (batch.tokens.filled == 9).any():
            raise error("secret")

    vocabulary.publish(text(DOCUMENT))
    engine.warm(vocabulary.chunks()[0].id)
    sent = [(ids(4, 30), "exact"), ([*ids(5, 30), 9], "exact"), ([7, *DOCUMENT, *QUESTION], "blend")]
    alone = [engine.generate(prompt, tenant=f"a{len(prompt)}", reuse=reuse, max_tokens=2) for prompt, reuse in sent]
    after_each_pass(engine, fail_on_poison)
    first, broken, last = (engine.submit(prompt, tenant="b", reuse=reuse, max_tokens=2) for prompt, reuse in sent)
    run_all(engine)
    assert [first.result(), last.result()] == [alone[0], alone[2]]
    with pytest.raises(EngineError, match=f"^the request failed: {error.__name__}$"):
        broken.result()


def test_an_interrupt_frees_the_request(model, engine):
    fail_next_pass(engine, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        engine.generate(DOCUMENT, tenant="a")
    assert engine.stats().free_tokens == 2048
    check_reply(model, DOCUMENT, engine.generate(DOCUMENT, tenant="a", max_tokens=2))


def test_output_that_is_not_finite_is_an_error_and_is_not_kept(engine, monkeypatch):
    run = engine._core.runner.run
    monkeypatch.setattr(engine._core.runner, "run", lambda batch: run(batch) * torch.nan)
    for call in (engine.generate, engine.prefill):
        with pytest.raises(EngineError, match="not finite"):
            call(DOCUMENT, tenant="a")
    assert engine.stats().cached_tokens == 0


def test_decoding_never_starts_over_an_unwritten_position(engine, monkeypatch):
    monkeypatch.setattr(engine._core.scheduler.batch, "mark_written", lambda: None)
    request = engine.submit(DOCUMENT, tenant="a", reuse="off")
    run_all(engine)
    with pytest.raises(EngineError, match="never written"):
        request.result()


@pytest.mark.parametrize("seed", range(6))
def test_random_traffic_and_cancellations_in_a_small_pool(model, vocabulary, new_engine, seed):
    random = np.random.default_rng(seed)
    parts = [ids(number, 70 + 15 * number) for number in range(6)]
    chunks = vocabulary.publish_many(map(text, parts[:3]))
    engine, sent = new_engine(kv_tokens=520, step_tokens=96, repair=(0.15, 1, None, 1)[seed % 4]), []
    for _ in range(50):
        prompt = HEADER * random.integers(2) + [
            t for n in random.integers(0, 6, 3) for t in parts[n][random.choice([0, 0, 9]) :]
        ]
        reuse = random.choice(["off", "exact", "blend", "blend"])
        sent.append((prompt, reuse, engine.submit(prompt, tenant=random.choice(["a", "b"]), reuse=reuse, max_tokens=3)))
        for _ in range(random.integers(8)):
            engine.step()
            engine._store.validate()
        if random.random() < 0.2:
            sent.pop(random.integers(len(sent)))[2].cancel()
        if random.random() < 0.1:
            vocabulary.remove(chunks[number := random.integers(3)])
            engine.step()
            vocabulary.publish(text(parts[number]))
    run_all(engine)
    for prompt, reuse, request in sent:
        if reuse != "blend" or seed % 2 or not request.result().usage.moved_tokens:
            check_reply(model, prompt, request.result())


def test_threads_share_passes_and_get_their_own_replies(model, engine, monkeypatch):
    passes = watch_passes(engine, monkeypatch)
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda n: engine.generate(ids(n, 50), tenant=str(n), max_tokens=40), range(8)))
    for number, reply in enumerate(replies):
        check_reply(model, ids(number, 50), reply)
    assert max(map(len, passes)) > 1


def test_a_request_reports_that_it_is_waiting_or_cancelled(engine):
    request = engine.submit(DOCUMENT, tenant="a")
    with pytest.raises(EngineError, match="not done"):
        request.result()
    request.cancel()
    assert not engine.step()
    with pytest.raises(EngineError, match="cancelled"):
        request.result()


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"prompt": []}, "empty"),
        ({"prompt": [-1]}, "out of range"),
        ({"prompt": [ID_COUNT]}, "out of range"),
        ({"prompt": "7 \ud800"}, "surrogate"),
        ({"prompt": [7] * 2049}, "past the limit of 2,048"),
        ({"max_tokens": 2048}, "past the context limit"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"reuse": "yes"}, "reuse"),
        ({"tenant": ""}, "tenant"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": 0}, "top_p"),
        ({"top_k": 0.5}, "top_k"),
        ({"seed": -1}, "seed"),
    ],
)
def test_bad_input_is_named_and_leaves_a_running_request_alone(model, engine, bad, cause):
    good = engine.submit(QUESTION, tenant="a", max_tokens=4)
    engine.step()
    before = engine.stats()
    with pytest.raises(DedupError, match=cause):
        engine.generate(**{"prompt": [7], "tenant": "b", **bad})
    assert engine.stats() == before
    run_all(engine)
    check_reply(model, QUESTION, good.result())


def test_the_engine_can_be_called_inside_a_transaction_while_another_thread_generates(vocabulary, engine):
    stop = threading.Event()

    def generate():
        while not stop.is_set():
            engine.generate([7, *DOCUMENT, *QUESTION], tenant="a", reuse="blend", max_tokens=3)

    def administer():
        for seed in range(10, 40):
            with vocabulary.transaction():
                built.append(engine.warm(vocabulary.publish(text(ids(seed, 70)), "policy", replace=True)))
                engine.forget("a")

    built = []
    threads = [threading.Thread(target=work, daemon=True) for work in (administer, generate)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
        stop.set()
    assert not any(thread.is_alive() for thread in threads)
    assert built == [72] * 30
