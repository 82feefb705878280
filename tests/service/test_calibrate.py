"""`dedup calibrate`, and what a server shows of blend's error."""

import json
from itertools import islice
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from corpora import calibration as shipped
from dedup import Planner, Vocabulary
from dedup.blend.rules import MIN_MOVED
from service.commands.calibrate import HELD_OUT_EVERY
from tests.gpu.support import tiny_model, wait_until_idle
from tests.service.http.support import User
from tests.support import ids, text

DOCUMENT = ids(1, 150)


def prompt(number):
    return [*ids(10 + number, 30), *DOCUMENT, *ids(100 + number, 32)]


@pytest.fixture
def log():
    def write(tenants):
        rows = [{"tenant": tenant, "prompt": text(prompt(number))} for number, tenant in enumerate(tenants)]
        Path("log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return "log.jsonl"

    return write


def test_the_fitted_scale_holds_on_held_out_tenants_and_replay_then_uses_it(dedup, tiny_folder, log):
    Vocabulary("dedup.db").publish(text(DOCUMENT))
    flags = log(map(str, range(24))), "--model", tiny_folder, "--dtype", "float32", "--tolerance", 0.1, "--json"
    cautious = json.loads(dedup("replay", *flags, "--limit", 3))
    assert "no calibration" in dedup.errors
    report = json.loads(dedup("calibrate", *flags))
    assert "fitted on 16 requests is often several times too low: give a longer log" in dedup.errors
    [held_out] = report["held_out"].values()
    assert (report["fitted_requests"], held_out["requests"], held_out["blended_requests"]) == (16, 8, 8)
    assert 0.1 / 3 < held_out["measured_kl"] <= 0.1
    stored = Path(report["file"]).read_text()
    assert json.loads(stored)["models"][report["fingerprint"]]["scale"] == report["scale"]
    assert json.loads(dedup("replay", *flags, "--limit", 3))["moved_tokens"] > cautious["moved_tokens"]
    assert "no calibration" not in dedup.errors


def test_a_log_in_which_nothing_is_moved_stores_nothing(dedup, tiny_folder, log):
    assert "blend moved nothing" in dedup("calibrate", log("abc"), "--model", tiny_folder, fails=True)
    assert "give a log" in dedup("calibrate", "--model", tiny_folder, fails=True)
    assert not Path("dedup.db.calibration.json").exists()


def test_a_file_that_could_not_be_written_is_refused_before_the_model_is_loaded(dedup):
    Path("notes.json").write_text("{}")
    assert "not a calibration file" in dedup("calibrate", "--model", "none", "--out", "notes.json", fails=True)
    assert "does not exist" in dedup("calibrate", "--model", "none", "--out", "no/file.json", fails=True)


def test_a_bad_calibration_is_refused_before_the_model_is_loaded(dedup, log):
    Path("cut.json").write_text('{"format": "token-')
    Path("model").mkdir()
    for command in (["serve", "--port", 0], ["replay", log("a")]):
        assert "not a calibration file" in dedup(*command, "--model", "model", "--calibration", "cut.json", fails=True)


async def test_a_tolerance_without_blend_is_named_as_ignored(serve, make_engine):
    user = User(await serve(make_engine()))
    for reuse, ignored in (("exact", ["tolerance"]), ("blend", None)):
        reply = await user.call("POST", "/v1/completions", prompt=[7], max_tokens=1, reuse=reuse, tolerance=0.01)
        assert reply["dedup"].get("ignored") == ignored


@pytest.mark.slow
def test_without_a_log_it_reports_on_each_kind_of_shipped_prompt(dedup, smol):
    tiny_model(vocab_size=49152).save_pretrained("model")
    AutoTokenizer.from_pretrained(smol).save_pretrained("model")
    shown = dedup("calibrate", "--model", "model", "--limit", 12, "--tolerance", 1)
    assert all(kind in shown for kind in ("references to private text", "passages", "tools", "Stored in"))


def test_every_shipped_prompt_has_enough_to_move(smol):
    (vocabulary := Vocabulary()).publish_many(shipped.published_texts())
    planner = Planner(vocabulary, smol, history_tokens=0)
    for each in islice(shipped.prompts(), 12):
        segments = planner.plan(each.message, tenant="a").segments
        assert sum(segment.stop - segment.start for segment in segments if segment.chunk) > MIN_MOVED


def test_every_shipped_notice_is_both_fitted_on_and_held_out():
    prompts = list(islice(shipped.prompts(), 18))
    starts = [{each.reply_start for each in prompts[first::HELD_OUT_EVERY]} for first in range(HELD_OUT_EVERY)]
    assert starts == [{each.reply_start for each in prompts}] * HELD_OUT_EVERY


async def test_the_measured_error_reaches_the_metrics_and_the_admin_page(serve, make_engine):
    client = await serve(engine := make_engine(spot_checks=1), spot_checks=1)
    user = User(client)
    await user.publish(text(DOCUMENT), scope="public")
    await user.call("POST", "/v1/completions", prompt=prompt(0), max_tokens=2, reuse="blend")
    wait_until_idle(engine)
    [(tenant, measured)] = engine.spot_checks().items()
    metrics = await (await client.get("/metrics")).text()
    assert f'dedup_blend_measured_kl_sum{{tenant="{tenant}"}} {measured.total_kl}' in metrics
    assert "dedup_blend_calibrated 0.0" in metrics
    blend = (await user.call("GET", "/admin/stats"))["blend"]
    assert blend["scale"] == engine.blend_scale
    [shown] = blend["tenants"]
    assert shown == {"name": tenant, "checks": 1, "measured_kl": measured.total_kl, "tolerance": 0.02}
