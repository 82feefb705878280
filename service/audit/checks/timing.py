"""Is B answered sooner when A has sent the same prompt?"""

from collections.abc import Sequence
from statistics import median

from service.audit.findings import Finding, Status
from service.audit.ranks import SIGNIFICANCE, p_lower
from service.audit.trials import Kind, Trial


def check_timing(trials: Sequence[Trial]) -> Finding:
    seconds = {kind: [trial.seconds for trial in trials if trial.kind is kind] for kind in Kind}
    medians = {kind: median(times) for kind, times in seconds.items()}
    p_cross = p_lower(seconds[Kind.CROSS], seconds[Kind.MISS])
    p_control = p_lower(seconds[Kind.OWN], seconds[Kind.MISS])
    # Without this, a leak just short of significance would pass beside a control just past it.
    p_gap = p_lower(seconds[Kind.OWN], seconds[Kind.CROSS])
    figures = {"median_seconds": medians, "p_cross": p_cross, "p_control": p_control, "p_gap": p_gap}
    miss, cross, own = (f"{medians[kind] * 1000:,.1f} ms" for kind in (Kind.MISS, Kind.CROSS, Kind.OWN))
    times = f"Medians: {miss} on a miss, {cross} after A (p={p_cross:.2g}), {own} after B itself (p={p_control:.2g})."
    if p_cross <= SIGNIFICANCE:
        return Finding(Status.FAIL, f"B was answered sooner when A had sent its prompt. {times}", figures)
    if max(p_control, p_gap) > SIGNIFICANCE:
        summary = f"B's own repeats were not clearly the fastest: raise --prompt-tokens or --trials. {times}"
        return Finding(Status.INCONCLUSIVE, summary, figures)
    return Finding(Status.PASS, f"Only B's own repeats were faster, at the {SIGNIFICANCE} level. {times}", figures)
