"""Launches products and norms whose order of sums follows the model alone, and never the batch."""

from typing import Any

import torch
import triton

from gpu.kernels import dense_programs


def product_constants(weight: torch.Tensor) -> dict[str, Any]:
    outputs, inputs = weight.shape
    tiles = {"ROWS": 64, "COLUMNS": 128, "STEP": 128 // weight.element_size()}
    return {"INPUTS": inputs, "OUTPUTS": outputs, **tiles, "num_stages": 4, "num_warps": 4}


def norm_constants(dim: int, is_gemma: bool) -> dict[str, Any]:
    return {"DIM": dim, "WIDTH": triton.next_power_of_2(dim), "IS_GEMMA": is_gemma, "num_stages": 1, "num_warps": 4}


def product(rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """[count, inputs] times the transpose of [outputs, inputs]."""
    fixed, result = product_constants(weight), rows.new_empty((len(rows), len(weight)))
    if len(rows):
        grid = triton.cdiv(len(rows), fixed["ROWS"]), triton.cdiv(len(weight), fixed["COLUMNS"])
        dense_programs.product[grid](rows.contiguous(), weight.contiguous(), result, len(rows), **fixed)
    return result


def rms_norm(x: torch.Tensor, weight: torch.Tensor, epsilon: float, is_gemma: bool) -> torch.Tensor:
    result, dim = x.new_empty(x.shape), len(weight)
    dense_programs.rms_norm[(x.numel() // dim,)](
        x.contiguous(), weight, result, epsilon, **norm_constants(dim, is_gemma)
    )
    return result
