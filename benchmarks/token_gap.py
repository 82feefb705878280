"""One tenant's gap between tokens while another sends a prompt at the context limit, beside ordinary load."""

import argparse
import asyncio
import time

import numpy as np

from benchmarks.common import MODEL, hardware
from gpu import Engine

STREAMS, SHORT_PROMPT, SHORT_REPLY = 3, 60, 40


async def gaps_during(engine: Engine, load: "asyncio.Future[object]", random: np.random.Generator) -> np.ndarray:
    """The gaps of a tenant that streams one short request after another until `load` is done."""
    gaps = []
    while not load.done():
        prompt = random.integers(100, 1000, SHORT_PROMPT)
        request = await engine.asubmit(prompt, tenant="watched", max_tokens=200, ignore_eos=True)
        times = [time.perf_counter() async for _ in request]
        gaps += np.diff(times).tolist()
    return np.array(gaps) * 1000


async def ordinary_load(engine: Engine, random: np.random.Generator) -> None:
    async def tenant(name: str) -> None:
        for _ in range(4):
            prompt = random.integers(100, 1000, SHORT_PROMPT)
            await engine.agenerate(prompt, tenant=name, max_tokens=SHORT_REPLY, ignore_eos=True)

    await asyncio.gather(*(tenant(str(number)) for number in range(STREAMS)))


async def measure(options: argparse.Namespace) -> None:
    random = np.random.default_rng(0)
    with Engine(options.model, max_stall=options.max_stall) as engine:
        length = options.tokens or engine.context_limit - 1
        ordinary = await gaps_during(engine, asyncio.ensure_future(ordinary_load(engine, random)), random)
        long = asyncio.ensure_future(engine.agenerate(random.integers(100, 1000, length), tenant="long", max_tokens=1))
        stalled = await gaps_during(engine, long, random)
    print(f"{options.model}; {hardware()}; max_stall {options.max_stall}")
    for name, rank in (("median", 50), ("99th percentile", 99), ("worst", 100)):
        usual, beside = np.percentile(ordinary, rank), np.percentile(stalled, rank)
        print(f"{name}: {usual:.0f} ms under ordinary load, {beside:.0f} ms beside the prompt: {beside / usual:.2f}x")
    print(f"the prompt of {length:,} tokens took {long.result().first_token_seconds:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--max-stall", type=float, default=2.5)
    parser.add_argument("--tokens", type=int, help="the long prompt's length (default: the context limit)")
    asyncio.run(measure(parser.parse_args()))


if __name__ == "__main__":
    main()
