"""Divergence from a full prefill on known replies, and tokens computed beside an isolated prefix cache."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.blend_quality.rules import RULES
from benchmarks.blend_quality.workloads import conversations, questions
from benchmarks.common import MODEL
from dedup import Vocabulary
from gpu import Engine
from gpu.divergence import Divergence, mean_with_interval, reply_logprobs

KV_TOKENS = 16_384


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSON Lines with tenant, prompt or messages, and response; or XQuAD")
    parser.add_argument("--tenants", type=int, nargs=2, default=(4, 9), metavar=("FROM", "TO"), help="in name order")
    parser.add_argument("--try", dest="trials", nargs="+", default=[f"{r}:0.15" for r in RULES], metavar="RULE:SHARE")
    parser.add_argument("--model", default=MODEL)
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(options.model, model_max_length=10**9)
    workload = conversations if ".jsonl" in options.data.suffixes else questions
    with tempfile.TemporaryDirectory() as folder, Vocabulary(db := Path(folder, "dedup.db")) as vocabulary:
        cases = list(workload(options.data, slice(*options.tenants), tokenizer, db))
        isolated, references, baseline = Engine(model, kv_tokens=KV_TOKENS), [], 0
        for case in cases:
            state = isolated.prefill(case.prompt, tenant=case.tenant)
            baseline += state.usage.computed_tokens
            references.append(reply_logprobs(model, state, case.reply))
        print(f"{options.model}; {options.data.name}: {len(cases)} prompts, {baseline:,} tokens in isolation")
        for trial in options.trials:
            rule, _, share = trial.partition(":")
            engine, scores, computed = Engine(model, vocabulary, kv_tokens=KV_TOKENS, repair=float(share)), [], 0
            for case, reference in zip(cases, references, strict=True):
                with RULES[rule]():
                    state = engine.prefill(case.prompt, tenant=case.tenant, reuse="blend")
                computed += state.usage.computed_tokens
                scores.append(Divergence.between(reference, reply_logprobs(model, state, case.reply)))
            kl, low, high = mean_with_interval([score.kl for score in scores], [case.tenant for case in cases])
            print(
                f"{trial:16}{baseline / computed:.2f}x fewer, "
                f"{baseline / (computed + engine.stats().built_tokens):.2f}x with builds; "
                f"KL {kl:.3f} ({low:.3f} to {high:.3f}); top-1 {np.mean([score.agreement for score in scores]):.1%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
