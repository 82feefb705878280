import json
from pathlib import Path

import pytest
import torch

from dedup import Planner, Vocabulary
from tests.gpu.support import engine_of, stock_logits, tiny_model
from tests.service.support import calibrate
from tests.support import ids, text

DOCUMENT = ids(1, 200)
FIRST = [*ids(2, 10), *DOCUMENT, *ids(3, 40)]
BYTES_PER_TOKEN = 2 * 2 * 2 * 16 * 4


@pytest.fixture
def replay(dedup, tiny_folder):
    Vocabulary("dedup.db").publish(text(DOCUMENT))
    calibrate(tiny_folder, "dedup.db.calibration.json")
    rows = [
        {"timestamp": 3, "tenant": "a", "prompt": text(FIRST + ids(4, 20))},
        {"timestamp": 1, "tenant": "a", "prompt": text(FIRST)},
        {"timestamp": 2, "tenant": "b", "messages": [{"role": "system", "content": text(DOCUMENT)}]},
        {"timestamp": 4, "tenant": "b", "prompt": text([7] * 3000)},
    ]
    Path("log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return lambda *options, **how: dedup(
        "replay", "log.jsonl", "--model", tiny_folder, "--dtype", "float32", *options, **how
    )


@pytest.mark.parametrize(
    ("reuse", "computed", "built", "kv_tokens"),
    [("off", 725, 0, 270), ("exact", 250 + 3 + 20, 202, 475), ("blend", 91 + 3 + 20, 412 + 202, 507)],
)
def test_the_report_counts_work_and_memory(replay, reuse, computed, built, kv_tokens):
    report = json.loads(replay("--json", *(["--repair", "0.15"] if reuse == "blend" else ["--reuse", reuse])))
    assert (report["requests"], report["tenants"], report["prompt_tokens"]) == (3, 2, 725)
    assert (report["computed_tokens"], report["built_tokens"]) == (computed, built)
    assert report["kv_bytes"] == kv_tokens * BYTES_PER_TOKEN
    assert 0 < report["first_token_seconds"]["p50"] < report["first_token_seconds"]["total"]
    [skipped] = report["skipped"]
    assert "past the limit of 2,048" in skipped["reason"]


def test_the_summary_has_progress_and_names_what_was_skipped(dedup, replay):
    assert ["computed", "273"] in [line.split()[:2] for line in replay().splitlines()]
    assert "4/4" in dedup.errors
    assert "line 4: prompt is too long" in dedup.errors


def test_a_quality_setting_is_shown_and_is_refused_where_it_could_do_nothing(replay):
    assert "reuse: blend, tolerance 0.5" in replay("--tolerance", "0.5")
    assert "do nothing with --reuse exact" in replay("--tolerance", "0.5", "--reuse", "exact", fails=True)
    assert "tolerance must be above 0" in replay("--tolerance", "0", fails=True)


def test_salts_narrow_the_cache_as_on_the_server(replay):
    rows = [{"tenant": "a", "prompt": text(ids(9, 70)), "prompt_cache_key": key} for key in "xy"]
    Path("log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    narrowed, whole = (json.loads(replay("--json", *flags)) for flags in ([], ["--narrow-by", "none"]))
    assert (narrowed["computed_tokens"], narrowed["narrowing"]["missed_tokens"]) == (140, 64)
    assert whole["computed_tokens"] == 71


def test_a_log_with_nothing_to_replay_is_an_error(replay):
    Path("log.jsonl").write_text("\n")
    assert "no request" in replay(fails=True)


def test_a_comparison_gives_the_divergence_that_the_stock_model_shows(replay):
    model, vocabulary = tiny_model(), Vocabulary("dedup.db")
    inputs = torch.tensor([FIRST], device=model.device)
    settings = {"max_new_tokens": 32, "do_sample": False}
    reply = model.generate(inputs, **settings)[0, len(FIRST) :]
    reference = stock_logits(model, [*FIRST, *reply[:-1]])[-32:].log_softmax(-1)
    cache = engine_of(model, vocabulary, tolerance=1).prefill(FIRST, tenant="a", reuse="blend").cache
    blended = model(torch.cat([inputs[0, -1:], reply[:-1]])[None], past_key_values=cache).logits[0].log_softmax(-1)
    expected = torch.nn.functional.kl_div(blended, reference, reduction="batchmean", log_target=True).item()

    report = json.loads(replay("--compare", "--tolerance", "1", "--json"))
    comparison, quality = report["comparison"], report["comparison"]["quality"]
    assert (report["reuse"], report["computed_tokens"], comparison["blended_requests"]) == ("blend", 84, 2)
    assert comparison["baseline"]["computed_tokens"] == 250 + 205 + 20
    by_line = {worst["line"]: worst["kl"] for worst in quality["worst"]}
    assert by_line[2] == pytest.approx(expected, rel=1e-3)
    assert 0 < quality["kl"]["low"] <= quality["kl"]["mean"] == pytest.approx(sum(by_line.values()) / 2)
    assert f"{quality['kl']['mean']:.3f}" in next(
        line for line in replay("--compare", "--tolerance", "1").splitlines() if "mean KL" in line
    )


def test_a_comparison_finds_nothing_where_nothing_is_approximate(replay):
    comparison = json.loads(replay("--compare", "--json", "--reuse", "exact"))["comparison"]
    assert (comparison["blended_requests"], comparison["quality"]) == (0, None)
    assert json.loads(replay("--compare", "--json", "--repair", "1"))["comparison"]["quality"]["kl"]["high"] < 1e-6


def test_an_encoding_other_than_utf8_is_reported(replay, dedup):
    Path("log.jsonl").write_text(Path("log.jsonl").read_text(), "utf-16")
    assert json.loads(replay("--json"))["encodings"] == [{"file": "log.jsonl", "encoding": "utf-16"}]
    assert "read 'log.jsonl' as utf-16" in dedup.errors


def test_a_comparison_shows_what_arranging_saves_and_changes(replay, tiny_folder, monkeypatch):
    monkeypatch.setattr("dedup.arranging.body.NOTES_START", "8 ")  # The tokenizer knows only numerals.
    monkeypatch.setattr("dedup.arranging.body.NOTES_END", " 9")
    fixed = text(ids(20, 300))
    Planner(Vocabulary("dedup.db"), tiny_folder).publish_opening([{"role": "system", "content": fixed}])
    systems = [f"{text(ids(number, 5))}\n{fixed}" for number in (31, 32)] + [text(ids(33, 80))]
    rows = [
        {"tenant": f"t{number}", "messages": [{"role": "system", "content": system}, {"role": "user", "content": "7"}]}
        for number, system in enumerate(systems)
    ]
    Path("log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    report = json.loads(replay("--compare", "--arrange", "--json"))
    comparison = report["comparison"]
    assert (report["reuse"], report["arranged_requests"], comparison["scored_requests"]) == ("exact", 2, 2)
    assert report["computed_tokens"] < 130 < 700 < comparison["baseline"]["computed_tokens"]
    assert comparison["quality"]["kl"]["low"] > 0
    assert ["arranged", "2"] in [line.split() for line in replay("--arrange").splitlines()]
