"""Share a system prompt between tenants, and go on generating with stock `transformers`.

python examples/own_loop.py [MODEL]
"""

import inspect
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import corpora
from dedup import Vocabulary
from gpu import Engine

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(name)

system = corpora.system_prompt("shop-support")
vocabulary = Vocabulary()
chunk_id = vocabulary.publish(system, name="shop-support")

engine = Engine(model, vocabulary, tokenizer=tokenizer, kv_tokens=4096)  # Shares the weights; `model` stays usable.
engine.warm(chunk_id)  # Or the first request that needs the chunk builds it.

# Newer releases of transformers have renamed the argument.
cache_argument = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
for tenant, question in (("acme", "Can I return a chain?"), ("globex", "How long does a refund take?")):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    state = engine.prefill(messages, tenant=tenant)
    output = model.generate(state.input_ids, **{cache_argument: state.cache}, max_new_tokens=20, do_sample=False)
    answer = tokenizer.decode(output[0, state.usage.prompt_tokens :], skip_special_tokens=True)
    print(f"{tenant}: computed {state.usage.computed_tokens} of {state.usage.prompt_tokens} prompt tokens: {answer}")
