"""The trial passes only on a hit that was shared, and leaves nothing in the vocabulary."""

import pytest
from aiohttp import web

from dedup import Vocabulary
from service.tenancy.modes import Modes
from tests.service.doctor.support import OPENING, WHOLE, MockConnector, publish
from tests.service.gateway.mock import COMPLETIONS
from tests.support import ids, text

POLICIES = [{}, {"narrow_by": []}, {"reuse": ["exact"], "narrow_by": ["metadata.user_id"]}]


@pytest.mark.parametrize("policy", POLICIES, ids=str)
async def test_the_admins_own_cache_never_passes_for_a_shared_hit(doctor, gateway, db, policy):
    publish(db)
    scene = await gateway(MockConnector(db, lends=False), defaults=policy)
    assert [await scene.admin.hits(COMPLETIONS, text(OPENING)) for _ in range(2)] == [0, WHOLE]
    for _ in range(2):  # Nor does the cache of an earlier trial.
        visit = await doctor(scene)
        assert (visit.code, visit.statuses) == (3, "ok ok ok ok ok ok failed")
    scene.mock.lends, before = True, db.read_bytes()
    assert ((await doctor(scene)).code, db.read_bytes()) == (0, before)


async def test_a_policy_that_allows_no_new_salt_is_undecided_until_its_remedy_is_applied(doctor, gateway, db):
    publish(db)
    policy = {"reuse": ["exact"], "narrow_by": []}
    visit = await doctor(await gateway(MockConnector(db), defaults=policy))
    assert (visit.code, visit.steps["trial"]["status"]) == (4, "skipped")
    assert 'narrow_by = ["cache_salt"] under [tenants.admin]' in visit.remedies("trial")[0]
    mended = await gateway(MockConnector(db), defaults=policy, tenants={"admin": {"narrow_by": ["cache_salt"]}})
    assert (await doctor(mended)).code == 0


@pytest.mark.filterwarnings("ignore:.*has no account")
@pytest.mark.parametrize(("mode", "name"), [("shadow", "admin"), ("bypass", "local")])
async def test_a_rollout_is_undecided_until_its_remedy_is_applied(doctor, serve, start_mock, dedup, db, mode, name):
    publish(db)
    key = dedup("tenant", "add", "--admin").strip() if name == "admin" else "ignored-by-a-server-without-keys"
    with Vocabulary(db) as vocabulary:
        Modes(vocabulary).set(None, mode, "test")
    client = await serve(backends=[(await start_mock(MockConnector(db))).url])
    visit = await doctor(client, key=key)
    assert (visit.code, visit.statuses) == (4, "ok ok ok ok ok ok skipped")
    dedup(*visit.remedies("trial")[0].split("`")[1].split()[1:])
    visit = await doctor(client, key=key)
    assert (visit.code, f"default mode is {mode}" in visit.steps["trial"]["notes"][0]) == (0, True)


@pytest.mark.parametrize("opening", [True, False])
async def test_a_chunk_past_the_context_is_tried_in_part(doctor, gateway, db, opening):
    publish(db, ids(1, 5000), opening=opening)
    visit = await doctor(await gateway(MockConnector(db)))
    assert (visit.code, "a new salt got 2,4" in visit.steps["trial"]["summary"]) == (0, True)


async def test_a_groups_chunk_is_no_new_tenants(doctor, gateway, db):
    publish(db, scope="group:legal")
    visit = await doctor(await gateway(MockConnector(db)))
    assert (visit.code, "No chunk is public" in visit.out) == (4, True)


async def test_an_engines_error_is_not_quoted(doctor, gateway, db):
    async def refuse_with_the_prompt(request, body):
        if isinstance(body["prompt"], list):
            return web.json_response(scene.mock.reply(request.path, body)[0])
        return web.json_response({"error": {"message": body["prompt"], "code": body["prompt"]}}, status=400)

    publish(db)
    scene = await gateway(MockConnector(db))
    scene.mock.script = refuse_with_the_prompt
    visit = await doctor(scene)
    assert (visit.code, visit.steps["trial"]["problems"][0]["message"]) == (3, "The request for tiny got 400")


@pytest.mark.parametrize("opening", [True, False])
async def test_an_embedded_server_without_keys(doctor, serve, make_engine, db, opening):
    client = await serve(make_engine())
    assert (await doctor(client)).statuses == "ok ok n/a n/a n/a failed skipped"
    publish(db, opening=opening)
    before, visit = db.read_bytes(), await doctor(client)
    assert (visit.code, visit.statuses) == (0, "ok ok n/a n/a n/a ok ok"), visit.out
    assert db.read_bytes() == before


@pytest.mark.parametrize("policy", [{"narrow_by": []}, {"reuse": ["off"]}], ids=str)
async def test_an_embedded_server_whose_policy_rules_the_trial_out(doctor, serve, make_engine, db, policy):
    publish(db)
    visit = await doctor(await serve(make_engine(), defaults=policy))
    assert (visit.code, "under [tenants.local]" in visit.remedies("trial")[0]) == (4, True)
