"""What vLLM's scheduler needs around it, when no model is run."""

from pathlib import Path

from transformers import LlamaConfig, PreTrainedTokenizerFast

VLLM_ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
}


def write_model(folder: Path, tokenizer: PreTrainedTokenizerFast) -> Path:
    """All that the scheduler reads of a model. Nothing ever loads its weights."""
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2, "vocab_size": len(tokenizer)}
    config = LlamaConfig(architectures=["StandIn"], dtype="float32", max_position_embeddings=16384, **sizes)
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "model.safetensors").write_bytes(b"weights")
    return folder
