"""The KV that merging saves on logs with nothing published, beside the same cache before the sweep.

A tiny random model computes the KV, with the real tokenizer and room for everything. Bytes are those of the real model.
"""

import argparse
import time
from pathlib import Path

from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.common import MODEL, read_rows
from gpu import Engine

TINY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="+", type=Path, help="JSON Lines with tenant, messages and tools")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--kv-tokens", type=int, default=1_500_000)
    options = parser.parse_args()
    real = AutoConfig.from_pretrained(options.model)
    mebibytes = 2 * real.num_hidden_layers * real.num_key_value_heads * real.head_dim * 2 / 2**20
    config = AutoConfig.for_model("llama", vocab_size=real.vocab_size, max_position_embeddings=65_536, **TINY)
    model = AutoModelForCausalLM.from_config(config)
    print(f"{options.model}'s tokens, and its bytes in bfloat16")
    for log in options.logs:
        engine = Engine(model, tokenizer=options.model, kv_tokens=options.kv_tokens)
        for row in read_rows(log):
            if prompt := row.get("messages") or row.get("prompt"):
                engine.generate(prompt, tenant=row["tenant"], tools=row.get("tools"), max_tokens=1)
        before, started = engine.stats().cached_tokens, time.perf_counter()
        freed = engine.merge()
        seconds, after = time.perf_counter() - started, before - freed
        print(
            f"{log.name}: {before:,} tokens cached, {after:,} after a sweep of {seconds:.2f} s: {before / after:.2f}x, "
            f"{freed * mebibytes:,.0f} of {before * mebibytes:,.0f} MiB saved",
            flush=True,
        )


if __name__ == "__main__":
    main()
