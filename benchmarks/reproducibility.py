"""What reproducible arithmetic costs, beside the same engine with the model's own layers."""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.common import MODEL, hardware, medians
from gpu import Engine

# The requests sent together, each one's new prompt tokens, and the tokens that it generates.
WORKLOADS = {
    "a cold prompt of 1,024 tokens": (1, 1024, 1),
    "32 new tokens": (1, 32, 1),
    "decoding, 1 request": (1, 1, 24),
    "decoding, 8 requests": (8, 1, 12),
}
CONTEXT = list(range(100, 356))  # Cached before each.


def serve(engine: Engine, requests: int, new: int, generated: int, round_number: int) -> None:
    random = np.random.default_rng(round_number)
    for _ in range(requests):
        prompt = CONTEXT + random.integers(100, 1000, new).tolist()
        engine.submit(prompt, tenant="a", max_tokens=generated, ignore_eos=True, keep=False)
    while engine.step():
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    dtype = torch.float32 if options.device == "cpu" else torch.bfloat16
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(options.device)
    engines = {
        name: Engine(model, kv_tokens=4096, reproducible=name == "reproducible") for name in ("fast", "reproducible")
    }
    for engine in engines.values():
        engine.generate(CONTEXT, tenant="a", max_tokens=1)
    print(f"{options.model}, {dtype}, {options.device}; {hardware()}; median of {options.rounds}")
    for title, workload in WORKLOADS.items():
        cases: dict[str, Callable[[int], None]] = {name: partial(serve, e, *workload) for name, e in engines.items()}
        fast, reproducible = (seconds * 1000 for seconds in medians(cases, options.rounds).values())
        print(f"{title:32}{fast:8,.0f} ms fast{reproducible:8,.0f} ms reproducible: {reproducible / fast:.2f}x")


if __name__ == "__main__":
    main()
