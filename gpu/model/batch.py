"""The tables that describe one packed pass, written into buffers that are allocated once."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from dedup.tokens import Tokens
from gpu.errors import StoreError
from gpu.store.pool import ABSENT, Cells, Positions, SlotPool, Slots

TILE_ROWS = 64  # (token, query head) pairs that one program of the kernel takes.


@dataclass(frozen=True)
class Sequence:
    """One request's part of a pass."""

    rows: slice  # Of the packed tokens.
    positions: Positions  # Of those tokens: ascending, with gaps where KV is reused.
    slots: Slots  # That those tokens are written to.
    table: Cells  # The cell of each position up to the last of them, or ABSENT.
    shifts: Positions  # For each position, how far its key was stored before it.
    # For a probe: [kv heads, positions], to which each layer adds the attention paid to each. Until the next pass.
    mass: torch.Tensor | None


class Capacity(NamedTuple):
    """Of one pass."""

    tokens: int
    sequences: int
    context: int


class _Table:
    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self._host = torch.zeros(shape, dtype=dtype)
        self.whole = self._host.to(device)  # On the CPU, the same memory.
        self._array = self._host.numpy()
        self.length = 0

    @property
    def room(self) -> int:
        return len(self._array) - self.length

    @property
    def filled(self) -> torch.Tensor:
        return self.whole[: self.length]

    def extend(self, rows: np.ndarray) -> None:
        self._array[self.length : self.length + len(rows)] = rows
        self.length += len(rows)

    def pad(self, length: int, value: int) -> None:
        self._array[self.length : length] = value
        self.length = length

    def upload(self) -> None:
        if self.whole is not self._host and self.length:
            self.filled.copy_(self._host[: self.length])


class Batch:
    """Filled anew for each pass. Its device tensors never move, which is what a CUDA graph needs.

    A span is (start, stop, shift): a longest run of present positions whose keys were all stored `shift` positions
    earlier. A tile is (first row, row count, where its table of cells starts, first span, end of spans). A probe is
    (first tile, end of tiles, where its mass starts, its length). `sizes` is (tiles, the longest table, probes).
    """

    def __init__(self, pool: SlotPool, capacity: Capacity, heads: int, kv_heads: int, device: torch.device) -> None:
        self.max_tokens, max_positions = capacity.tokens, capacity.sequences * capacity.context
        self.tile_tokens = max(TILE_ROWS // (heads // kv_heads), 1)
        self.sequences: list[Sequence] = []
        self.writes_shifted = self.is_padded = False
        self._pool, self._context, self._probed = pool, capacity.context, 0
        self.tokens, self.positions, self.write_cells, self.write_shifts, self.logit_rows = (
            _Table((capacity.tokens,), torch.int64, device) for _ in range(5)
        )
        self.cells = _Table((max_positions,), torch.int32, device)
        self.spans = _Table((max_positions, 3), torch.int32, device)
        self.tiles = _Table((capacity.tokens, 5), torch.int32, device)
        self.probes = _Table((capacity.sequences, 4), torch.int32, device)
        self.sizes = _Table((3,), torch.int32, device)
        self.mass = torch.zeros((kv_heads, capacity.context), device=device)
        self._tables = [table for table in vars(self).values() if isinstance(table, _Table)]

    @property
    def longest(self) -> int:
        """No table is longer. A padded pass stands for every pass of its size."""
        return self._context if self.is_padded else max(len(sequence.table) for sequence in self.sequences)

    def clear(self) -> None:
        self.sequences, self.writes_shifted, self.is_padded, self._probed = [], False, False, 0
        for table in self._tables:
            table.length = 0

    def add(self, tokens: Tokens, table: Slots, positions: Positions, *, logits: bool, probe: bool) -> Sequence | None:
        """Add some positions of a request, or return None if there is no room. Only a probe's table may have holes."""
        table = table[: positions[-1] + 1]
        room = min(self.cells.room, self._context - self._probed) if probe else self.cells.room
        if len(positions) > self.tokens.room or len(table) > room:
            return None
        present = table != ABSENT
        self._pool.require_writable(table[positions])
        readable = np.where(present, self._pool.written[table], probe)
        readable[positions] = True
        if not readable.all():
            raise StoreError("a pass would read a position that was never written")
        shifts = np.where(present, np.arange(len(table), dtype=np.int32) - self._pool.frame[table], 0)
        spans, cells = _spans(shifts, present), np.where(present, self._pool.cell[table], ABSENT)

        first_row, first_tile = self.tokens.length, self.tiles.length
        starts = np.arange(0, len(positions), self.tile_tokens)
        tiles = np.empty((len(starts), 5), dtype=np.int32)
        tiles[:, 0], tiles[:, 1] = first_row + starts, np.minimum(self.tile_tokens, len(positions) - starts)
        tiles[:, 2:] = self.cells.length, self.spans.length, self.spans.length + len(spans)
        self.tiles.extend(tiles)
        self.spans.extend(spans)
        self.cells.extend(cells)
        self.tokens.extend(tokens[positions])
        self.positions.extend(positions)
        self.write_cells.extend(cells[positions])
        self.write_shifts.extend(shifts[positions])
        self.writes_shifted |= bool(shifts[positions].any())
        if logits:
            self.logit_rows.extend(np.array([self.tokens.length - 1]))

        mass = None
        if probe:
            self.probes.extend(np.array([[first_tile, self.tiles.length, self._probed, len(table)]]))
            mass = self.mass[:, self._probed : self._probed + len(table)].zero_()
            self._probed += len(table)
        rows = slice(first_row, self.tokens.length)
        self.sequences.append(Sequence(rows, positions, table[positions], cells, shifts, mass))
        return self.sequences[-1]

    def pad(self, tokens: int, logit_rows: int) -> None:
        """Fill up with rows that have no position and no cell, which the kernels pass over."""
        self.is_padded = True
        for table, value in ((self.tokens, 0), (self.positions, -1), (self.write_cells, ABSENT)):
            table.pad(tokens, value)
        self.logit_rows.pad(logit_rows, 0)

    def upload(self) -> None:
        longest = max((len(sequence.table) for sequence in self.sequences), default=0)
        self.sizes.length = 0
        self.sizes.extend(np.array([self.tiles.length, longest, self.probes.length]))
        for table in self._tables:
            table.upload()

    def mark_written(self) -> None:
        """Only after the whole pass: a slot that some layer has not reached must stay invisible."""
        for sequence in self.sequences:
            self._pool.written[sequence.slots] = True


def _spans(shifts: Positions, present: np.ndarray) -> np.ndarray:
    edges = np.flatnonzero((shifts[1:] != shifts[:-1]) | (present[1:] != present[:-1])) + 1
    starts, stops = np.concatenate([[0], edges]), np.concatenate([edges, [len(shifts)]])
    spans: np.ndarray = np.stack([starts, stops, shifts[starts]], axis=1)[present[starts]]
    return spans
