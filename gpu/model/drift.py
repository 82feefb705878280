"""How far one token's KV lies from another copy of it, and the mean of several copies."""

from collections.abc import Sequence

import numpy as np
import torch

from gpu.attention.rope import RopeTable, apply_rope
from gpu.kvcache.indices import PhysicalSlots, Positions
from gpu.kvcache.tensors import KVTensors
from gpu.transfer import to_device

_UNIT = 2.0**24  # Squares are summed as integers, which is exact in any order, and so the same in any batch.


def drift(kv: KVTensors, fresh: PhysicalSlots, stale: PhysicalSlots) -> np.ndarray:
    """For each token, the squared distance between two copies whose keys have the same RoPE position.

    It is relative to the fresh copy's squared norm, as a mean over the layers' keys and values.
    """
    new, old = (kv.gather(kv.index(slots)).float() for slots in (fresh, stale))
    return _relative(_squared_norms(new - old), _squared_norms(new))


def average(
    kv: KVTensors, ropes: Sequence[RopeTable], copies: Sequence[PhysicalSlots], shifts: Sequence[Positions]
) -> np.ndarray:
    """Overwrite the first copy with the mean of all, each one's keys rotated by its `shifts` first.

    Returns each token's spread: the copies' sample variance, in the unit of `drift`.
    """
    index, shift = kv.index(np.concatenate(copies)), to_device(np.concatenate(shifts), kv.device).long()
    deviations, norms = [], []
    for number, rope in enumerate(ropes):  # A layer at a time, which bounds the memory taken beyond the pool.
        layer = slice(number, number + 1)
        keys, values = kv.gather(index, layer)[:, 0]
        both = torch.stack([apply_rope(keys, rope.angles(shift)), values.float()])[:, None]
        first, *others = parts = both.chunk(len(copies), dim=2)
        mean = sum(others, first) / len(copies)
        kv.scatter(index[: len(copies[0])], mean.to(kv.dtype), layer)
        deviations.append(torch.stack([_squared_norms(part - mean) for part in parts]).sum(0))
        norms.append(_squared_norms(mean))
    return _relative(torch.cat(deviations, 1), torch.cat(norms, 1) * (len(copies) - 1))


def _squared_norms(kv: torch.Tensor) -> torch.Tensor:
    """[2, layers, tokens], in fixed point."""
    return (kv.square() * _UNIT).long().sum((-2, -1))


def _relative(distances: torch.Tensor, norms: torch.Tensor) -> np.ndarray:
    above, below = torch.stack([distances, norms]).flatten(1, 2).cpu().numpy()
    ratios: np.ndarray = (above / np.maximum(below, 1)).cumsum(0)[-1] / len(above)  # In one order, for any shape.
    return ratios
