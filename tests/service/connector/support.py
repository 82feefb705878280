import torch
from transformers import LlamaConfig

from tests.support import ID_COUNT, ids, numerals, text

OPENING = ids(1, 150)  # Nine whole blocks of 16, and six tokens.
WHOLE = 144
PRIVATE = ids(2, 90)
BLOCK_BYTES = 2048  # Of the stand-in model.
VLLM_ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
}


def write_model(folder):
    """All that vLLM's scheduler reads of a model. Nothing ever loads its weights."""
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2, "vocab_size": ID_COUNT}
    LlamaConfig(architectures=["StandIn"], dtype="float32", max_position_embeddings=8192, **sizes).save_pretrained(
        folder
    )
    numerals().save_pretrained(folder)
    (folder / "model.safetensors").write_bytes(b"weights")
    return folder


def publish(vocabulary, tokens=OPENING, **details):
    return vocabulary.publish(text(tokens), opening=True, **details)


def out_of_memory(*_):
    raise torch.OutOfMemoryError("no room")
