"""Launches cord attention: straight over the pool, copying and rewriting no key."""

from typing import Any

import torch
import triton

from dedup import DedupError
from gpu.kernels import attention_programs as programs
from gpu.model.attention import Layer
from gpu.model.batch import TILE_ROWS, Batch

SPLIT = 4096  # Keys in one partial sum. Scratch is tokens * heads * splits * dim floats, bounded by the step's budget.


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
    }


class TritonAttention:
    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._splits = triton.cdiv(max(len(sequence.table) for sequence in batch.sequences), SPLIT)

    def __call__(self, queries: torch.Tensor, layer: Layer) -> torch.Tensor:
        queries = queries.to(layer.keys.dtype).contiguous()
        batch, splits = self._batch, self._splits
        tokens, heads, dim = queries.shape
        fixed = constants(heads, layer)
        kv_heads, width = fixed["KV_HEADS"], fixed["WIDTH"]
        positions = batch.positions.filled
        tables = (
            layer.rotary.cos,
            layer.rotary.sin,
            positions,
            batch.tiles.filled,
            batch.spans.filled,
            batch.cells.filled,
        )

        parts = queries.new_empty((tokens, heads, splits, width), dtype=torch.float32)
        part_lse = queries.new_empty((tokens, heads, splits), dtype=torch.float32)
        lse = queries.new_empty((tokens, heads), dtype=torch.float32)
        output = torch.empty_like(queries)
        programs.partial_sums[batch.tiles.length, kv_heads, splits](
            queries, layer.keys, layer.values, *tables, parts, part_lse, layer.scale, splits, SPLIT=SPLIT, **fixed
        )
        programs.combine[(tokens,)](
            parts, part_lse, positions, output, lse, splits, heads, triton.next_power_of_2(heads), dim, width, SPLIT
        )

        for sequence in batch.sequences:
            if sequence.mass is not None:
                length, tiles = len(sequence.table), sequence.tiles
                mass = queries.new_empty((kv_heads, length), dtype=torch.float32)
                programs.attention_mass[triton.cdiv(length, fixed["KEYS"]), kv_heads](
                    queries, layer.keys, *tables, lse, mass, layer.scale, tiles.start, tiles.stop, length, **fixed
                )
                sequence.mass.add_(mass.sum(0))
        return output
