"""Swaps in modules that give a token the same bits in any pass. They share the weights of those that they replace."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from gpu.errors import UnsupportedModelError
from gpu.model.activations import UniformActivation
from gpu.model.products import CheckedProducts

Product = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # [rows, inputs] by [outputs, inputs].
Norm = Callable[[torch.Tensor, torch.Tensor, float, bool], torch.Tensor]


def make_reproducible(model: Any, with_kernels: bool) -> None:
    """Without the kernels, norms stay torch's own, which are reproducible on the CPU alone."""
    product: Product = CheckedProducts()
    norm: Norm | None = None
    if with_kernels:
        from gpu.kernels.dense import KernelProducts, rms_norm

        product = kernels = KernelProducts()
        norm = rms_norm

    def replacement(name: str, module: nn.Module) -> nn.Module | None:
        kind = type(module).__name__
        if isinstance(module, nn.Linear):
            return _Linear(module, product)
        if kind.endswith("SparseMoeBlock"):
            return _Experts(module, product)
        if kind.endswith("RMSNorm") and norm:
            return _RmsNorm(module, norm)
        if name in ("act_fn", "activation_fn") and model.device.type == "cpu":
            return UniformActivation(module)
        return None

    pending = [model]
    while pending:
        parent = pending.pop()
        for name, child in list(parent.named_children()):
            setattr(parent, name, replacement(name, child) or child)
        pending += parent.children()
    if with_kernels:
        from gpu.kernels.fused_layer import fuse_layers

        fuse_layers(model, kernels)


class _Linear(nn.Module):
    def __init__(self, stock: nn.Linear, product: Product) -> None:
        super().__init__()
        if type(stock) is not nn.Linear:  # Such as a quantised one, whose weight is not a plain matrix.
            raise UnsupportedModelError(
                f"the layer {type(stock).__name__} has no reproducible form: turn reproducibility off to serve it"
            )
        self.weight, self.bias, self._product = stock.weight, stock.bias, product

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self._product(x.flatten(0, -2), self.weight).unflatten(0, x.shape[:-1])
        return result if self.bias is None else result.add_(self.bias)


class _RmsNorm(nn.Module):
    def __init__(self, stock: Any, norm: Norm) -> None:
        super().__init__()
        self.weight, self._norm = stock.weight, norm
        self._is_gemma = type(stock).__name__.startswith("Gemma")
        self._epsilon = stock.eps if self._is_gemma else stock.variance_epsilon

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._norm(x, self.weight, self._epsilon, self._is_gemma)


class _Experts(nn.Module):
    """A token's experts are added in the order of their numbers, and ties go to the lower number."""

    def __init__(self, stock: Any, product: Product) -> None:
        super().__init__()
        self.router, self.act_fn = stock.gate.weight, stock.experts.act_fn
        self.gate_up, self.down = stock.experts.gate_up_proj, stock.experts.down_proj
        self._per_token, self._normalises = stock.gate.top_k, getattr(stock.gate, "norm_topk_prob", True)
        self._product = product

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.flatten(0, -2)
        ranked = self._product(rows, self.router).float().softmax(-1).sort(descending=True, stable=True)
        shares, chosen = ranked.values[:, : self._per_token], ranked.indices[:, : self._per_token]
        if self._normalises:
            shares = shares / sum(shares.split(1, 1))  # A reduction's order could follow the number of rows.
        result = torch.zeros_like(rows, dtype=torch.float32)
        for expert in chosen.unique().tolist():
            tokens, ranks = torch.where(chosen == expert)
            gate, up = self._product(rows[tokens], self.gate_up[expert]).chunk(2, -1)
            result[tokens] += self._product(self.act_fn(gate) * up, self.down[expert]) * shares[tokens, ranks, None]
        return result.to(x.dtype).view(x.shape)
