"""Draws the manual's charts from the results of `traffic` and `blend_quality`."""

import json
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from benchmarks.blend_quality.summary import all_computed, interval
from dedup.blend.rules import DEFAULT_TOLERANCE

OURS = "#0b6e4f"
SYSTEMS = {"llama.cpp": "#b9bec4", "isolated prefix cache": "#6b7480", "blend": OURS}
RULES = {"ours": (OURS, "o"), "EPIC": ("#d98e04", "s"), "CacheBlend": ("#8e44ad", "^")}


def draw(results: Path, folder: Path) -> list[Path]:
    """Draw one chart for each kind of result that is there, and return the files."""
    charts = []
    for paint, kind in PARTS:
        if found := _read(results, kind):
            with rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9, "font.family": "sans-serif"}):
                figure = Figure(figsize=(10, 2.9), layout="constrained")
                paint(figure, found)
                for axes in figure.axes:
                    axes.spines[["top", "right"]].set_visible(False)
                charts.append(folder / f"{kind}.svg")
                figure.savefig(charts[-1], metadata={"Date": None})
    return charts


def _read(results: Path, kind: str) -> dict[str, Any]:
    paths = sorted(results.glob(f"{kind}-*.json"))
    return {path.stem.removeprefix(f"{kind}-"): json.loads(path.read_text()) for path in paths}


def _times(figure: Figure, logs: dict[str, Any]) -> None:
    figure.suptitle(
        "Prefill time on slices of four logs, on a CPU, builds included (lower is better)", fontweight="bold"
    )
    for axes, (log, totals) in zip(
        figure.subplots(1, len(logs), sharey=True, squeeze=False).flat, logs.items(), strict=True
    ):
        names = [name for name in SYSTEMS if name in totals]
        bars = axes.barh(names, [totals[name]["seconds"] for name in names], color=[SYSTEMS[name] for name in names])
        axes.bar_label(bars, fmt="{:.0f} s", padding=2)
        axes.set(title=log, xticks=[])
        axes.margins(x=0.25)


def _quality(figure: Figure, workloads: dict[str, Any]) -> None:
    figure.suptitle(
        "Divergence from a full prefill, with 95% intervals (lower and to the left is better)", fontweight="bold"
    )
    figure.supxlabel("all tokens computed, as a share of an isolated prefix cache's", fontsize=9)
    panels = figure.subplots(1, len(workloads), sharey=True, squeeze=False)[0]
    for axes, (name, trials) in zip(panels, workloads.items(), strict=True):
        for rule, (colour, marker) in RULES.items():
            points = sorted((all_computed(t) / t["isolated"], *interval(t, "kl")) for t in trials if t["rule"] == rule)
            if points:
                shares, means, lows, highs = zip(*points, strict=True)
                axes.vlines(shares, lows, highs, color=colour, linewidth=1)
                axes.plot(shares, means, color=colour, marker=marker, markersize=5, label=rule)
        axes.axhline(DEFAULT_TOLERANCE, color="#6b7480", linewidth=0.8, linestyle=":")
        axes.set(title=name, xlim=(0.3, 1), yscale="log")
        axes.xaxis.set_major_formatter("{x:.0%}")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
    panels[0].set_ylabel("mean KL, nats")
    drawn = {line.get_label(): line for axes in panels for line in axes.get_legend_handles_labels()[0]}
    figure.legend(handles=list(drawn.values()), loc="outside right center", frameon=False)


PARTS = ((_times, "traffic"), (_quality, "quality"))
