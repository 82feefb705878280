"""The KV cache's tensors. This is the only module that knows how they are laid out."""

import math
from functools import partial
from typing import Self

import torch

from dedup import DedupError
from gpu.kernels.cpu.memory import empty_in_huge_pages
from gpu.kvcache.indices import PhysicalSlots
from gpu.transfer import to_device

_ALL_LAYERS = slice(None)


class KVTensors:
    """The keys and values of every physical slot, each as [layers, physical slots + 1, kv heads, dim].

    Attention works on them in place, through `views`. Everything else moves KV with `gather` and `scatter`, as
    [2, layers, tokens, kv heads, dim]. The extra last slot is always zero, and stands in for an absent key.
    """

    def __init__(self, keys: torch.Tensor, values: torch.Tensor) -> None:
        self._keys, self._values = keys, values
        self.device, self.dtype = keys.device, keys.dtype
        self.bytes_per_token = math.prod(self.shape_of(1)) * keys.element_size()

    @classmethod
    def allocate(cls, layers: int, tokens: int, heads: int, dim: int, dtype: torch.dtype, device: torch.device) -> Self:
        empty = empty_in_huge_pages if device.type == "cpu" else partial(torch.empty, device=device)
        try:
            keys, values = (empty((layers, tokens + 1, heads, dim), dtype=dtype) for _ in range(2))
        except (RuntimeError, MemoryError, ValueError) as error:
            size = 2 * layers * tokens * heads * dim * dtype.itemsize / 2**30
            raise DedupError(f"kv_tokens={tokens:,} needs {size:,.1f} GiB, which {device} can't give") from error
        keys[:, -1] = values[:, -1] = 0
        return cls(keys, values)

    def views(self, layers: int | slice = _ALL_LAYERS) -> tuple[torch.Tensor, torch.Tensor]:
        """The keys and the values of one layer or of several, without a copy."""
        return self._keys[layers], self._values[layers]

    def shape_of(self, tokens: int) -> tuple[int, ...]:
        """The shape in which `gather` returns that many tokens."""
        layers, _, heads, dim = self._keys.shape
        return 2, layers, tokens, heads, dim

    def index(self, physical_slots: PhysicalSlots) -> torch.Tensor:
        """Upload physical slots for `gather` or `scatter`, without waiting for the device."""
        return to_device(physical_slots, self.device).long()

    def gather(self, index: torch.Tensor, layers: slice = _ALL_LAYERS) -> torch.Tensor:
        keys, values = self.views(layers)
        kv = keys.new_empty((2, len(keys), len(index), *keys.shape[2:]))
        for tensor, part in zip((keys, values), kv, strict=True):
            torch.index_select(tensor, 1, index, out=part)
        return kv

    def scatter(self, index: torch.Tensor, kv: torch.Tensor, layers: slice = _ALL_LAYERS) -> None:
        for tensor, part in zip(self.views(layers), kv, strict=True):
            tensor.index_copy_(1, index, part)

    def same_bytes(self, one: PhysicalSlots, other: PhysicalSlots) -> bool:
        """Whether two runs of slots are bit-identical. Compared as numbers, 0 would equal -0."""
        return torch.equal(*(self.gather(self.index(run)).view(torch.uint8) for run in (one, other)))
