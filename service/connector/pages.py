"""Copies whole blocks between vLLM's cache and host memory, as opaque bytes."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext

import numpy as np
import torch

STAGING_BYTES = 64 * 2**20  # The most that a copy borrows on the device, unless one block is larger.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class LayoutError(Exception):
    """A block can't be told from the tensors that vLLM registered."""


class Pages:
    """Each of `caches` is `[blocks × n, ...]` in any order in memory, where n of its rows make one page.

    Copies run on the model's stream. So they follow the pass that wrote a block, and precede any that reads it.
    """

    def __init__(self, caches: Mapping[str, torch.Tensor], page_bytes: Mapping[str, int]) -> None:
        self._layers: list[torch.Tensor] = []
        self._sizes: list[int] = []
        description = []
        for name in sorted(page_bytes):
            cache = caches.get(name)
            if not isinstance(cache, torch.Tensor) or cache.dim() < 2 or page_bytes[name] % cache[0].nbytes:
                raise LayoutError(f"the cache of {name} is not laid out in whole pages")
            rows = page_bytes[name] // cache[0].nbytes
            # As integers, since not every kind of float can be indexed.
            bits = cache.view(_INTEGERS[cache.element_size()])
            self._layers.append(bits[: len(bits) - len(bits) % rows].unflatten(0, (-1, rows)))
            self._sizes.append(page_bytes[name])
            order = sorted(range(cache.dim()), key=cache.stride)
            description.append([name, str(cache.dtype), rows, list(cache.shape[1:]), order])
        if not self._layers:
            raise LayoutError("a worker has no cache")
        self.device = self._layers[0].device
        self.block_bytes = sum(self._sizes)
        self.layout = json.dumps(description)
        self._is_pinned = self.device.type == "cuda"

    @property
    def host_bytes(self) -> int:
        """What a block takes in host memory. torch rounds pinned memory up to a power of two."""
        return 1 << (self.block_bytes - 1).bit_length() if self._is_pinned else self.block_bytes

    @torch.inference_mode()
    def read(self, numbers: Sequence[int]) -> list[torch.Tensor]:
        """The blocks are complete on return."""
        blocks = []
        for _, index, staged in self._batches(numbers):
            for layer, part in self._parts(staged):
                part.copy_(layer[index])
            blocks += [self._allocate().copy_(row) for row in staged]
        return blocks

    @torch.inference_mode()
    def write(self, numbers: Sequence[int], blocks: Sequence[torch.Tensor]) -> None:
        """Doesn't wait for the device. torch keeps a pinned block alive until its copy is done."""
        for start, index, staged in self._batches(numbers):
            for row, block in zip(staged, blocks[start:], strict=False):
                row.copy_(block, non_blocking=True)
            for layer, part in self._parts(staged):
                layer[index] = part

    def from_bytes(self, data: bytes) -> torch.Tensor:
        """Safe from any thread."""
        block = self._allocate()
        block.numpy()[:] = np.frombuffer(data, np.uint8)
        return block

    def _allocate(self) -> torch.Tensor:
        with torch.cuda.device(self.device) if self._is_pinned else nullcontext():
            return torch.empty(self.block_bytes, dtype=torch.uint8, pin_memory=self._is_pinned)

    def _batches(self, numbers: Sequence[int]) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
        """A batch is moved with one kernel a layer, where single blocks would need one a layer each."""
        size = max(1, min(len(numbers), STAGING_BYTES // self.block_bytes))
        staging = torch.empty(size, self.block_bytes, dtype=torch.uint8, device=self.device)
        index = torch.tensor(numbers, dtype=torch.int64, pin_memory=self._is_pinned).to(self.device, non_blocking=True)
        for start in range(0, len(numbers), size):
            yield start, index[start : start + size], staging[: len(numbers) - start]

    def _parts(self, staged: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for layer, part in zip(self._layers, staged.split(self._sizes, dim=1), strict=True):
            yield layer, part.view(layer.dtype).unflatten(1, layer.shape[1:])
