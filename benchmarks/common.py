"""Timing and reporting for the benchmarks. Each prints its figures beside a baseline from the same run."""

import json
import lzma
import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from dedup.licences import find_licences

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def medians(cases: Mapping[str, Callable[[int], object]], rounds: int) -> dict[str, float]:
    """Seconds for each case, given the round's number. Cases take turns, so that drift hits all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in cases}
    for number in range(rounds + 1):
        for name, case in cases.items():
            started = time.perf_counter()
            case(number)
            seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}  # The first round warms up.


def hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if "model name" in line), platform.machine())
    return f"{name}, {os.cpu_count()} cores, Python {platform.python_version()}"


def longest_licence() -> str:
    licences = find_licences()
    return licences.get("GPL-3") or max(licences.values(), key=len)


def read_rows(path: Path) -> list[dict[str, Any]]:
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]
