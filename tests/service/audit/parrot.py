"""A tiny model that repeats the end of its prompt, as a canary needs and a random model can't."""

import string

import tokenizers
import torch
from transformers import PreTrainedTokenizerFast

from tests.gpu.support import TINY, tiny_model

DELAY = 16


def characters():
    """A token for each character, except that a space and a small letter are one."""
    spaced = [f" {letter}" for letter in string.ascii_lowercase]
    vocabulary = {token: number for number, token in enumerate([*string.printable, *spaced])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [tuple(token) for token in spaced]))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}>"
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template)


@torch.no_grad()
def parrot():
    """Its first layer copies the token `DELAY` places back. Its second is random, so logprobs depend on all the KV."""
    size, shape = TINY["hidden_size"], {"num_attention_heads": 1, "num_key_value_heads": 1}
    model = tiny_model("qwen2", **shape, head_dim=size, vocab_size=len(characters()), tie_word_embeddings=False)
    copier = model.model.layers[0]
    attention = copier.self_attn
    for linear in (attention.q_proj, attention.k_proj, copier.mlp.down_proj):
        linear.weight.zero_()
    # Constant queries and keys, whose rotations line up at that distance and no other.
    angles = DELAY * model.model.rotary_emb.inv_freq
    attention.q_proj.bias.copy_(200 * torch.cat([angles.cos(), -angles.sin()]))
    attention.k_proj.bias.copy_(torch.arange(size) < size // 2)
    attention.v_proj.weight.copy_(torch.eye(size))
    attention.o_proj.weight.copy_(10 * torch.eye(size))
    model.lm_head.weight.copy_(torch.nn.functional.normalize(model.model.embed_tokens.weight))
    return model
