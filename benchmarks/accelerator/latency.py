"""From token IDs to the first token, beside stock `transformers`."""

from collections.abc import Callable, Iterator
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.accelerator.scene import NEW_TOKENS, REPAIR, Scene, as_text, no_pass
from benchmarks.common import medians
from dedup import Vocabulary
from dedup.tokens import Tokens
from gpu import Engine, Usage

_BEFORE_CHUNKS = 16


def first_tokens(scene: Scene, context: int) -> Iterator[str]:
    engine, cases, usages = _cases(scene, context)
    prompt = scene.tokens(context)

    @torch.inference_mode()
    def stock(_: int) -> int:
        return int(scene.model(torch.from_numpy(prompt).to(scene.model.device)[None], logits_to_keep=1).logits.argmax())

    with engine:
        seconds = medians({"stock": stock, **cases}, scene.rounds)
    yield f"{context:,} tokens, stock: {seconds['stock'] * 1000:,.1f} ms"
    for name, usage in usages.items():
        ratio = seconds["stock"] / seconds[name]
        verdict = f"{1 / ratio:.2f}x stock's time" if name == "cold" else f"{ratio:.1f}x sooner"
        yield f"  {name}: {seconds[name] * 1000:,.1f} ms, {verdict}; {usage.computed_tokens:,} computed"


def host_alone(scene: Scene, context: int) -> Iterator[str]:
    """With the model's passes left out: the least that a first token could take, however fast the device."""
    with patch("gpu.model.runner.ModelRunner.run", no_pass):
        engine, cases, _ = _cases(scene, context)
        with engine:
            seconds = medians(cases, 4 * scene.rounds)
    yield f"{context:,} tokens, the host alone: " + ", ".join(f"{n} {s * 1000:.1f} ms" for n, s in seconds.items())


def _cases(scene: Scene, context: int) -> tuple[Engine, dict[str, Callable[[int], float]], dict[str, Usage]]:
    """Each request comes from a new tenant, so that only published text is reused."""
    vocabulary, opening = Vocabulary(), scene.tokens(context - NEW_TOKENS)
    chunks = np.split(scene.tokens(context - NEW_TOKENS), scene.chunks)
    engine = Engine(scene.model, vocabulary, kv_tokens=6 * context, repair=REPAIR, step_tokens=2048)
    engine.warm(vocabulary.publish(as_text(opening), opening=True))
    engine.warm(vocabulary.publish_many(map(as_text, chunks)), blend=True)
    shuffled = [chunks[number] for number in scene.chance.permutation(scene.chunks)]
    prompts = {
        "hit": ("exact", [opening, scene.tokens(NEW_TOKENS)]),
        "moved": ("blend", [scene.tokens(_BEFORE_CHUNKS), *shuffled, scene.tokens(NEW_TOKENS - _BEFORE_CHUNKS)]),
        "cold": ("off", [scene.tokens(context)]),
    }
    usages: dict[str, Usage] = {}

    def case(name: str, reuse: str, prompt: Tokens) -> Callable[[int], float]:
        def ask(number: int) -> float:
            reply = engine.generate(prompt, tenant=f"{name} {number}", reuse=reuse, max_tokens=1)
            usages[name] = reply.usage
            return reply.first_token_seconds

        return ask

    return engine, {name: case(name, reuse, np.concatenate(parts)) for name, (reuse, parts) in prompts.items()}, usages
