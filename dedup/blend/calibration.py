"""The scale from blend's estimate to a model's measured KL divergence: fitting it, and the file that keeps it."""

import json
import math
import os
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dedup.errors import DedupError, is_number
from dedup.files import read_text

FORMAT, VERSION = "token-dedup-calibration", 1
ESTIMATOR = 2  # Rises with any change to the estimate or to the leads, after which a stored scale means nothing.
SHIPPED = Path(__file__).with_name("calibrations.json")
CAUTIOUS_SCALE = 4.0  # For a model without a calibration.
_MOST_CHARACTERS = 2**22


class Measurement(NamedTuple):
    """One blended request's KL divergence from a full prefill, beside its estimate at a scale of 1."""

    kind: str  # Requests that are alike. The tolerance should hold for each kind on its own.
    unscaled_kl: float
    measured_kl: float


def fit_scale(measurements: Sequence[Measurement]) -> float | None:
    """The least scale at which no kind's mean is underestimated, or None if no request was left with any error.

    Each kind's ratio of measured to estimated KL is raised by its standard error, so a small sample errs safely.
    """
    kinds = defaultdict(list)
    for measurement in measurements:
        if measurement.unscaled_kl > 0:
            kinds[measurement.kind].append(measurement)
    return max(map(_upper_ratio, kinds.values()), default=0) or None


def find_scale(fingerprint: str, path: str | os.PathLike[str] | None = None) -> float | None:
    """The model's scale in the operator's file, or else among those that ship with the project."""
    for file in (SHIPPED,) if path is None else (Path(path), SHIPPED):
        entry = read_calibrations(file).get(fingerprint)
        if entry and entry.get("estimator") == ESTIMATOR:
            return float(entry["scale"])
    return None


def read_calibrations(path: Path) -> dict[str, dict[str, Any]]:
    """A file's entries, by the model's fingerprint."""
    try:
        document = json.loads(read_text(path, _MOST_CHARACTERS, quiet=True))
    except (json.JSONDecodeError, RecursionError) as error:
        raise DedupError(f"{path} is not a calibration file: {error}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise DedupError(f"{path} is not a calibration file: `dedup calibrate` writes one")
    if (version := document.get("version")) != VERSION:
        raise DedupError(f"{path} has format version {version!r:.20}, and this release reads {VERSION}")
    models = document.get("models")
    if not isinstance(models, dict) or not all(isinstance(entry, dict) for entry in models.values()):
        raise DedupError(f"{path} is damaged: `models` must hold an object for each fingerprint")
    for fingerprint, entry in models.items():
        scale = entry.get("scale")
        if isinstance(scale, bool) or not is_number(scale) or not 0 < scale < 1e30:
            raise DedupError(
                f"{path} is damaged: the scale of {fingerprint:.12} is {scale!r:.20}, not a number above 0"
            )
    return models


def store_scale(path: Path, fingerprint: str, scale: float, **about: object) -> None:
    """Add or replace one model's entry. `about` is for the people who read the file."""
    models = read_calibrations(path) if path.exists() else {}
    models[fingerprint] = {"scale": scale, "estimator": ESTIMATOR, **about}
    text = json.dumps({"format": FORMAT, "version": VERSION, "models": models}, indent=1) + "\n"
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # A server that starts never reads half a file.
            (unfinished := Path(folder, path.name)).write_text(text, encoding="utf-8")
            unfinished.replace(path)
    except OSError as error:
        raise DedupError(f"can't write {path}: {error.strerror}") from error


def _upper_ratio(alike: Sequence[Measurement]) -> float:
    count, estimated = len(alike), sum(each.unscaled_kl for each in alike)
    ratio = sum(each.measured_kl for each in alike) / estimated
    if count == 1:
        return 2 * ratio
    residuals = sum((each.measured_kl - ratio * each.unscaled_kl) ** 2 for each in alike)
    return ratio + math.sqrt(residuals * count / (count - 1)) / estimated
