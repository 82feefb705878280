"""Many tenants on one chunk at different offsets, in a fixed pool, beside an isolated prefix cache."""

import time
from collections.abc import Iterator

import numpy as np

from benchmarks.accelerator.scene import NEW_TOKENS, REPAIR, Scene, as_text
from dedup import Vocabulary
from gpu import Engine

POOL_IN_CHUNKS = 16


def many_tenants(scene: Scene, context: int, is_timed: bool) -> Iterator[str]:
    chunk, vocabulary = scene.tokens(context), Vocabulary()
    vocabulary.publish(as_text(chunk))
    prompts = [np.concatenate([scene.tokens(1 + 3 * n), chunk, scene.tokens(NEW_TOKENS)]) for n in range(scene.tenants)]
    yield f"{scene.tenants} tenants on one chunk of {context:,} tokens, in a pool of {POOL_IN_CHUNKS * context:,}:"
    for name, reuse in (("isolated prefix cache", "exact"), (f"blend at {REPAIR:.0%}", "blend")):
        with Engine(scene.model, vocabulary, kv_tokens=POOL_IN_CHUNKS * context, repair=REPAIR) as engine:
            started = time.perf_counter()
            requests = [
                engine.submit(prompt, tenant=str(number), reuse=reuse, max_tokens=1)
                for number, prompt in enumerate(prompts)
            ]
            while engine.step():
                pass
            rate = len(requests) / (time.perf_counter() - started)
            work = sum(request.result().usage.computed_tokens for request in requests) + engine.stats().built_tokens
            held = engine.tenant_tokens()
        whole = sum(held.get(str(number), 0) >= len(prompt) for number, prompt in enumerate(prompts))
        speed = f"; {rate:.2f} requests a second" if is_timed else ""
        yield f"  {name}: {whole} fit; {work:,} tokens computed and built{speed}"
