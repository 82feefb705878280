"""Reference-counted slots. A slot stands for one token's KV, whose bytes lie in a physical slot of the KV tensors."""

from typing import Generic

import numpy as np
import numpy.typing as npt

from gpu.errors import StoreError
from gpu.kvcache.indices import (
    PHYSICAL_SLOT,
    POSITION,
    SLOT,
    IndexT,
    PhysicalSlots,
    Positions,
    SlotMask,
    Slots,
    distinct,
)

MAX_MERGE_FACTOR = 8  # On average. It bounds the host memory that merging can take.
SPREAD = np.dtype("<f2")  # As the tiers store it, so that a loaded copy gets the same repairs as a built one.
_BY_SLOT = (
    *("physical", "holds", "keeps", "rope_position", "spread"),
    *("written", "shared", "pinned", "prefetched", "generation"),
)


class SlotPool:
    """The allocator of slots, and of the physical slots behind them.

    A physical slot is *in use* while a request holds its slot, *cached* while only trees keep it, and otherwise *free*.
    It has one slot until `merge` gives it more. Slots stay apart, so that what one tenant holds, keeps or finds alive
    never depends on another's.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.users = np.zeros(capacity, dtype=np.int32)  # By physical slot: its slots. The others are by slot.
        self.physical = np.zeros(capacity, dtype=PHYSICAL_SLOT)
        self.holds = np.zeros(capacity, dtype=np.int32)
        self.keeps = np.zeros(capacity, dtype=np.int32)
        self.rope_position = np.zeros(capacity, dtype=POSITION)  # The position that the slot's key is rotated for.
        self.spread = np.zeros(capacity, dtype=SPREAD)  # Meaningful only for a movable copy's slots.
        self.written = np.zeros(capacity, dtype=np.bool_)
        self.shared = np.zeros(capacity, dtype=np.bool_)  # Built from published text.
        self.pinned = np.zeros(capacity, dtype=np.bool_)
        self.prefetched = np.zeros(capacity, dtype=np.bool_)  # Filled on a prediction, and not asked for yet.
        self.generation = np.zeros(capacity, dtype=np.int64)  # Rises when freed, which ends weak references.
        self._free_slots, self._free_physical = _FreeList(capacity, SLOT), _FreeList(capacity, PHYSICAL_SLOT)
        self.peak = self.prefetch_hits = self.prefetch_wasted = 0  # The last two count prefetched slots.
        self.held_slots = 0
        self.relocations = 0  # Rises when a held slot gets another physical slot, which outdates block tables.

    @property
    def slot_count(self) -> int:
        return len(self.physical)

    @property
    def free(self) -> int:
        return self._free_physical.count

    @property
    def in_use(self) -> int:
        return len(distinct(self.physical[self.holds > 0])) if self.merged else self.held_slots

    @property
    def cached(self) -> int:
        return int(np.count_nonzero(self.users)) - self.in_use

    @property
    def merged(self) -> int:
        """The physical slots that merging saves at present."""
        return (self.slot_count - self._free_slots.count) - (self.capacity - self.free)

    def allocate(self, rope_positions: Positions, shared: bool = False) -> Slots:
        """One unwritten slot for each RoPE position, held once by the caller."""
        if (count := len(rope_positions)) > self.free:
            raise StoreError(f"{count} slots are needed and {self.free} are free")
        slots, physical_slots = self._free_slots.take(count), self._free_physical.take(count)
        self.peak = max(self.peak, self.capacity - self.free)
        self.physical[slots] = physical_slots
        self.users[physical_slots] = self.holds[slots] = 1
        self.held_slots += len(slots)
        self.rope_position[slots] = rope_positions
        self.shared[slots] = shared
        return slots

    def mark_prefetch_hit(self, slots: Slots) -> None:
        """Count the prefetched ones among these slots as hits."""
        self.prefetch_hits += self._unmark_prefetched(slots)

    def hold(self, slots: Slots) -> None:
        newly_held = self.unheld(slots)
        self._add(self.holds, slots)
        self.held_slots += newly_held

    def release(self, slots: Slots) -> None:
        self._subtract(self.holds, slots)
        self.held_slots -= self.unheld(slots)

    def unheld(self, slots: Slots) -> int:
        """The number of distinct slots among these that no request holds."""
        return len(distinct(slots[self.holds[slots] == 0]))

    def keep(self, slots: Slots) -> None:
        self._add(self.keeps, slots)

    def drop(self, slots: Slots) -> None:
        self._subtract(self.keeps, slots)

    def merge(self, slots: Slots, physical_slots: PhysicalSlots) -> None:
        """Move written slots to physical slots that hold the same bytes, unless there are too many slots already."""
        needed = self.capacity + self.merged + len(slots)  # So each free physical slot has a free slot.
        if needed > MAX_MERGE_FACTOR * self.capacity:
            return
        while self.slot_count < needed:
            self._add_slots()
        np.add.at(self.users, physical_slots, np.int32(1))
        self._vacate(slots)
        self.physical[slots] = physical_slots
        self.relocations += bool(self.holds[slots].any())

    def dropping_frees(self, slots: Slots) -> SlotMask:
        """Whether a tree that dropped each would free a physical slot."""
        mask: SlotMask = (self.holds[slots] == 0) & (self.keeps[slots] == 1) & (self.users[self.physical[slots]] == 1)
        return mask

    def writable(self, slots: Slots) -> SlotMask:
        """Whether each, with its physical slot, belongs to one request alone."""
        alone = (self.holds[slots] == 1) & (self.keeps[slots] == 0) & (self.users[self.physical[slots]] == 1)
        mask: SlotMask = alone & (slots >= 0)
        return mask

    def require_writable(self, slots: Slots) -> None:
        if (self.users[self.physical[slots]] > 1).any():
            raise StoreError("a pass would write a physical slot that merged slots share")
        if not self.writable(slots).all():
            raise StoreError("a pass would write a slot that is not its request's alone")

    def validate(self) -> None:
        """Raise unless the free lists hold exactly the slots and physical slots that nothing refers to."""
        referenced = (self.holds != 0) | (self.keeps != 0)
        if not (self._free_slots.is_exactly(~referenced) and self._free_physical.is_exactly(self.users == 0)):
            raise StoreError("a free list and the reference counts disagree")
        if not np.array_equal(np.bincount(self.physical[referenced], minlength=self.capacity), self.users):
            raise StoreError("the counts of the physical slots' users are wrong")

    def _add(self, counts: npt.NDArray[np.int32], slots: Slots) -> None:
        if not self.written[slots].all():
            raise StoreError("a slot would be shared before it is written")
        np.add.at(counts, slots, np.int32(1))

    def _subtract(self, counts: npt.NDArray[np.int32], slots: Slots) -> None:
        np.subtract.at(counts, slots, np.int32(1))
        if (counts[slots] < 0).any():
            np.add.at(counts, slots, np.int32(1))
            raise StoreError("a slot would be released twice")
        freed = distinct(slots[(self.holds[slots] == 0) & (self.keeps[slots] == 0)])
        self.written[freed] = False
        self.prefetch_wasted += self._unmark_prefetched(freed)
        self.generation[freed] += 1
        self._vacate(freed)
        self._free_slots.put(freed)

    def _unmark_prefetched(self, slots: Slots) -> int:
        ended = slots[self.prefetched[slots]]
        self.prefetched[ended] = False
        return len(distinct(ended))

    def _vacate(self, slots: Slots) -> None:
        physical_slots = self.physical[slots]
        np.subtract.at(self.users, physical_slots, np.int32(1))
        self._free_physical.put(distinct(physical_slots[self.users[physical_slots] == 0]))

    def _add_slots(self) -> None:
        self._free_slots.widen(self.capacity)
        for name in _BY_SLOT:
            setattr(self, name, np.pad(getattr(self, name), (0, self.capacity)))


class _FreeList(Generic[IndexT]):
    """A stack of numbers, which start out all free and come out in ascending runs."""

    def __init__(self, count: int, dtype: type[IndexT]) -> None:
        self._items: npt.NDArray[IndexT] = np.empty(0, dtype)
        self.count = 0
        self.widen(count)

    def widen(self, count: int) -> None:
        before = len(self._items)
        self._items = np.pad(self._items, (0, count))
        self.put(np.arange(before, before + count, dtype=self._items.dtype))

    def take(self, count: int) -> npt.NDArray[IndexT]:
        self.count -= count
        return self._items[self.count : self.count + count][::-1].copy()

    def put(self, numbers: npt.NDArray[IndexT]) -> None:
        self._items[self.count : self.count + len(numbers)] = numbers[::-1]
        self.count += len(numbers)

    def is_exactly(self, free: SlotMask) -> bool:
        return np.array_equal(np.sort(self._items[: self.count]), np.flatnonzero(free))
