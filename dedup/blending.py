"""The rules of `blend` that the engine follows, and that the analysis of a log must count with."""

TAIL = 32  # The last tokens of a prompt that newly moves others: always computed, and the probe's queries.
MIN_MOVE = 32  # What is left of a match after clipping must be this long to be worth a span.
DEFAULT_REPAIR = 0.15
