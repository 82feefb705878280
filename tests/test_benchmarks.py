"""The benchmarks in miniature. Their counts and arithmetic are checked, and never their times."""

import json
import re
from xml.etree import ElementTree

import pytest
import torch

from benchmarks import reproducibility
from benchmarks.accelerator.__main__ import on_device
from benchmarks.accelerator.scene import SPECK, Scene, random_llama
from benchmarks.blend_quality.rules import following
from benchmarks.blend_quality.summary import all_computed, lines
from benchmarks.blend_quality.trials import Trials, equal_share
from benchmarks.blend_quality.workloads.case import Case, Workload, published
from benchmarks.blend_quality.workloads.passages import word_f1
from benchmarks.chart import draw
from gpu import Engine
from tests.gpu.support import DEVICE, tiny_model
from tests.support import ids, text

DOCUMENTS = [ids(1, 100), ids(2, 100)]
PROMPT = [*ids(3, 100), *DOCUMENTS[0], 7, *DOCUMENTS[1], *ids(4, 32)]


def test_the_gpu_benchmark_runs_whole_and_measures_what_it_says(monkeypatch):
    monkeypatch.setattr(reproducibility, "WORKLOADS", {"decoding": (2, 1, 2)})
    report = "\n".join(on_device(Scene(random_llama(SPECK, DEVICE), 1, (640,), chunks=4, tenants=20)))
    computed = dict(re.findall(r"(hit|moved|cold): .*; (\d+) computed", report))
    assert computed == {"hit": "128", "moved": str(128 + 77 + 32), "cold": "640"}
    assert [float(error) < 0.01 for error in re.findall(r"relative error (\S+)", report)] == [True, True]
    assert re.findall(r"(\d+) fit", report) == ["12", "20"]


@pytest.mark.parametrize("rule", ["EPIC", "CacheBlend"])
def test_a_baseline_recomputes_the_tokens_that_its_paper_names(rule):
    model = tiny_model()
    engine = Engine(model, published(map(text, DOCUMENTS)), kv_tokens=2048)

    def second_layers_values(tenant, share):
        with following(engine, model, rule, share):
            return engine.prefill(PROMPT, tenant=tenant, reuse="blend").cache.layers[1].values[0]

    stale, repaired, true = (second_layers_values(str(share), share) for share in (0, 0.1, 1))
    changed = ((repaired - stale).abs().amax((0, 2)) > 1e-4).nonzero().flatten().tolist()
    furthest = sorted(torch.topk((true - stale).square().sum((0, 2)), 20).indices.tolist())
    assert changed == ([*range(100, 110), *range(201, 211)] if rule == "EPIC" else furthest)


def test_baselines_get_our_work_and_the_chart_shows_them(tmp_path):
    cases = [Case(str(n), str(n), [10 + n, *PROMPT]) for n in range(3)]
    trials = Trials(tiny_model(), Workload(cases, published(map(text, DOCUMENTS)), "same reply"))
    ours = trials.run("ours", 0.03)
    epic, exact = trials.run("EPIC", equal_share(ours)), trials.run("ours", 1e-9)
    assert 0 <= all_computed(epic) - all_computed(ours) <= 3
    assert (ours["isolated"], ours["built"]) == (3 * 334, 200)
    assert all(row["kl"] > 0 for row in ours["rows"])
    assert "KL 0.0000 (0.0000 to 0.0000); top-1 100.0%; same reply 1.0000" in next(lines(exact, ours))

    assert not draw(tmp_path, tmp_path / "chart.svg")
    (tmp_path / "quality-numerals.json").write_text(json.dumps([ours, epic]))
    (tmp_path / "traffic-a-log.json").write_text(json.dumps({"blend": {"seconds": 12.2}}))
    assert draw(tmp_path, tmp_path / "chart.svg")
    assert {"numerals", "ours", "EPIC", "a-log", "12 s"} <= set(
        ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()
    )


@pytest.mark.parametrize(
    ("reply", "score"), [("The Saxon garden.", 1), ("Saxon", 2 / 3), ("a garden of Saxon kings", 2 / 3), ("", 0)]
)
def test_f1_counts_words_as_squad_does(reply, score):
    assert word_f1(reply, "Saxon Garden") == pytest.approx(score)
