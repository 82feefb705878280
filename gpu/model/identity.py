"""A model's fingerprint, which is the same on any device and under any release of its libraries."""

from typing import Any

import torch

from dedup.identity import digest

_SAMPLES = 1024  # Of each weight. Training changes nearly all of them, and hashing a large model whole takes minutes.


def model_fingerprint(model: Any) -> str:
    """From the weights' shapes and a sample of their values, rounded so that float32 and bfloat16 agree."""
    samples = {}
    for name, weight in model.named_parameters():
        flat = weight.detach().flatten()
        sample = flat[:: len(flat) // _SAMPLES + 1].to("cpu", torch.bfloat16).contiguous()
        samples[name] = f"{list(weight.shape)} {sample.view(torch.uint8).numpy().tobytes().hex()}"
    return digest(weights=str(sorted(samples.items())))
