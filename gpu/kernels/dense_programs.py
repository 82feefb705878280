# mypy: ignore-errors
# ruff: noqa: ANN001, ANN201
"""The Triton programs of products and norms. One program does all of an element's sum, in a fixed order."""

import triton
import triton.language as tl


# fmt: off
@triton.jit(do_not_specialize=["count"])
def product(
    X, W, OUT, count,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):
    # fmt: on
    """Grid (tiles of rows, tiles of columns). Rows vary fastest, so that programs which run together share weights."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, INPUTS, STEP):
        inner = first + tl.arange(0, STEP)
        real = inner < INPUTS
        x = tl.load(X + row * INPUTS + inner[None, :], mask=(row < count) & real[None, :], other=0.0)
        w = tl.load(W + column * INPUTS + inner[:, None], mask=(column < OUTPUTS) & real[:, None], other=0.0)
        total = tl.dot(x, w, total, input_precision="ieee")
    tl.store(OUT + row * OUTPUTS + column, total.to(OUT.dtype.element_ty), mask=(row < count) & (column < OUTPUTS))


@triton.jit
def rms_norm(X, W, OUT, epsilon, DIM: tl.constexpr, WIDTH: tl.constexpr, IS_GEMMA: tl.constexpr):
    """Grid (rows,). Gemma stores its weight less one, and rounds after applying it."""
    d = tl.arange(0, WIDTH)
    at = tl.program_id(0).to(tl.int64) * DIM + d
    x = tl.load(X + at, mask=d < DIM, other=0.0).to(tl.float32)
    weight = tl.load(W + d, mask=d < DIM, other=0.0).to(tl.float32)
    x = x * tl.rsqrt(tl.sum(x * x, 0) / DIM + epsilon)
    if IS_GEMMA:  # noqa: SIM108 - Triton compiles only the branch that a constant selects.
        result = x * (1 + weight)
    else:
        result = x.to(OUT.dtype.element_ty).to(tl.float32) * weight
    tl.store(OUT + at, result.to(OUT.dtype.element_ty), mask=d < DIM)
