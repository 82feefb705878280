"""Matrix products from torch's own libraries, in which a row gets the same bits whatever rows stand beside it.

A library picks its order of sums by the shape of a call, and which shapes agree differs between libraries, processors
and thread counts. So nothing is assumed: rows are padded to a count that has been shown, on this machine, to agree.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn.functional import linear, pad

TILE = 8  # The fewest rows with which common libraries take their general path.
_TRANSPOSED_TILE, _MOST_TRANSPOSED = 16, 48  # For so few rows, MKL is faster with the weights on the left.
_ONEDNN_SIZES = (2, 24, 160)  # It is used only where it sums few rows and many alike.
_DISTINCT_WEIGHT_ROWS = 61  # A prime, so that the pattern never lines up with a library's blocks.


class CheckedProducts:
    def __init__(self) -> None:
        self._trials: dict[tuple[torch.Size, torch.dtype, int], _Trials] = {}

    def __call__(self, rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """[count, inputs] times the transpose of [outputs, inputs]."""
        key = weight.shape, weight.dtype, torch.get_num_threads()
        trials = self._trials.get(key) or self._trials.setdefault(key, _Trials(weight))
        call = trials.call_for(len(rows))
        if len(rows) <= call.size:
            return call.multiply(rows, weight)
        return torch.cat([call.multiply(part, weight) for part in rows.split(call.size)])


def _blas(rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return linear(rows, weight)


def _blas_transposed(rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return linear(weight, rows).T


def _onednn(rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Takes two rows in about the time that BLAS takes for one."""
    result: torch.Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")
    return result


def _has_onednn(weight: torch.Tensor) -> bool:
    """In other types than float32, torch chooses it by itself."""
    return weight.is_cpu and weight.dtype == torch.float32 and hasattr(torch.ops.mkldnn, "_linear_pointwise")


class _Call(NamedTuple):
    size: int
    library: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = _blas

    def multiply(self, rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        padded = pad(rows, (0, 0, 0, self.size - len(rows)))  # The copy also fixes the alignment.
        return self.library(padded, weight)[: len(rows)].contiguous()


class _Trials:
    """Which calls agree, for weights of one shape. Each is tried when it is first wanted.

    The trial's products cancel to zero, so its results are rounding error alone. Another order of sums then shows even
    in bfloat16, whose final rounding would hide it on ordinary numbers.
    """

    def __init__(self, weight: torch.Tensor) -> None:
        (self._outputs, inputs), random = weight.shape, torch.Generator().manual_seed(0)
        shuffled = torch.randperm(inputs // 2, generator=random)

        def mirrored(count: int, sign: int) -> torch.Tensor:
            half, scale = torch.randn(2, count, inputs // 2, generator=random)
            half *= scale.exp2()
            return pad(torch.cat([half, sign * half[:, shuffled]], 1), (0, inputs % 2)).to(weight)

        self._rows, self._weight_rows = mirrored(TILE, -1), mirrored(_DISTINCT_WEIGHT_ROWS, 1)
        if _has_onednn(weight):
            self._compare_with(_Call(TILE, _onednn))
            if all(self._agrees(_Call(size, _onednn)) for size in (TILE, *_ONEDNN_SIZES)):
                return
        self._compare_with(_Call(TILE))
        if not self._agrees(self._base):  # A row's place within a tile matters. Alone, it has only one.
            self._compare_with(_Call(1))

    def call_for(self, count: int) -> _Call:
        """Of the next of a few sizes above `count`, or else of the largest power of two that agrees."""
        library = self._base.library
        if library is _onednn and count < TILE and self._agrees(call := _Call(max(count, 2), library)):
            return call
        transposed = _Call(count + -count % _TRANSPOSED_TILE, _blas_transposed)
        if library is _blas and TILE < count <= _MOST_TRANSPOSED and self._agrees(transposed):
            return transposed
        step = TILE if count <= 128 else 16 if count <= 512 else 128
        call = _Call(1 if count <= 1 else count + -count % step, library)
        while call != self._base and not self._agrees(call):
            call = _Call(max(1 << (call.size - 1).bit_length() >> 1, self._base.size), library)
        return call

    def _compare_with(self, base: _Call) -> None:
        self._base, full = base, self._weight()
        self._expected = torch.cat([base.multiply(part, full) for part in self._rows.split(base.size)])
        self._agreeing: dict[_Call, bool] = {}

    def _agrees(self, call: _Call) -> bool:
        if call not in self._agreeing:
            which = torch.arange(1, call.size + 1, device=self._rows.device) % TILE  # No row keeps its place.
            self._agreeing[call] = torch.equal(call.multiply(self._rows[which], self._weight()), self._expected[which])
        return self._agreeing[call]

    def _weight(self) -> torch.Tensor:
        """Made anew for each trial, since it is as large as the real one."""
        return self._weight_rows[torch.arange(self._outputs, device=self._rows.device) % _DISTINCT_WEIGHT_ROWS]
