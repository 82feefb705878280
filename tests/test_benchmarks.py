"""The benchmarks in miniature. Their counts and arithmetic are checked, and never their times."""

import json
import re
import sys
import time
from xml.etree import ElementTree

import pytest
import torch

from benchmarks import decoding, reproducibility
from benchmarks.accelerator import accuracy, check
from benchmarks.accelerator.__main__ import PARTS
from benchmarks.accelerator.scene import SPECK, Scene, random_llama
from benchmarks.blend_quality.ablations import ABLATIONS, ablated
from benchmarks.blend_quality.rules import policy_of
from benchmarks.blend_quality.summary import all_computed, lines
from benchmarks.blend_quality.trials import Trials, equal_share
from benchmarks.blend_quality.workloads.case import Case, Workload, published
from benchmarks.blend_quality.workloads.passages import word_f1
from benchmarks.chart import draw
from benchmarks.open_engine import OpenEngine
from benchmarks.stress import __main__ as stress
from benchmarks.stress import phases
from benchmarks.stress.server import serving
from gpu import Engine
from tests.gpu.support import DEVICE, tiny_model, with_scale
from tests.released.scenario import write_model
from tests.support import ids, text

DOCUMENTS = [ids(1, 100), ids(2, 100)]
PROMPT = [*ids(3, 100), *DOCUMENTS[0], 7, *DOCUMENTS[1], *ids(4, 32)]


@pytest.mark.slow
def test_the_gpu_benchmark_runs_whole_and_measures_what_it_says(monkeypatch):
    monkeypatch.setattr(reproducibility, "WORKLOADS", {"decoding": (2, 1, 2)})
    scene = Scene(random_llama(SPECK, DEVICE), 1, (640,), chunks=4, tenants=20, steps=3)
    report = "\n".join(line for part in PARTS.values() for line in part(scene))
    assert tuple(PARTS) == check.BENCHMARKS
    assert "cold and warm are bit-identical" in report
    assert re.findall(r"(\d+) tokens in 3 steps", report) == ["60"] * 3 + ["3"] * 3 + ["60"] * 3
    computed = dict(re.findall(r"(hit|moved|cold): .*; (\d+) computed", report))
    assert computed == {"hit": "128", "moved": str(128 + 77 + 27), "cold": "640"}
    assert [float(error) < 0.01 for error in re.findall(r"relative error (\S+)", report)] == [True, True]
    assert re.findall(r"(\d+) fit", report) == ["12", "20"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
async def test_the_stress_benchmark_reports_each_senders_answers_and_the_quiet_tenants_replies(tmp_path):
    names = ["ref_chain", "gzip_of_objects", "publish_among_many", "slow_readers", "exclusive_lock"]
    with serving(str(write_model(tmp_path)), [phases.words(80, "idle")]) as server:
        results = {result.name: result async for result in stress.measure(server, names, seconds=0)}
        assert server.pool_bytes() == 8192 * 2 * 2 * 2 * 8 * 4  # Keys and values, layers, heads, their size, float32.
    assert list(results) == ["ordinary", *names]
    for result in results.values():
        assert not result.failed
        assert len(result.gaps) == result.unchanged * (stress.REPLY_TOKENS - 1) > 0
    assert ["$refs" in answer for answer in results["ref_chain"].answers] == [True]
    assert results["gzip_of_objects"].answers == {"400 body_too_complex": 12}
    assert results["slow_readers"].answers.keys() == {"200", "429 too_many_bytes"}
    assert results["slow_readers"].peak_bytes > results["ordinary"].peak_bytes + 2**26
    assert results["exclusive_lock"].answers == {"200": 2}


def test_the_decoding_benchmark_times_decode_steps_and_no_prefill(monkeypatch):
    engine, passes = Engine(tiny_model(), kv_tokens=2048), []
    run = engine._core.runner.run
    monkeypatch.setattr(engine._core.runner, "run", lambda batch: passes.append(batch.tokens.length) or run(batch))
    monkeypatch.setattr(decoding.time, "perf_counter", lambda: float(len(passes)))
    assert decoding.ours(engine, DOCUMENTS) == 1
    assert passes == [100, 100, *[2] * (decoding.STEPS + 1)]


def test_the_gpu_benchmark_fails_on_wrong_logits(monkeypatch):
    monkeypatch.setattr(accuracy, "Engine", lambda _, **settings: Engine(tiny_model(vocab_size=4096), **settings))
    with pytest.raises(AssertionError, match="logits are wrong"):
        list(accuracy.logits_beside_stock(Scene(random_llama(SPECK, DEVICE)), 20))


def test_gpu_check_runs_every_test_file_that_can_use_a_gpu():
    files = {check.ROOT / word for word in check.pytest_command() if word.endswith(".py")}
    assert {path.name for path in set((check.ROOT / "tests/gpu").rglob("test_*.py")) ^ files} == {
        "test_kernel_builds.py"
    }


def test_gpu_check_fails_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["check"])
    with pytest.raises(SystemExit, match="gpu-check needs a GPU"):
        check.main()


def test_gpu_check_goes_on_after_a_failure_keeps_figures_and_lists_what_did_not_fit(monkeypatch, tmp_path):
    def report(seconds, **scripts):
        with (tmp_path / "out").open("w") as file:
            commands = {name: ["sh", "-c", script] for name, script in scripts.items()}
            passed = check.Report(file, {}, time.monotonic() + seconds).run(commands, "not measured")
        return passed, (tmp_path / "out").read_text().splitlines()

    assert report(500, a="echo 1 ms") == (True, ["1 ms"])
    assert report(500, a="echo 1 ms; exit 1", b="echo 2 ms") == (False, ["1 ms", "2 ms", "a: not measured (it failed)"])
    monkeypatch.setattr(check, "GRACE_SECONDS", 0.1)
    late = ["a: not measured (its time ran out)", "b: not measured (no time was left)"]
    assert report(0.5, a="trap '' INT; sleep 9999 & sleep 9999", b="echo 2 ms") == (False, late)


@pytest.mark.parametrize("rule", ["EPIC", "CacheBlend"])
def test_a_baseline_recomputes_the_tokens_that_its_paper_names(rule):
    model = tiny_model()
    engine = OpenEngine(model, published(map(text, DOCUMENTS)), kv_tokens=2048)

    def second_layers_values(tenant, share):
        engine.core.use_repair_policy(policy_of(model, rule, share))
        return engine.prefill(PROMPT, tenant=tenant, reuse="blend").cache.layers[1].values[0]

    stale, repaired, true = (second_layers_values(str(share), share) for share in (0, 0.1, 1))
    changed = ((repaired - stale).abs().amax((0, 2)) > 1e-4).nonzero().flatten().tolist()
    furthest = sorted(torch.topk((true - stale).square().sum((0, 2)), 20).indices.tolist())
    assert changed == ([*range(100, 110), *range(201, 211)] if rule == "EPIC" else furthest)


def test_a_prompt_that_a_tenant_sent_earlier_is_reused_and_not_counted():
    edit = Case("a", "a", [*ids(3, 50), 7, *PROMPT], earlier=[*ids(3, 50), 8, *PROMPT])
    trial = Trials(tiny_model(), Workload([edit], published([])), kv_tokens=2048).run("ours", 1)
    assert (trial["isolated"], [(row["literal"], row["moved"]) for row in trial["rows"]]) == (334, [(33, 301)])


def test_each_ablation_changes_the_result_and_is_undone():
    long, own, other = ids(5, 300), ids(6, 100), ids(7, 100)
    pieces = [token for start in (0, 50) for token in (*DOCUMENTS[0][start : start + 50], 9)]
    cases = [
        Case("a", "a", [7, *own, *ids(8, 9), *other, *ids(4, 200)], earlier=[8, *own, *other]),
        Case("b", "b", [7, *long[100:150], 8, *long, *ids(4, 32)]),
        Case("c", "c", [7, *DOCUMENTS[0], *ids(4, 32)], earlier=[*pieces, *DOCUMENTS[0]]),
    ]

    def run():
        vocabulary = published(map(text, [long, DOCUMENTS[0]]))
        return Trials(tiny_model(), Workload(cases, vocabulary), kv_tokens=4096).run("ours", 1)

    ours = run()
    for ablation in ABLATIONS:
        with ablated(ablation):
            assert run() != ours, ablation
    assert run() == ours


def test_baselines_get_our_work_and_the_chart_shows_them(tmp_path):
    cases = [Case(str(n), str(n), [10 + n, *PROMPT]) for n in range(3)]
    trials = Trials(tiny_model(), Workload(cases, published(map(text, DOCUMENTS)), "same reply"))
    with_scale(trials.engine)
    ours = trials.run("ours", 0.03)
    epic, exact = trials.run("EPIC", equal_share(ours)), trials.run("ours", 1e-9)
    assert 0 <= all_computed(epic) - all_computed(ours) <= 3
    assert (ours["isolated"], ours["built"]) == (3 * 334, trials.engine.stats().built_tokens)
    assert all(row["kl"] > 0 for row in ours["rows"])
    assert "KL 0.0000 (0.0000 to 0.0000); top-1 100.0%; same reply 1.0000" in next(lines(exact, ours))

    assert not draw(tmp_path, tmp_path)
    (tmp_path / "quality-numerals.json").write_text(json.dumps([ours, epic]))
    (tmp_path / "traffic-a-log.json").write_text(json.dumps({"blend": {"seconds": 12.2}}))
    traffic, quality = (set(ElementTree.parse(chart).getroot().itertext()) for chart in draw(tmp_path, tmp_path))
    assert {"a-log", "12 s"} <= traffic
    assert {"numerals", "ours", "EPIC"} <= quality


def test_a_second_run_takes_references_and_builds_from_the_cache_and_reports_the_same(tmp_path):
    workload = Workload([Case(str(n), str(n), [10 + n, *PROMPT]) for n in range(2)], published(map(text, DOCUMENTS)))
    results, computed = [], []
    for _ in range(2):
        trials = Trials(tiny_model(), workload, tmp_path, kv_tokens=2048)
        with with_scale(trials.engine) as engine:
            assert trials.references
            computed.append(engine.stats().peak_tokens)
            results.append(trials.run("ours", 0.03))
            computed.append(engine.stats().built_tokens)
    assert results[0] == results[1]
    assert [bool(count) for count in computed] == [True, True, False, False]


@pytest.mark.parametrize(
    ("reply", "score"), [("The Saxon garden.", 1), ("Saxon", 2 / 3), ("a garden of Saxon kings", 2 / 3), ("", 0)]
)
def test_f1_counts_words_as_squad_does(reply, score):
    assert word_f1(reply, "Saxon Garden") == pytest.approx(score)
