"""Spot checks, the tightening that follows from them, and the scale that an engine starts with."""

import pytest
import torch

from dedup import DedupError
from dedup.blend.calibration import store_scale
from gpu.divergence import Divergence, reply_logprobs
from gpu.model.identity import model_fingerprint
from gpu.quality.scoring import SCORED_TOKENS, ScoringJob
from gpu.quality.spot_checks import GRACE_REQUESTS
from tests.gpu.support import SCALE, check_reply, stock_logits, tiny_model, wait_until_idle
from tests.support import ids, text

DOCUMENT = ids(1, 120)
TOO_LOW = 1e-9  # A scale at which nothing is repaired, whatever the tolerance.


@pytest.fixture(autouse=True)
def chunk(vocabulary):
    return vocabulary.publish(text(DOCUMENT))


def prompt(number):
    return [*ids(10 + number, 40), *DOCUMENT, *ids(2, 32)]


def blend(engine, number, tenant="a", max_tokens=2):
    return engine.generate(prompt(number), tenant=tenant, reuse="blend", max_tokens=max_tokens)


def test_a_check_measures_what_the_stock_model_shows_and_changes_no_reply(model, new_engine):
    plain, checked = new_engine(), new_engine(spot_checks=1)
    reply = blend(checked, 0, max_tokens=20)
    assert reply == blend(plain, 0, max_tokens=20)
    scored = reply.tokens[:SCORED_TOKENS]
    full = stock_logits(model, prompt(0) + scored[:-1])[-SCORED_TOKENS:].log_softmax(-1)
    blended = reply_logprobs(model, plain.prefill(prompt(0), tenant="a", reuse="blend"), scored)
    wait_until_idle(checked)
    assert checked.spot_checks()["a"][:2] == (1, pytest.approx(Divergence.between(full, blended).kl, rel=1e-2))
    assert checked.tenant_tokens() == plain.tenant_tokens()


def test_the_share_is_of_each_tenants_own_blended_requests(new_engine):
    engine = new_engine(spot_checks=1 / 3, tolerance=1)
    for number in range(7):
        blend(engine, number)
        engine.generate(ids(number, 20), tenant="a", reuse="blend", max_tokens=1)
        if number < 2:
            blend(engine, number, "b")
    wait_until_idle(engine)
    assert {tenant: each.checks for tenant, each in engine.spot_checks().items()} == {"a": 2, "b": 0}


def test_a_tenant_that_measures_too_far_ends_up_exact_until_it_is_forgotten_and_no_other_does(model, new_engine):
    engine = new_engine(spot_checks=1, scale=TOO_LOW, tolerance=0.001)
    replies = [blend(engine, number) for number in range(3 * (GRACE_REQUESTS + 1) + 1)]
    assert [bool(reply.usage.moved_tokens) for reply in replies] == [True] * (len(replies) - 1) + [False]
    check_reply(model, prompt(len(replies) - 1), replies[-1])
    assert not blend(engine, 0).usage.moved_tokens
    assert engine.spot_checks()["a"].tolerance == 0
    assert blend(engine, 0, "b").usage.moved_tokens
    engine.forget("a")
    assert blend(engine, 0).usage.moved_tokens
    wait_until_idle(engine)


def test_which_request_is_tightened_does_not_depend_on_how_long_the_checks_take(new_engine, monkeypatch):
    finish = ScoringJob._finish

    def replies(idle_passes):
        def slowly(job, computed):
            yield from [None] * idle_passes
            return (yield from finish(job, computed))

        monkeypatch.setattr(ScoringJob, "_finish", slowly)
        engine, seen = new_engine(spot_checks=1, scale=TOO_LOW, tolerance=0.001), []
        for number in range(11):
            seen.append(blend(engine, number))
            if not idle_passes:
                wait_until_idle(engine)
        wait_until_idle(engine)
        return seen

    assert replies(0) == replies(200)


def test_erasing_a_tenant_ends_its_checks(new_engine, monkeypatch):
    engine = new_engine(spot_checks=1)
    monkeypatch.setattr(ScoringJob, "_finish", lambda *_: iter(lambda: None, "never"))
    blend(engine, 0)
    engine.forget("a")
    wait_until_idle(engine)
    assert (engine.spot_checks(), engine.tenant_tokens()) == ({}, {})


@pytest.mark.parametrize("settings", [{"spot_checks": 2}, {"spot_checks": True}, {"spot_checks": 0.1, "repair": 0.1}])
def test_bad_spot_checks_are_refused(new_engine, settings):
    with pytest.raises(DedupError, match="spot_checks"):
        new_engine(**settings)


def test_a_model_is_cautious_until_a_file_has_its_fingerprint(model, new_engine, tmp_path):
    store_scale(file := tmp_path / "calibration.json", model_fingerprint(model), SCALE)
    other = tiny_model(initializer_range=0.14)
    calibrated, cautious = (new_engine(each, scale=None, calibration=file) for each in (model, other))
    assert (calibrated.is_calibrated, cautious.is_calibrated) == (True, False)
    assert blend(calibrated, 0) == blend(new_engine(), 0)
    assert blend(calibrated, 1, "b").usage.moved_tokens > 3 * blend(cautious, 1).usage.moved_tokens
    assert model_fingerprint(tiny_model().to(torch.bfloat16)) == model_fingerprint(model)
    with pytest.raises(DedupError, match="can't read"):
        new_engine(calibration=tmp_path / "missing.json")
