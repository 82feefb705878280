"""Launches cord attention: straight over the pool, copying and rewriting no key."""

from typing import Any

import torch
import triton

from dedup import DedupError
from gpu.kernels import attention_programs as programs
from gpu.kernels import rotary
from gpu.model.attention import Layer
from gpu.model.batch import TILE_ROWS, Batch

SPLIT = 4096  # Keys in one partial sum. Scratch is tokens * heads * splits * dim floats, bounded by the step's budget.
# For each key head. Too few programs take several tasks each, and too many end at once: only the time changes.
_LIKELY_SEQUENCES, _MOST_PROGRAMS, _MOST_MASS_PROGRAMS = 16, 1024, 64


def require_runnable(device: torch.device) -> None:
    if device.type != "cuda" and not triton.knobs.runtime.interpret:
        raise DedupError(f"attention='triton' needs a CUDA device or TRITON_INTERPRET=1, and the model is on {device}")


def constants(heads: int, layer: Layer) -> dict[str, Any]:
    """They fix the order of every sum, so they follow the model alone and never the batch."""
    _, kv_heads, dim = layer.keys.shape
    width = max(triton.next_power_of_2(dim), 16)
    row_bytes = width * layer.keys.element_size()
    return {
        "HEADS": heads,
        "KV_HEADS": kv_heads,
        "DIM": dim,
        "WIDTH": width,
        "HALF": layer.rotary.cos.shape[1],
        "WINDOW": layer.window or 0,
        "SOFT_CAP": float(layer.soft_cap or 0),
        "ROWS": max(TILE_ROWS, triton.next_power_of_2(heads // kv_heads)),
        # Wide rows take fewer keys and stages, to fit the 99 KiB of shared memory that the smaller cards have.
        "KEYS": 64 if row_bytes <= 256 else 32 if row_bytes <= 512 else 16,
        "num_stages": 3 if row_bytes <= 256 else 1,
        "num_warps": 4 if width <= 128 else 8,
        "enable_fp_fusion": False,  # Or the compiler could round the masked and the unmasked loop differently.
    }


class TritonAttention:
    """What it launches follows from the count of rows alone if the batch is padded, as a CUDA graph needs."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._splits = triton.cdiv(batch.longest, SPLIT)

    def store(self, keys: torch.Tensor, values: torch.Tensor, layer: Layer) -> None:
        rotary.store(keys, values, layer, self._batch)

    def __call__(self, queries: torch.Tensor, layer: Layer) -> torch.Tensor:
        queries = queries.to(layer.keys.dtype).contiguous()
        batch, splits = self._batch, self._splits
        tokens, heads, dim = queries.shape
        fixed = constants(heads, layer)
        kv_heads, width = fixed["KV_HEADS"], fixed["WIDTH"]
        positions = batch.positions.whole
        tables = [layer.rotary.cos, layer.rotary.sin, positions]
        tables += [table.whole for table in (batch.tiles, batch.spans, batch.cells, batch.sizes)]

        parts = queries.new_empty((tokens, heads, splits, width), dtype=torch.float32)
        part_lse = queries.new_empty((tokens, heads, splits), dtype=torch.float32)
        lse = queries.new_empty((tokens, heads), dtype=torch.float32)
        output = torch.empty_like(queries)
        likely_tiles = max(triton.cdiv(tokens, batch.tile_tokens), min(tokens, _LIKELY_SEQUENCES))
        programs.partial_sums[kv_heads, min(likely_tiles * splits, _MOST_PROGRAMS)](
            queries, layer.keys, layer.values, *tables, parts, part_lse, layer.scale, splits, SPLIT=SPLIT, **fixed
        )
        programs.combine[(tokens,)](
            parts, part_lse, positions, output, lse, splits, heads, triton.next_power_of_2(heads), dim, width, SPLIT
        )
        if batch.probes.length or batch.is_padded:
            mass = batch.mass
            programs.attention_mass[kv_heads, min(triton.cdiv(batch.longest, fixed["KEYS"]), _MOST_MASS_PROGRAMS)](
                queries, layer.keys, *tables, batch.probes.whole, lse, mass, layer.scale, mass.stride(0), **fixed
            )
        return output
