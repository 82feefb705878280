"""Runs 64 tenants at once on vLLM's real scheduler, with the connector and with salts alone. Needs vLLM."""

import argparse
import gc
import json
import os
import random
import statistics
import sys
import tempfile
import time
from contextlib import closing, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from benchmarks.common import hardware
from benchmarks.vllm_sharing.model import VLLM_ENVIRONMENT, write_model
from dedup import Vocabulary
from dedup.text.loading import load_tokenizer, numeral_tokenizer
from service.protocol.warmup import warmup_lengths
from service.tenancy.salts import Salts

if TYPE_CHECKING:
    from benchmarks.vllm_sharing.engine import Engine

TENANTS, OPENING_TOKENS, OWN_TOKENS, REPLY_TOKENS = 64, 8192, 256, 80
ID_COUNT, STEP_TOKENS, POOL_BLOCKS = 1000, 8192, 50_000
WINDOW, STATE_BLOCK = 1024, 512  # Gemma 3's window. vLLM gives hybrid models blocks of about this many tokens.


class Run(NamedTuple):
    blocks: int
    computed: int
    seconds: float


def kinds() -> dict[str, list[Any]]:
    """Each kind's KV cache groups. A group of either sparse kind stands beside one of full attention."""
    from benchmarks.vllm_sharing.engine import attention, latent, recurrent

    return {
        "full": [attention("full")],
        "latent": [latent("latent")],
        "sliding": [attention("full"), attention("window", "SlidingWindow", sliding_window=WINDOW)],
        "recurrent": [attention("full", block=STATE_BLOCK), recurrent("state", block=STATE_BLOCK)],
    }


def warm(engine: "Engine", opening: list[int], salt: str) -> int:
    """Send the gateway's warm-ups, and return the tokens that they computed."""
    probe = engine.send([0], salt).receipt
    if probe is None or probe.reason:
        sys.exit(f"the connector shares nothing: {probe and probe.reason}")
    lengths = warmup_lengths(len(opening), probe.checkpoint_tokens)
    return sum(engine.send(opening[:length], salt).computed for length in lengths)


def serve(engine: "Engine", prompts: dict[str, list[int]], reply_tokens: int) -> Run:
    """Send one prompt under each salt, all at once. The blocks are counted when the last has its first token."""
    gc.collect()
    engine.seconds = 0
    replies = [engine.add(prompt, salt, reply_tokens) for salt, prompt in prompts.items()]
    engine.run(until=lambda: all(reply.tokens for reply in replies))
    engine.step()  # vLLM frees what has left a window one step later.
    blocks = engine.blocks_in_use
    assert reply_tokens == 1 or not any(reply.request.is_finished() for reply in replies)
    engine.run()
    return Run(blocks, sum(reply.computed for reply in replies), engine.seconds / len(replies))


def measure(config: Any, groups: list[Any], vocabulary: Vocabulary, opening: list[int], rounds: int) -> dict[str, Any]:
    from benchmarks.vllm_sharing.engine import Engine

    salts, rng = Salts(vocabulary), random.Random(1)

    def prompts(turn: object, start: list[int]) -> dict[str, list[int]]:
        return {salts.for_tenant(f"{turn}-{n}"): start + tokens(rng, OWN_TOKENS) for n in range(TENANTS)}

    db = str(vocabulary.database.path)
    with (
        closing(Engine(config, groups, POOL_BLOCKS, db=db)) as ours,
        closing(Engine(config, groups, POOL_BLOCKS)) as stock,
    ):
        built = warm(ours, opening, salts.for_warm_up())
        shared, salted = (serve(engine, prompts("memory", opening), REPLY_TOKENS) for engine in (ours, stock))
        # Timed with replies of one token, since decoding would add the same to both and hide a difference.
        times: dict[str, list[tuple[float, float]]] = {"first": [], "repeat": [], "miss": []}
        for turn in range(rounds):
            new = prompts(turn, opening)
            cases = {"first": new, "repeat": new, "miss": prompts(turn, tokens(rng, OPENING_TOKENS))}
            time.sleep(0.2)  # New tenants have just changed the vocabulary's file, which is rare in service.
            for case, sent in cases.items():
                times[case].append((serve(ours, sent, 1).seconds, serve(stock, sent, 1).seconds))
    medians = {case: [statistics.median(side) for side in zip(*pairs, strict=True)] for case, pairs in times.items()}
    return {
        "blocks": shared.blocks,
        "stock_blocks": salted.blocks,
        "blocks_ratio": round(salted.blocks / shared.blocks, 1),
        "computed_tokens": shared.computed,
        "warmup_tokens": built,
        "stock_computed_tokens": salted.computed,
        "scheduler_ms": {case: round(pair[0] * 1e3, 3) for case, pair in medians.items()},
        "stock_scheduler_ms": {case: round(pair[1] * 1e3, 3) for case, pair in medians.items()},
        "scheduler_ratio": {case: round(pair[0] / pair[1], 2) for case, pair in medians.items()},
    }


def tokens(rng: random.Random, count: int) -> list[int]:
    return rng.choices(range(10, ID_COUNT), k=count)


def measure_all(rounds: int) -> dict[str, Any]:
    import vllm

    from benchmarks.vllm_sharing.engine import base_config

    with tempfile.TemporaryDirectory() as folder, Vocabulary(Path(folder, "dedup.db")) as vocabulary:
        model = write_model(Path(folder), load_tokenizer(numeral_tokenizer(ID_COUNT)))
        config = base_config(model, context=16384, step_tokens=STEP_TOKENS, seats=TENANTS)
        opening = tokens(random.Random(0), OPENING_TOKENS)
        vocabulary.publish(" ".join(map(str, opening)), opening=True)
        results = {kind: measure(config, groups, vocabulary, opening, rounds) for kind, groups in kinds().items()}
    return results | {"vllm": vllm.__version__, "hardware": hardware(), "load_average": round(os.getloadavg()[0], 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--rounds", type=int, default=3, help="the times are medians of this many")
    arguments = parser.parse_args()
    os.environ.update(VLLM_ENVIRONMENT)
    with redirect_stdout(sys.stderr):  # vLLM logs to standard output.
        results = measure_all(arguments.rounds)
    if arguments.json:
        print(json.dumps(results, indent=1))
        return
    for kind, row in results.items():
        print(f"{kind}: {row}" if not isinstance(row, dict) else f"{kind}:")
        for name, value in row.items() if isinstance(row, dict) else ():
            print(f"  {name}: {value}")


if __name__ == "__main__":
    main()
