"""From a log, through `dedup analyze` and `dedup vocab import`, to what `/v1/plan` tells each tenant."""

import json
import shutil
from pathlib import Path

import pytest

from dedup import Planner, Vocabulary
from service.cli import main
from service.http.state import STATE
from tests.dedup.prediction.support import ask, prompt, traffic
from tests.service.http.support import User, until
from tests.support import ids, numerals, text

PRIVATE = ids(40, 100)


@pytest.fixture(scope="module")
def imported(tmp_path_factory, tiny_folder):
    folder = tmp_path_factory.mktemp("analysis")
    rows = (json.dumps({"tenant": tenant, "prompt": text(tokens)}) for tenant, tokens in traffic())
    (folder / "log.jsonl").write_text("\n".join(rows))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dedup.corpus.analysis.find_licences", dict)
        patch.chdir(folder)
        assert main(["analyze", "log.jsonl", "--tokenizer", tiny_folder, "--out", "."]) == 0
        assert main(["vocab", "import", "candidates.jsonl", "--all"]) == 0
    return folder / "dedup.db"


@pytest.fixture
def db(imported, tmp_path):
    return Path(shutil.copy(imported, tmp_path))


@pytest.fixture
def users(serve, add_tenant):
    async def start(**policy):
        client = await serve(defaults=policy)
        return [User(client, add_tenant(name)) for name in ("acme", "globex", "admin")]

    return start


async def predicted(user, tokens, when="next", **fields):
    return [p["chunk"] for p in (await user.plan(tokens, **fields))["predictions"] if p["when"] == when]


async def test_a_plan_predicts_what_the_log_showed_as_the_library_does(users, db):
    acme, _, _ = await users()
    a, b, e = await acme.matched(prompt("ABE"))
    assert await predicted(acme, prompt("A", 1), "together") == [b]
    assert (await predicted(acme, prompt("A", 1)))[0] == e
    assert set((await predicted(acme, prompt("a", 2), "together"))[:2]) == {a, b}
    with Vocabulary(db) as vocabulary:
        expected = ask(Planner(vocabulary, numerals()), prompt("A", 1)).to_dict()
    assert expected.items() <= (await acme.plan(prompt("A", 1))).items()


def test_the_command_names_what_it_predicts(dedup, db, tiny_folder):
    Path("prompt.txt").write_text(text(prompt("A")))
    command = "plan", "prompt.txt", "--tokenizer", tiny_folder
    first = json.loads(dedup(*command, "--json"))["predictions"][0]
    row = next(line for line in dedup(*command).splitlines() if "in the next request" in line)
    assert row.split()[-2:] == [first["chunk"][:12], "pairs"]
    assert f"{first['probability']:.0%}" in row


async def test_one_tenants_traffic_changes_its_own_predictions_and_not_a_byte_of_anothers(users):
    acme, globex, admin = await users(profile=True)
    probes = [prompt("A"), prompt("cD"), PRIVATE]
    before = [await globex.plan(tokens) for tokens in probes]
    await admin.call("DELETE", "/v1/data?tenant=globex")
    private = (await acme.publish(text(PRIVATE)))["id"]
    for tokens in [prompt("A"), PRIVATE] * 5:
        await acme.plan(tokens)
    assert (await predicted(acme, prompt("A")))[0] == private
    assert [await globex.plan(tokens) for tokens in probes] == before
    assert private not in json.dumps(before)


async def test_a_groups_chunk_is_predicted_only_while_the_tenant_is_a_member(users, db):
    acme, globex, _ = await users(profile=True)
    with Vocabulary(db) as vocabulary:
        chunk = vocabulary.publish(text(PRIVATE), scope="group:legal")
        vocabulary.add_member("legal", "acme")
        assert [chunk in await predicted(user, PRIVATE) for user in (acme, globex)] == [True, False]
        vocabulary.remove_member("legal", "acme")
    assert chunk not in await predicted(acme, PRIVATE)


@pytest.mark.parametrize(
    ("policy", "fields", "learns"),
    [
        ({}, {}, False),
        ({"profile": True}, {}, True),
        ({"profile": True}, {"user": "one"}, False),
        ({"profile": True, "retention_seconds": 0}, {}, False),
    ],
)
async def test_a_profile_is_opt_in_and_erased_with_its_tenant(users, policy, fields, learns):
    acme, globex, _ = await users(**policy)
    newcomer = await globex.plan(prompt("A"))
    for name in "AD" * 5:
        await acme.plan(prompt(name), **fields)
    assert (await acme.plan(prompt("A")) != newcomer) == learns
    await acme.call("DELETE", "/v1/data")
    assert await acme.plan(prompt("A")) == newcomer


async def test_a_profile_ends_with_the_retention_time(users):
    acme, _, _ = await users(profile=True, retention_seconds=3600)
    first, state = await acme.plan(prompt("E")), acme.client.app[STATE]
    assert first["predictions"][0]["source"] == "profile"
    state.retention._expire("acme", 3600)
    await until(lambda: not state.retention._dropping)
    assert await acme.plan(prompt("E")) == first != await acme.plan(prompt("E"))
