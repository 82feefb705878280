"""Fitting the scale of blend's estimate, its file, and how spot checks tighten a tenant."""

import json

import numpy as np
import pytest

from dedup import DedupError
from dedup.blend import calibration
from dedup.blend.calibration import SHIPPED, Measurement, find_scale, fit_scale, read_calibrations, store_scale
from dedup.blend.tightening import WINDOW, Tightening

VERSION_1 = {"format": "token-dedup-calibration", "version": 1, "models": {"abc": {"scale": 0.5, "estimator": 2}}}


def measurements(kind, ratio, count):
    random = np.random.default_rng(count)
    return [Measurement(kind, x, ratio * x * random.exponential()) for x in random.uniform(0.1, 1, count)]


def test_the_hardest_kind_sets_the_scale_however_rare_it_is():
    assert fit_scale(measurements("easy", 0.1, 2000)) == pytest.approx(0.1, rel=0.1)
    assert fit_scale(measurements("easy", 0.1, 2000) + measurements("hard", 3, 200)) == pytest.approx(3, rel=0.25)


def test_a_small_or_scattered_sample_gets_a_higher_scale():
    steady, scattered = ([Measurement("", 1, kl) for kl in kls] for kls in ((2, 2), (1, 3)))
    assert (fit_scale(steady), fit_scale(scattered), fit_scale(steady[:1])) == (2, 3, 4)
    assert 2 < fit_scale(scattered * 50) < 2.2
    assert fit_scale([Measurement("", 0, 0)]) is fit_scale([]) is None


def test_a_file_keeps_one_scale_for_each_model(tmp_path):
    file = tmp_path / "calibration.json"
    for fingerprint, scale in (("a", 1.5), ("b", 2.5), ("a", 3.5)):
        store_scale(file, fingerprint, scale, model="a name")
    assert [find_scale(fingerprint, file) for fingerprint in "abc"] == [3.5, 2.5, None]
    assert list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_format_version_1_opens_until_the_estimate_changes(tmp_path, monkeypatch, encoding):
    (file := tmp_path / "calibration.json").write_text(json.dumps(VERSION_1), encoding)
    assert find_scale("abc", file) == 0.5
    monkeypatch.setattr(calibration, "ESTIMATOR", 3)
    assert find_scale("abc", file) is None


def test_the_shipped_scales_are_current_and_yield_to_the_operators(tmp_path):
    shipped = read_calibrations(SHIPPED)
    assert shipped
    assert all(find_scale(fingerprint) == entry["scale"] for fingerprint, entry in shipped.items())
    store_scale(file := tmp_path / "calibration.json", first := next(iter(shipped)), 77.0)
    assert find_scale(first, file) == 77


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{", "not a calibration file"),
        ("[]", "not a calibration file"),
        (json.dumps(VERSION_1 | {"version": 2}), "format version 2"),
        (json.dumps(VERSION_1 | {"models": {"abc": 1}}), "damaged"),
        *((json.dumps(VERSION_1).replace("0.5", bad), "not a number above 0") for bad in ("0", "NaN", '"1"', "true")),
    ],
)
def test_a_bad_file_is_refused_and_is_not_overwritten(tmp_path, content, cause):
    (file := tmp_path / "calibration.json").write_text(content)
    with pytest.raises(DedupError, match=cause):
        store_scale(file, "abc", 1.0)
    assert file.read_text() == content


def after(*kls):
    tightening = Tightening(0.016)
    for kl in kls:
        tightening.add(kl, tightening.tolerance)
    return tightening


@pytest.mark.parametrize(
    ("kls", "tolerance"),
    [
        ([0.04], 0.016),
        ([0.05], 0.004),
        ([0.017] * 3, 0.004),
        ([0.015] * 50, 0.016),
        ([0.05, *[0.005] * 50], 0.004),
        ([0.05, *[0.003] * WINDOW], 0.016),
        ([0.05] * 3, 0),
    ],
)
def test_the_tolerance_follows_the_measured_mean(kls, tolerance):
    assert after(*kls).tolerance == tolerance


def test_a_request_that_was_served_before_a_step_causes_no_second_one():
    (tightening := after(1)).add(1, served_within=0.016)
    assert tightening.tolerance == 0.004
