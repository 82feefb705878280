"""Sums for each minute of the last day, for the admin page's chart."""

from collections import deque
from collections.abc import Sequence
from operator import add

_MINUTES = 24 * 60
_LEAST_BARS, _BARS = 12, 48
_BAR_MINUTES = (1, 2, 5, 10, 15, 30)


class Timeline:
    """Rows of `width` counts, by minute."""

    def __init__(self, width: int, started_at: float) -> None:
        self._zeros, self._first = (0,) * width, int(started_at // 60)
        self._minutes: deque[tuple[int, Sequence[int]]] = deque(maxlen=_MINUTES)

    def add(self, counts: Sequence[int], now: float) -> None:
        minute = int(now // 60)
        before = self._minutes.pop()[1] if self._minutes and self._minutes[-1][0] == minute else self._zeros
        self._minutes.append((minute, tuple(map(add, before, counts))))

    def bars(self, now: float) -> list[tuple[int, Sequence[int]]]:
        """Equal periods up to now, each as its Unix time and its sums. They reach back to the start, or for a day."""
        last = int(now // 60)
        step = next((n for n in _BAR_MINUTES if last // n - self._first // n < _BARS), _BAR_MINUTES[-1])
        count = min(max(last // step - self._first // step + 1, _LEAST_BARS), _BARS)
        sums = dict.fromkeys(range(last // step - count + 1, last // step + 1), self._zeros)
        for minute, counts in self._minutes:
            if (bar := minute // step) in sums:
                sums[bar] = tuple(map(add, sums[bar], counts))
        return [(bar * step * 60, counts) for bar, counts in sums.items()]
