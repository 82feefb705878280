"""Matrix products from torch's own BLAS, in which a row gets the same bits whatever rows stand beside it.

A BLAS picks its order of sums by the shape of a call, and which shapes agree differs between libraries, processors and
thread counts. So nothing is assumed: rows are padded to a count that has been shown, on this machine, to agree.
"""

from typing import NamedTuple

import torch
from torch.nn.functional import linear, pad

TILE = 8  # The fewest rows with which common libraries take their general path.
_TRANSPOSED_TILE, _MOST_TRANSPOSED = 16, 48  # For so few rows, MKL is faster with the weights on the left.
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


class _Call(NamedTuple):
    size: int
    transposed: bool = False

    def multiply(self, rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        padded = pad(rows, (0, 0, 0, self.size - len(rows)))  # The copy also fixes the alignment.
        return (linear(weight, padded).T if self.transposed else linear(padded, weight))[: len(rows)].contiguous()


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
        self._agreeing: dict[_Call, bool] = {}
        self._base, full = _Call(TILE), self._weight()
        self._expected = self._base.multiply(self._rows, full)
        if not self._agrees(self._base):  # A row's place within a tile matters. Alone, it has only one.
            self._base = _Call(1)
            self._expected = torch.cat([self._base.multiply(row, full) for row in self._rows.split(1)])
            self._agreeing.clear()

    def call_for(self, count: int) -> _Call:
        """Of the next of a few sizes above `count`, or else of the largest power of two that agrees."""
        if TILE < count <= _MOST_TRANSPOSED and self._agrees(call := _Call(count + -count % _TRANSPOSED_TILE, True)):
            return call
        step = TILE if count <= 64 else 32 if count <= 512 else 128
        call = _Call(1 if count <= 1 else count + -count % step)
        while call != self._base and not self._agrees(call):
            call = _Call(max(1 << (call.size - 1).bit_length() >> 1, self._base.size))
        return call

    def _agrees(self, call: _Call) -> bool:
        if call not in self._agreeing:
            which = torch.arange(1, call.size + 1, device=self._rows.device) % TILE  # No row keeps its place.
            self._agreeing[call] = torch.equal(call.multiply(self._rows[which], self._weight()), self._expected[which])
        return self._agreeing[call]

    def _weight(self) -> torch.Tensor:
        """Made anew for each trial, since it is as large as the real one."""
        return self._weight_rows[torch.arange(self._outputs, device=self._rows.device) % _DISTINCT_WEIGHT_ROWS]
