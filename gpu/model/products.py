"""Matrix products from torch's own BLAS, in which a row gets the same bits whatever rows stand beside it.

A BLAS picks its order of sums by the shape of a call, and which shapes agree differs between libraries, processors and
thread counts. So nothing is assumed: rows are padded to a count that has been shown, on this machine, to agree.
"""

import torch
from torch.nn.functional import linear, pad

TILE = 8  # The fewest rows with which common libraries take their general path.
_DISTINCT_WEIGHT_ROWS = 61  # A prime, so that the pattern never lines up with a library's blocks.


class CheckedProducts:
    def __init__(self) -> None:
        self._trials: dict[tuple[torch.Size, torch.dtype, int], _Trials] = {}

    def __call__(self, rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """[count, inputs] times the transpose of [outputs, inputs]."""
        key = weight.shape, weight.dtype, torch.get_num_threads()
        trials = self._trials.get(key) or self._trials.setdefault(key, _Trials(weight))
        size = trials.size_for(len(rows))
        if len(rows) <= size:
            return _padded_product(rows, weight, size)
        return torch.cat([_padded_product(part, weight, size) for part in rows.split(size)])


def _padded_product(rows: torch.Tensor, weight: torch.Tensor, size: int) -> torch.Tensor:
    return linear(pad(rows, (0, 0, 0, size - len(rows))), weight)[: len(rows)]  # The copy also fixes the alignment.


class _Trials:
    """Which row counts agree, for weights of one shape. Each is tried when it is first wanted.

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
        self._agreeing: dict[int, bool] = {}
        full = self._weight()
        self._base, self._expected = TILE, linear(self._rows, full)
        if not self._agrees(TILE):  # A row's place within a tile matters. Alone, it has only one.
            self._base, self._expected = 1, torch.cat([linear(row[None].clone(), full) for row in self._rows])
            self._agreeing.clear()

    def size_for(self, count: int) -> int:
        """Rows for each call: the next of a few sizes above `count`, or else the largest power of two that agrees."""
        step = 1 if count <= 1 else TILE if count <= 64 else 32 if count <= 512 else 128
        size = -(-max(count, 1) // step) * step
        while size != self._base and not self._agrees(size):
            size = max(1 << (size - 1).bit_length() >> 1, self._base)
        return size

    def _agrees(self, size: int) -> bool:
        if size not in self._agreeing:
            which = torch.arange(1, size + 1, device=self._rows.device) % TILE  # No row keeps its place.
            self._agreeing[size] = torch.equal(linear(self._rows[which], self._weight()), self._expected[which])
        return self._agreeing[size]

    def _weight(self) -> torch.Tensor:
        """Made anew for each trial, since it is as large as the real one."""
        return self._weight_rows[torch.arange(self._outputs, device=self._rows.device) % _DISTINCT_WEIGHT_ROWS]
