"""Needs a card with 64 GiB. Without a GPU it measures only what does not depend on one."""

import argparse
import gc
from collections.abc import Iterator

import torch

from benchmarks.accelerator.latency import first_tokens, host_alone
from benchmarks.accelerator.scene import LLAMA_8B, NEW_TOKENS, SPECK, Scene, as_text, random_llama
from benchmarks.accelerator.spans import attention_over_spans
from benchmarks.accelerator.tenants import many_tenants
from benchmarks.common import hardware
from benchmarks.reproducibility import costs
from benchmarks.tiers import by_tier


def on_device(scene: Scene) -> Iterator[str]:
    for context in scene.contexts:
        yield from first_tokens(scene, context)
    yield from costs(scene.model, scene.rounds)
    for new in (NEW_TOKENS, scene.contexts[-1] // 16):
        yield from attention_over_spans(scene, scene.contexts[-1], new)
    yield from many_tenants(scene, scene.contexts[0], is_timed=True)
    yield f"{scene.contexts[0]:,} evicted tokens:"
    yield from by_tier(scene.model, as_text(scene.tokens(scene.contexts[0])), scene.contexts[0], 3)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    speck = Scene(random_llama(SPECK, "cpu"))
    print(hardware())
    for context in speck.contexts:
        print(*host_alone(speck, context), flush=True)
    if torch.cuda.is_available():
        print(f"Llama of the 8B shape, random weights, bfloat16, on {torch.cuda.get_device_name()}")
        lines = on_device(Scene(random_llama(LLAMA_8B, "cuda")))
    else:
        print("Times on a GPU: not measured, since there is none.")
        lines = many_tenants(speck, speck.contexts[0], is_timed=False)
    for line in lines:
        print(line, flush=True)
        gc.collect()  # The last engine's pool must go before the next one's is made.


if __name__ == "__main__":
    main()
