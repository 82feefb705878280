"""The doctor finds the step at which a gateway's path breaks, and gives the server's remedy."""

import asyncio
from unittest.mock import patch

import pytest

from dedup import Vocabulary
from service.doctor.facts import read_facts
from service.http.problems import REMEDIES
from tests.service.doctor.support import OPENING, WHOLE, MockConnector, publish
from tests.service.gateway.mock import Mock, writing
from tests.service.gateway.mock_sglang import MockSglang
from tests.service.http.support import until
from tests.support import ids, text


async def test_all_is_well_on_several_replicas_and_models(doctor, gateway, db):
    chunk = publish(db)
    scene = await gateway(MockConnector(db, models=("tiny", "other")), MockConnector(db))
    visit = await doctor(scene, as_json=False)
    hit = f"a new salt got {WHOLE} of 150 prompt tokens from the chunk {chunk[:12]}"
    lines = [" ".join(line.split()) for line in visit.out.splitlines()[1:]]
    assert lines[:6] == [
        "ok backend 2 of 2 replicas up, with 2 models",
        "ok isolation 2 replicas keeping salts apart",
        "ok connector it answers on 2 replicas",
        "ok template the gateway and vLLM render a chat into the same tokens",
        "ok openings 1 chunk warm on 2 replicas",
        "ok trial a new salt got a hit on 2 of 2 models",
    ]
    assert (set(lines[6:]), visit.code) == ({f"Note: tiny: {hit}", f"Note: other: {hit}", "", "All is well."}, 0)


@pytest.mark.parametrize(
    ("options", "statuses", "step", "kind"),
    [
        ({"system_marker": 6}, "ok ok ok ok failed ok ok", "template", "template_differs"),
        ({"outcome": "full"}, "ok ok ok ok ok failed failed", "openings", "chunks_no_room"),
        ({"outcome": "unpublished"}, "ok ok ok failed ok skipped skipped", "connector", "warm_up_failed"),
    ],
)
async def test_a_connectors_trouble_fails_its_step(doctor, gateway, db, options, statuses, step, kind):
    publish(db)
    visit = await doctor(await gateway(MockConnector(db, **options)))
    assert (visit.code, visit.statuses, visit.remedies(step)) == (3, statuses, [REMEDIES[kind]])


async def test_vllm_without_the_connector_fails_unless_that_is_meant(doctor, gateway, db):
    publish(db)
    visit = await doctor(scene := await gateway(Mock()))
    assert (visit.code, visit.statuses) == (3, "ok ok ok failed skipped skipped skipped")
    assert visit.remedies("connector") == [REMEDIES["no_connector"]]
    visit = await doctor(scene, "--no-connector")
    assert (visit.code, visit.statuses) == (0, "ok ok ok n/a n/a n/a n/a")


async def test_sglang_needs_no_connector(doctor, gateway):
    visit = await doctor(await gateway(MockSglang()))
    assert (visit.code, visit.statuses) == (0, "ok ok ok n/a n/a n/a n/a")


@pytest.mark.parametrize("mock", [lambda: MockSglang(reports=False), lambda: Mock(engine="other")])
async def test_a_backend_that_is_not_isolated_fails_before_the_connector(doctor, gateway, db, mock):
    publish(db)
    visit = await doctor(await gateway(mock()))
    assert (visit.code, visit.statuses) == (3, "ok ok failed skipped skipped skipped skipped")
    assert visit.remedies("isolation") == [REMEDIES["not_isolated"]]
    assert "The probe saw" in visit.out


async def test_the_rest_is_checked_while_any_replica_is_up(doctor, gateway, db):
    publish(db)
    scene = await gateway(MockConnector(db), MockConnector(db))
    for mock, rest in zip(scene.mocks, ("ok", "skipped"), strict=True):
        mock.health = 503
        await scene.check()
        visit = await doctor(scene)
        assert (visit.code, visit.statuses.split()) == (3, ["ok", "failed", *[rest] * 5])
    assert (await doctor(scene, as_json=False)).out.count(REMEDIES["backend_down"]) == 1


async def test_without_a_tokenizer_the_connector_cannot_be_seen(doctor, gateway, db, monkeypatch):
    publish(db)
    monkeypatch.setattr("tests.service.conftest.numerals", lambda: None)
    visit = await doctor(await gateway(MockConnector(db)))
    assert visit.statuses == "ok ok ok skipped failed skipped skipped"
    assert visit.remedies("template") == [REMEDIES["no_tokenizer"]]


@pytest.mark.filterwarnings("ignore::dedup.ShortChunkWarning")
async def test_it_follows_an_operator_who_publishes(doctor, gateway, db):
    visit = await doctor(scene := await gateway(MockConnector(db)))
    assert visit.statuses == "ok ok ok skipped skipped failed skipped"
    assert visit.remedies("openings") == [REMEDIES["nothing_published"]]
    with Vocabulary(db) as vocabulary, vocabulary.transaction():
        for tokens in (ids(5, 20), OPENING):
            vocabulary.publish(text(tokens), opening=True)
    visit = await doctor(scene)
    assert (visit.statuses, visit.remedies("openings")) == ("ok ok ok ok ok failed ok", [REMEDIES["chunks_too_short"]])


async def test_a_warm_up_that_outlasts_the_wait_is_undecided(doctor, gateway, db):
    scene, release = await gateway(MockConnector(db)), asyncio.Event()
    scene.mock.script = lambda *_: release.wait()
    publish(db)
    visit = await doctor(scene, "--wait", 0)
    release.set()
    assert (visit.code, visit.statuses) == (4, "ok ok ok skipped skipped skipped skipped")
    assert "--wait" in visit.remedies("connector")[0]


async def test_it_waits_for_the_probe_of_a_replica_that_started_after_the_gateway(doctor, gateway, db, caplog):
    publish(db)
    late, release = MockConnector(db), asyncio.Event()
    late.health = 503
    scene = await gateway(late)
    assert "/health" in (await doctor(scene, as_json=False)).out

    async def held_back(request, body):
        await release.wait()
        late.script = None
        return await late._generate(request)

    late.health, late.script = 200, held_back
    checking = asyncio.create_task(scene.check())
    await until(lambda: late.seen)
    visit = await doctor(scene, "--wait", 0, as_json=False)
    assert (visit.code, "is being probed" in visit.out, "/health" in visit.out) == (3, True, False)

    with patch("service.doctor.runner.read_facts", wraps=read_facts) as read:
        examining = asyncio.create_task(doctor(scene))
        await until(lambda: read.call_count > 1)
        release.set()
        visit = await examining
    await checking
    assert (visit.code, visit.statuses) == (0, "ok ok ok ok ok ok ok")
    assert f"{late.url} is up" in caplog.messages


async def test_a_probe_that_keeps_failing_is_the_problem_and_is_not_waited_for(doctor, gateway, caplog):
    scene = await gateway()
    scene.mock.restart()
    scene.mock.script = writing([b"{"], then_break=True)
    for _ in range(3):
        await scene.check()
    assert sum("is being probed" in message for message in caplog.messages) == 1
    visit = await doctor(scene, as_json=False)
    assert (visit.code, "it breaks its connections" in visit.out, visit.errors) == (3, True, "")
