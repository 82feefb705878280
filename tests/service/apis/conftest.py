from functools import cache

import pytest
from transformers import AutoTokenizer

from dedup import Vocabulary
from gpu import Engine
from gpu.sampling.sampler import Sample
from gpu.scheduler import executor
from tests.gpu.support import runner_of, tiny_model, with_scale
from tests.service.apis.support import END, Clients, Gate, Served


@cache
def _tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder)


@cache
def _engine(folder, context):
    """Shared between tests, since one takes seconds to make with a real tokenizer."""
    model, vocabulary = tiny_model(vocab_size=49152, eos_token_id=END, max_position_embeddings=context), Vocabulary()
    return with_scale(Engine(model, vocabulary, tokenizer=_tokenizer(folder), kv_tokens=2 * context), 0.002), vocabulary


@pytest.fixture
def tokenizer(smol):
    return _tokenizer(smol)


@pytest.fixture
async def start(serve, smol, add_tenant):
    """Starts a server whose tenants are red and blue, with nothing cached."""
    keys, started = [add_tenant("red"), add_tenant("blue")], []

    async def start(context=2048, **settings):
        engine, vocabulary = _engine(smol, context)
        for tenant in ("red", "blue", "reference"):
            engine.forget(tenant)
            engine.set_limits(tenant)
        for chunk in vocabulary.chunks():
            vocabulary.remove(chunk.id)
        http = await serve(engine, planner_tokenizer=engine.tokenizer, **settings)
        started.append(Served(http, engine, vocabulary, [Clients(http, key) for key in keys]))
        return started[-1]

    yield start
    for served in started:
        await served.red.close()
        await served.blue.close()
        await served.settled()


@pytest.fixture
def gate_of(monkeypatch):
    def gate_of(served):
        runner = runner_of(served.engine)
        monkeypatch.setattr(runner, "run", Gate(runner.run))
        return runner.run

    return gate_of


@pytest.fixture
def script(monkeypatch, tokenizer):
    """Makes every reply these pieces of text, each tokenised alone, and then the end of the turn."""

    def script(*pieces):
        tokens = [token for piece in pieces for token in tokenizer.encode(piece)] + [END]

        def sample(logits, states):
            return [Sample(next(vars(state).setdefault("script", iter(tokens))), -1.0, []) for state in states]

        monkeypatch.setattr(executor, "sample", sample)
        return len(tokens)

    return script
