"""The rules of `blend` that the engine follows, and that the analysis of a log must count with."""

from dedup.errors import DedupError, is_number

TAIL = 32  # The last tokens of a prompt that newly moves others: always computed, and the most that a probe runs.
MIN_MOVE = 32  # What is left of a match after clipping must be this long to be worth a span.
MIN_MOVED = 3 * TAIL  # Fewer newly moved tokens in all don't pay for a probe and their repairs.
DEFAULT_TOLERANCE = 0.02  # In nats of KL divergence for each token of the reply.
TYPICAL_REPAIR = 0.3  # The share of moved tokens assumed repaired, in estimates that have no model to probe.


def probe_length(moved: int) -> int:
    """How many of the prompt's last tokens the probe runs: at most a twentieth of what `exact` would compute.

    For a short passage, a longer probe does less good than the repairs that it would displace.
    """
    return min((moved + TAIL) // 20, TAIL)


def require_tolerance(tolerance: float) -> None:
    if isinstance(tolerance, bool) or not is_number(tolerance) or not 0 < tolerance <= 1:
        raise DedupError(f"tolerance must be above 0 and at most 1, not {tolerance!r}")
