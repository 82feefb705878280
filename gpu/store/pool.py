"""Reference-counted slots. A slot holds one token's KV in every layer."""

import numpy as np
import numpy.typing as npt

from gpu.errors import StoreError

Slots = npt.NDArray[np.int32]
Positions = npt.NDArray[np.int32]
SlotMask = npt.NDArray[np.bool_]

ABSENT = -1  # In a table from position to slot: nothing is there yet.


def no_slots() -> Slots:
    return np.empty(0, dtype=np.int32)


class SlotPool:
    """A slot is *in use* while a request holds it, *cached* while only trees keep it, and otherwise *free*."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.holds = np.zeros(capacity, dtype=np.int32)
        self.keeps = np.zeros(capacity, dtype=np.int32)
        self.frame = np.zeros(capacity, dtype=np.int32)  # The position that the slot's key is rotated for.
        self.written = np.zeros(capacity, dtype=np.bool_)
        self.shared = np.zeros(capacity, dtype=np.bool_)  # Built from published text.
        self.generation = np.zeros(capacity, dtype=np.int64)  # Rises when freed, which ends weak references.
        self._free = np.arange(capacity, dtype=np.int32)[::-1].copy()
        self.free = capacity
        self.peak = 0

    @property
    def in_use(self) -> int:
        return int(np.count_nonzero(self.holds))

    @property
    def cached(self) -> int:
        return int(np.count_nonzero((self.keeps > 0) & (self.holds == 0)))

    def allocate(self, frames: Positions, shared: bool = False) -> Slots:
        """One unwritten slot for each frame, held once by the caller."""
        if len(frames) > self.free:
            raise StoreError(f"{len(frames)} slots are needed and {self.free} are free")
        self.free -= len(frames)
        self.peak = max(self.peak, self.capacity - self.free)
        slots = self._free[self.free : self.free + len(frames)][::-1].copy()
        self.holds[slots] = 1
        self.frame[slots] = frames
        self.shared[slots] = shared
        return slots

    def hold(self, slots: Slots) -> None:
        self._add(self.holds, slots)

    def release(self, slots: Slots) -> None:
        self._subtract(self.holds, slots)

    def keep(self, slots: Slots) -> None:
        self._add(self.keeps, slots)

    def drop(self, slots: Slots) -> None:
        self._subtract(self.keeps, slots)

    def require_writable(self, slots: Slots) -> None:
        if (slots < 0).any() or (self.holds[slots] != 1).any() or self.keeps[slots].any():
            raise StoreError("a pass would write a slot that is not its request's alone")

    def validate(self) -> None:
        """Raise unless the free list holds exactly the slots that nothing refers to."""
        unreferenced = np.flatnonzero((self.holds == 0) & (self.keeps == 0))
        if not np.array_equal(np.sort(self._free[: self.free]), unreferenced):
            raise StoreError("the free list and the reference counts disagree")

    def _add(self, counts: npt.NDArray[np.int32], slots: Slots) -> None:
        if not self.written[slots].all():
            raise StoreError("a slot would be shared before it is written")
        np.add.at(counts, slots, np.int32(1))

    def _subtract(self, counts: npt.NDArray[np.int32], slots: Slots) -> None:
        np.subtract.at(counts, slots, np.int32(1))
        if (counts[slots] < 0).any():
            np.add.at(counts, slots, np.int32(1))
            raise StoreError("a slot would be released twice")
        freed = np.unique(slots[(self.holds[slots] == 0) & (self.keeps[slots] == 0)])
        self.written[freed] = False
        self.generation[freed] += 1
        self._free[self.free : self.free + len(freed)] = freed[::-1]
        self.free += len(freed)
