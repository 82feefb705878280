"""Turns the rows of trials into the figures that are reported."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpu.divergence import mean_with_interval

TURNS = ((0, 1), (1, 3), (3, 6), (6, 10**6))

Trial = dict[str, Any]


def all_computed(trial: Trial) -> int:
    return sum(row["computed"] for row in trial["rows"]) + trial["built"]


def interval(trial: Trial, field: str) -> tuple[float, float, float]:
    return mean_with_interval([row[field] for row in trial["rows"]], [row["group"] for row in trial["rows"]])


def lines(trial: Trial, ours: Trial) -> Iterator[str]:
    rows, computed = trial["rows"], all_computed(trial)
    line = (
        f"{trial['rule']} at {trial['setting']:.3g}, {len(rows)} prompts: {computed:,} tokens, "
        f"{trial['isolated'] / computed:.2f}x fewer ({trial['isolated'] / (computed - trial['built']):.2f}x without "
        f"builds); KL {_spelled(interval(trial, 'kl'))}; top-1 {interval(trial, 'agreement')[0]:.1%}"
    )
    if trial["task"]:
        line += (
            f"; {trial['task']} {_spelled(interval(trial, 'score'))}, against {interval(trial, 'full_score')[0]:.3f}"
        )
    yield line
    if trial["rule"] == "ours":
        within = np.mean([row["kl"] <= 3 * trial["setting"] for row in rows])
        dearest = max(row["computed"] / (row["literal"] + row["moved"]) for row in rows)
        yield (
            f"    estimated KL {interval(trial, 'estimated_kl')[0]:.4f}; {within:.0%} within 3x the tolerance; "
            f"at worst {dearest:.2f}x the tokens of computing all that it could have moved"
        )
    if trial is not ours:
        excess = [row["kl"] - own["kl"] for row, own in zip(rows, ours["rows"], strict=True)]
        yield f"    KL above ours, paired: {_spelled(mean_with_interval(excess, [row['group'] for row in rows]))}"
    elif any(row["turn"] for row in rows):
        by_turn = {low + 1: [row["kl"] for row in rows if low <= row["turn"] < high] for low, high in TURNS}
        yield "    KL by turn: " + ", ".join(f"from {turn}: {np.mean(kl):.3f}" for turn, kl in by_turn.items() if kl)


def _spelled(figures: tuple[float, float, float]) -> str:
    return "{:.4f} ({:.4f} to {:.4f})".format(*figures)
