"""Regroups rows through files, so that no process holds more than one group of them."""

from dataclasses import dataclass

import numpy as np

from dedup.corpus.work.workspace import Workspace


@dataclass(frozen=True)
class Shuffle:
    """Each of `writers` tasks writes once, and then each of `parts` is read with its rows in the writers' order."""

    name: str
    writers: int
    parts: int

    def write(self, space: Workspace, writer: int, rows: np.ndarray, parts: np.ndarray) -> None:
        parts = parts.astype(np.uint16 if self.parts <= 1 << 16 else np.uint32)  # numpy sorts 16 bits by radix.
        ends = np.cumsum(np.bincount(parts, minlength=self.parts), dtype=np.int64)
        with (space.folder / f"{self.name}-{writer}").open("wb") as file:
            file.write(np.concatenate([[0], ends]).tobytes())
            file.write(rows.take(np.argsort(parts, kind="stable")).data)

    def read(self, space: Workspace, part: int, dtype: np.dtype) -> np.ndarray:
        data = bytearray()
        for writer in range(self.writers):
            with (space.folder / f"{self.name}-{writer}").open("rb") as file:
                file.seek(part * 8)
                start, stop = np.frombuffer(file.read(16), dtype=np.int64).tolist()
                file.seek((self.parts + 1) * 8 + start * dtype.itemsize)
                data += file.read((stop - start) * dtype.itemsize)
        return np.frombuffer(data, dtype=dtype)

    def discard(self, space: Workspace) -> None:
        space.discard(f"{self.name}-*")
