"""How one tenant's spot checks tighten its tolerance."""

WINDOW = 8  # The checks that are judged together.
_LEAST_EVIDENCE = 3  # Fewer checks count as this many, so one alone must be three times past the tolerance.
_STEP = 4
_EXACT_FROM = 3  # Steps.


class Tightening:
    """The share of the tolerance that a tenant's requests may use. It follows from the checks' results, in order.

    A mean past the tolerance takes it a step down, and a full window that would pass a step further up takes it back.
    After the last step nothing is blended, and so nothing is checked.
    """

    def __init__(self, tolerance: float) -> None:
        self._tolerance, self._steps = tolerance, 0
        self._recent: list[float] = []  # Since the last step.

    @property
    def tolerance(self) -> float:
        """0 for a tenant that is served `exact`."""
        return 0.0 if self._steps >= _EXACT_FROM else self._tolerance / _STEP**self._steps

    def add(self, measured_kl: float, served_within: float) -> None:
        """A check of a request that was served before the last step says nothing of the present tolerance."""
        if served_within > self.tolerance:
            return
        self._recent = recent = [*self._recent, measured_kl][-WINDOW:]
        mean = sum(recent) / max(len(recent), _LEAST_EVIDENCE)
        if mean > self._tolerance:
            self._steps, self._recent = self._steps + 1, []
        elif self._steps and len(recent) == WINDOW and mean * _STEP <= self._tolerance:
            self._steps, self._recent = self._steps - 1, []
