"""Time to first token after a 2,000-token published opening, and on a miss, beside stock `transformers`."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.common import MODEL, hardware, longest_licence, medians
from dedup import Vocabulary
from gpu import Engine

OPENING, NEW = 2000, 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    dtype = torch.float32 if options.device == "cpu" else torch.bfloat16
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(options.device)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer.encode(longest_licence(), add_special_tokens=False)
    hit, miss = tokens[:OPENING] + tokens[-NEW:], tokens[OPENING : 2 * OPENING + NEW]

    vocabulary = Vocabulary()
    engine = Engine(model, vocabulary, tokenizer=tokenizer)
    engine.warm(vocabulary.publish(tokenizer.decode(tokens[:OPENING]), opening=True))

    @torch.inference_mode()
    def stock(_: int) -> int:
        return int(model(torch.tensor([hit], device=model.device), logits_to_keep=1).logits.argmax())

    def ours(prompt: list[int], tenant: str, computed: int) -> int:
        reply = engine.generate(prompt, tenant=tenant, max_tokens=1)
        assert reply.usage.computed_tokens == computed, reply.usage
        return reply.tokens[0]

    cases = {
        "stock": stock,
        "hit": lambda number: ours(hit, f"hit {number}", NEW),  # A new tenant each time: only the opening is reused.
        "miss": lambda number: ours(miss, f"miss {number}", OPENING + NEW),
    }
    seconds = medians(cases, options.rounds)
    print(f"{options.model}, {dtype}, {options.device}; {hardware()}; median of {options.rounds}")
    stock_ms, hit_ms, miss_ms = (seconds[name] * 1000 for name in cases)
    print(f"stock {stock_ms:7,.0f} ms")
    print(f"hit   {hit_ms:7,.0f} ms   {stock_ms / hit_ms:.1f}x sooner")
    print(f"miss  {miss_ms:7,.0f} ms   {miss_ms / stock_ms:.2f}x stock's time")
    print(f"same first token as stock: {stock(0) == ours(hit, 'check', NEW)}")


if __name__ == "__main__":
    main()
