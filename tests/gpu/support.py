"""Tiny random models, and engines whose free slots hold NaN."""

from dataclasses import replace

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from gpu import Engine
from tests.support import HEADER, ID_COUNT, numerals

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SCALE = 0.01  # At the default tolerance, a tiny model then has some of its moved tokens repaired.
LEADS = list(b"Dr. "), list(b'{"na')  # What stands in for them under a tokenizer of numerals.
TINY = {
    "vocab_size": ID_COUNT,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "initializer_range": 0.15,  # Wide enough for attention to be uneven, so that a wrong key shows.
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}


def tiny_model(model_type="llama", **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **{**TINY, **changes})
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").to(DEVICE).eval()


def with_scale(engine, scale=SCALE):
    """As if its model were calibrated."""
    engine._core.context = replace(engine._core.context, kl_scale=scale)
    return engine


def engine_of(model, vocabulary=None, scale=SCALE, **settings):
    engine = Engine(model, vocabulary, **{"tokenizer": numerals(), "kv_tokens": 2048, **settings})
    if scale:
        with_scale(engine, scale)
    poison_free_slots(engine)
    return engine


def runner_of(engine):
    return engine._core.runner


def free_slots_of(engine):
    """Unlike `stats`, it does not bring the pool up to date first."""
    return engine._store.pool.free


def wait_until_idle(engine):
    engine._loop.wait_until_idle()


def always_load_from_tiers(engine):
    """Otherwise the clock decides between loading KV and computing it."""
    engine._storage.costs.favour_loading = lambda *_: True


def poison_free_slots(engine):
    pool, runner = engine._store.pool, engine._core.runner
    free = torch.from_numpy(np.flatnonzero(pool.users == 0))
    for tensor in runner.kv.views():
        tensor[:, free] = torch.nan


def check_idle(engine):
    if engine._core.prefetch_queue and not engine._loop._closed:
        engine._loop.wait_until_idle()
    with engine._loop.locked():  # Its thread may still be ending a request.
        engine._store.validate()
    stats = engine.stats()
    assert stats.in_use_tokens == stats.swapped_tokens == 0
    assert stats.free_tokens + stats.cached_tokens == stats.capacity_tokens


@torch.no_grad()
def stock_logits(model, tokens):
    return model(torch.tensor([list(tokens)], device=model.device)).logits[0]


@torch.no_grad()
def stock_movable(model, document, start):
    """The stock model's mean cache of `document` at `start`, and those behind each lead, which it is the mean of."""
    caches = []
    for lead in LEADS:
        tokens, cache = [*HEADER, *lead, *document], DynamicCache()
        positions = torch.arange(len(tokens), device=DEVICE) + start - len(HEADER) - len(lead)
        model(torch.tensor([tokens], device=DEVICE), position_ids=positions[None], past_key_values=cache)
        caches.append(cache)
    mean = DynamicCache()
    for number, (one, other) in enumerate(zip(*(cache.layers for cache in caches), strict=True)):
        keys, values = ((getattr(one, n) + getattr(other, n))[:, :, -len(document) :] / 2 for n in ("keys", "values"))
        mean.update(keys, values, number)
    return mean, caches


def head_cost(length):
    """The tokens computed to build the movable copy of a short text."""
    return sum(len(HEADER) + len(lead) + length for lead in LEADS)


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(torch.as_tensor(actual).cpu(), torch.as_tensor(expected).cpu(), atol=tolerance, rtol=0)


def check_reply(model, prompt, reply):
    """Every token is the stock model's greedy choice, with its log-probability."""
    logprobs = stock_logits(model, [*prompt, *reply.tokens])[len(prompt) - 1 : -1].log_softmax(-1)
    assert_close(reply.logprobs, logprobs[range(len(logprobs)), reply.tokens])
    assert_close(reply.logprobs, logprobs.max(-1).values, 2e-4)


def run_all(engine):
    while engine.step():
        engine._store.validate()
        poison_free_slots(engine)


def after_each_pass(engine, hook):
    """Calls `hook(batch)` when a pass has written its KV, and before that is marked as written. It may raise.

    A module's forward hook would not do, since a CUDA graph's replay calls none. Returns a function that removes it.
    """
    batch = engine._core.scheduler.batch
    mark_written = batch.mark_written

    def hooked():
        hook(batch)
        mark_written()

    batch.mark_written = hooked
    return lambda: setattr(batch, "mark_written", mark_written)


def before_each_preemption(engine, hook):
    """Calls `hook(job, kept)` for a job that is about to lose its seat, and all but `kept` of its written slots."""
    queues = engine._core.scheduler._queues
    preempt = queues.preempt

    def hooked(entry, kept=None):
        hook(entry.job, len(entry.job.written_slots()) if kept is None else kept)
        preempt(entry, kept)

    queues.preempt = hooked
