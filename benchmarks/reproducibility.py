"""What reproducible arithmetic costs, beside the same engine with the model's own layers."""

import argparse
from collections.abc import Iterator
from functools import partial
from typing import Any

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


def costs(model: Any, rounds: int) -> Iterator[str]:
    engines = [Engine(model, kv_tokens=4096, reproducible=is_reproducible) for is_reproducible in (False, True)]
    for engine in engines:
        engine.generate(CONTEXT, tenant="a", max_tokens=1)
    for title, workload in WORKLOADS.items():
        cases = {str(number): partial(serve, engine, *workload) for number, engine in enumerate(engines)}
        fast, reproducible = (seconds * 1000 for seconds in medians(cases, rounds).values())
        yield f"{title:32}{fast:8,.1f} ms fast{reproducible:8,.1f} ms reproducible: {reproducible / fast:.2f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    dtype = torch.float32 if options.device == "cpu" else torch.bfloat16
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(options.device)
    print(f"{options.model}, {dtype}, {options.device}; {hardware()}; median of {options.rounds}")
    print(*costs(model, options.rounds), sep="\n")


if __name__ == "__main__":
    main()
