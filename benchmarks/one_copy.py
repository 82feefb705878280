"""KV held when eight tenants send one published text at eight offsets, beside an isolated prefix cache."""

import argparse

from transformers import AutoTokenizer

import corpora
from benchmarks.common import MODEL, longest_licence
from dedup import Vocabulary
from gpu import Engine

TENANTS, TEXT_TOKENS = 8, 2000
QUESTION = (
    "\n\nI have pasted the start of a licence above. Tell me in one short sentence whom it is meant to protect, and "
)
QUESTION += "then say whether I may charge a price for a copy of a program that it covers."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    text = tokenizer.decode(tokenizer.encode(longest_licence().lstrip(), add_special_tokens=False)[:TEXT_TOKENS])
    words = corpora.private_memo().split()
    prompts = [
        [{"role": "user", "content": f"{' '.join(words[: 3 + 11 * tenant])}\n{text}{QUESTION}"}]
        for tenant in range(TENANTS)
    ]

    vocabulary = Vocabulary()
    vocabulary.publish(text)
    print(f"{options.model}; {TENANTS} tenants, each with {TEXT_TOKENS:,} published tokens at another offset")
    baseline, reference = 0, []
    for reuse in ("exact", "blend"):  # Here `exact` is an isolated prefix cache, since the text starts no prompt.
        engine = Engine(options.model, vocabulary)
        states = [engine.prefill(prompt, tenant=str(tenant), reuse=reuse) for tenant, prompt in enumerate(prompts)]
        stats, logprobs = engine.stats(), [state.logits.log_softmax(-1) for state in states]
        baseline, reference = baseline or stats.kv_bytes, reference or logprobs
        own = sum(state.usage.prompt_tokens - state.usage.cached_tokens for state in states)
        repairs = own - sum(state.usage.prompt_tokens - TEXT_TOKENS for state in states) if stats.built_tokens else 0
        divergence = sum(float((p.exp() * (p - q)).sum()) for p, q in zip(reference, logprobs, strict=True)) / TENANTS
        print(
            f"{reuse}: {stats.cached_tokens:,} slots = {stats.cached_tokens - own:,} shared + {repairs:,} repairs + "
            f"{own - repairs:,} literal; {stats.kv_bytes / 2**20:,.0f} MiB, {baseline / stats.kv_bytes:.2f}x less; "
            f"KL divergence of the first token {divergence:.3f}"
        )


if __name__ == "__main__":
    main()
