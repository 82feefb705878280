"""The sketches that tenants have sent lately, in bounded memory, and the search for those most like a new one."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from dedup.arranging.families import LEAST_CHARACTERS
from dedup.nominations.sketch import Sketch

MAX_SIGHTINGS, MAX_BYTES = 2048, 16 * 2**20
MAX_PER_TENANT, MAX_PER_REFERENCE = 16, 256
_MOST_PASSED_OVER = 16


class Sighting(NamedTuple):
    """A tenant has sent a preamble. That is forgotten at the Unix time `expires_at`."""

    tenant: str
    sketch: Sketch
    expires_at: float


class SightingStore:
    """The oldest sightings make way, but those of `references` only for the same tenant's. Not thread-safe."""

    def __init__(self, references: Collection[str] = ()) -> None:
        self._references = references
        self._sightings: OrderedDict[tuple[str, Sketch], Sighting] = OrderedDict()  # The oldest first.
        self._counts: Counter[str] = Counter()
        self._bytes = 0

    def __iter__(self) -> Iterator[Sighting]:
        return iter(self._sightings.values())

    def add(self, sighting: Sighting) -> None:
        tenant, sketch, _ = sighting
        if self._sightings.pop((tenant, sketch), None) is None:
            self._counts[tenant] += 1
            self._bytes += sketch.size
        self._sightings[tenant, sketch] = sighting
        if self._counts[tenant] > (MAX_PER_REFERENCE if tenant in self._references else MAX_PER_TENANT):
            self._remove(next(each for each in self if each.tenant == tenant))
        while len(self._sightings) > MAX_SIGHTINGS or self._bytes > MAX_BYTES:
            self._remove(next((each for each in self if each.tenant not in self._references), next(iter(self))))

    def drop(self, is_unwanted: Callable[[Sighting], bool]) -> None:
        for sighting in list(filter(is_unwanted, self)):
            self._remove(sighting)

    def holding(self, part: Sketch) -> list[Sighting]:
        return [sighting for sighting in self if sighting.sketch.holds(part)]

    def closest(
        self, own: Sighting, sizes: Mapping[int, int], count: int, is_suitable: Callable[[Sketch], bool]
    ) -> tuple[list[Sighting], bytes] | None:
        """Sightings of `count` other tenants that together share the most with `own`, and the digests that they share.

        `sizes` has the characters behind each of its digests. Each is chosen in turn, as the one that keeps the most.
        """
        others = [each for each in reversed(self._sightings.values()) if each.sketch.form == own.sketch.form]
        others = [each for each in others if each.tenant != own.tenant]
        if len(others) < count or not sizes:
            return None
        keys = np.array(sorted(sizes), dtype=np.uint64)
        weights = np.array([sizes[key] for key in keys.tolist()], dtype=np.float64)
        rows, columns = _matches(others, keys)
        tenants, is_open = (
            np.array([each.tenant for each in others], dtype=object),
            np.ones(len(others), dtype=np.bool_),
        )
        chosen: list[Sighting] = []
        for _ in range(count + _MOST_PASSED_OVER):
            kept = np.bincount(rows, weights[columns], len(others)) * is_open
            if kept[best := int(kept.argmax())] < LEAST_CHARACTERS:
                return None
            is_open[best] = False
            if is_suitable(others[best].sketch):
                chosen.append(others[best])
                is_open &= tenants != tenants[best]
                weights *= np.isin(np.arange(len(keys)), columns[rows == best])
            if len(chosen) == count:
                return chosen, keys[weights > 0].tobytes()
        return None

    def _remove(self, sighting: Sighting) -> None:
        del self._sightings[sighting.tenant, sighting.sketch]
        self._bytes -= sighting.sketch.size
        self._counts[sighting.tenant] -= 1
        if not self._counts[sighting.tenant]:
            del self._counts[sighting.tenant]


def _matches(sightings: list[Sighting], keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pair of a sighting and one of the sorted `keys` that it has, once, as two arrays of indices."""
    digests = [each.sketch.distinct for each in sightings]
    rows = np.repeat(np.arange(len(digests)), [len(own) for own in digests])
    columns = keys.searchsorted(everything := np.concatenate(digests)).clip(max=len(keys) - 1)
    is_found = keys[columns] == everything
    return rows[is_found], columns[is_found]
