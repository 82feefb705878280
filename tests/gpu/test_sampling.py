import math
from collections import Counter

import pytest
import torch

from gpu.options import Options
from gpu.sampling import Sampler
from tests.gpu.support import engine_of, run_all, tiny_model
from tests.support import ids, text

PROBABILITIES = [0.1, 0.5, 0.0, 0.15, 0.25]
LOGITS = torch.tensor(PROBABILITIES).log() + 3


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ((1, 1, None), PROBABILITIES),
        ((0.5, 1, None), [p * p for p in PROBABILITIES]),
        ((1, 0.7, None), [0, 0.5, 0, 0, 0.25]),
        ((1, 1, 3), [0, 0.5, 0, 0.15, 0.25]),
        ((1e-300, 1, None), [0, 1, 0, 0, 0]),
        ((0, 1, None), [0, 1, 0, 0, 0]),
    ],
)
def test_draws_follow_the_settings_and_logprobs_follow_the_model(settings, weights):
    sampler = Sampler(Options(**dict(zip(("temperature", "top_p", "top_k"), settings, strict=True)), seed=0), 5)
    draws = [sampler.sample(LOGITS)[:2] for _ in range(3000)]
    counts = Counter(token for token, _ in draws)
    assert set(counts) == {token for token, weight in enumerate(weights) if weight}
    assert [counts[token] / 3000 for token in range(5)] == pytest.approx([w / sum(weights) for w in weights], abs=0.03)
    assert all(logprob == pytest.approx(math.log(PROBABILITIES[token]), abs=1e-5) for token, logprob in draws)


def test_a_seed_gives_one_reply_alone_or_beside_others(engine):
    settings = {"tenant": "a", "temperature": 1.0, "max_tokens": 12}
    alone = engine.generate(ids(1, 20), seed=5, **settings)
    other, same = (engine.submit(ids(1, 20), seed=seed, **settings) for seed in (6, 5))
    run_all(engine)
    assert same.result().tokens == alone.tokens != other.result().tokens


def test_the_end_of_text_token_ends_the_reply_and_is_not_in_its_text(engine):
    unstopped = engine.generate(ids(1, 20), tenant="a", max_tokens=6)
    assert (unstopped.finish_reason, unstopped.text) == ("length", text(unstopped.tokens))
    reply = engine_of(tiny_model(eos_token_id=unstopped.tokens[3])).generate(ids(1, 20), tenant="a")
    assert (reply.finish_reason, reply.tokens, reply.text) == ("stop", unstopped.tokens[:4], text(unstopped.tokens[:3]))
    assert len(reply.logprobs) == 4
