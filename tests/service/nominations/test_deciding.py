"""Approving, rejecting, publishing by reference, retiring, and undoing each."""

import json

import pytest

from dedup import Vocabulary
from service.nominations import nominator
from service.tenancy.gateway_table import GatewayTable
from tests.dedup.arranging.support import TOOLS, rules, system
from tests.service.nominations.support import THREE

DAY = 86_400


async def nominated(start, **settings):
    site = await start(**settings)
    await site.send_all()
    return site, (await site.nominees())[0]


async def test_nothing_changes_for_a_tenant_until_the_admin_approves(start):
    site, nominee = await nominated(start)
    await site.send_all([f"user{number}" for number in range(12)])
    await site.let_pass(DAY)
    dee = site.tenant("dee")
    assert (await site.opening_of("dee"), (await dee.call("GET", "/v1/chunks"))["data"]) == (None, [])
    await dee.call("GET", "/v1/nominations", 403)
    for action in ("approve", "reject", "undo"):
        await dee.call("POST", f"/v1/nominations/{nominee['id']}/{action}", 403)

    assert await site.decide(nominee, "approve") == {"id": nominee["id"], "status": "approved"}
    chunk, left = await site.opening_of("eve")
    assert (chunk, left < 80) == (nominee["id"], True)
    assert (await dee.call("GET", f"/v1/chunks/{chunk}"))["text"] == nominee["text"]
    assert (await site.nominees(), await site.statuses()) == ([], ["approved"])
    assert await site.audit() == [("nominations", "nominate"), ("admin", "publish"), ("admin", "approve")]
    await site.let_pass(100 * DAY)
    assert await site.statuses() == ["approved"]


async def test_a_rejected_nominee_leaves_no_text_and_stays_away_until_that_is_undone(start, db):
    site, nominee = await nominated(start)
    await site.decide(nominee, "reject")
    assert b"Pilot" not in db.read_bytes()
    await site.send_all(("dee", "eve", "fay"), lambda name: system(name, memory=True))
    assert (await site.decide(nominee, "approve", 409))["code"] == "nominee_decided"
    assert await site.statuses() == ["rejected"]

    assert (await site.decide(nominee, "undo"))["status"] is None
    await site.send("ann")
    assert nominee["id"] in [each["id"] for each in await site.nominees()]


async def test_what_cannot_be_decided_is_refused_with_its_reason(start):
    site, nominee = await nominated(start)
    for wrong in ("f" * 64, "abc", "%C3%A9%00"):
        assert (await site.decide({"id": wrong}, "approve", 404))["code"] == "nominee_not_found"
    assert "nothing to undo" in (await site.decide(nominee, "undo", 409))["message"]
    assert await site.decide(nominee, "approve") == await site.decide(nominee, "approve")
    assert "undo that" in (await site.decide(nominee, "reject", 409))["message"]
    assert "status" in (await site.admin.call("GET", "/v1/nominations?status=soon", 400))["message"]


@pytest.mark.parametrize("order", [("job", "ann", "bob"), ("ann", "bob", "cy", "job")])
async def test_a_nominee_that_a_reference_tenant_has_sent_publishes_itself(start, order):
    site = await start(reference_tenants=["job"])
    await site.send_all(order[:-1])
    assert "published" not in await site.statuses()
    await site.send(order[-1])
    [nominee] = await site.nominees("published")
    assert (await site.opening_of("dee"))[0] == nominee["id"]
    assert await site.audit() == [("nominations", action) for action in ("nominate", "publish", "vouch")]


@pytest.mark.parametrize(
    ("text", "tools"),
    [
        (system("job").replace("Rule 3 of safety", "Rule three of safety"), TOOLS),
        ("\n".join(reversed(system("job").split("\n"))), TOOLS),
        (system("job"), TOOLS[:2]),
    ],
    ids=["a line", "the order", "a tool"],
)
async def test_a_reference_tenant_must_have_sent_all_of_it(start, text, tools):
    site, nominee = await nominated(start, reference_tenants=["job"])
    await site.send("job", text, tools)
    assert nominee["id"] in [each["id"] for each in await site.nominees()]
    assert nominee["id"] not in site.state.vocabulary


async def test_what_looks_sensitive_is_shown_and_waits_for_a_person(start):
    site, key = await start(reference_tenants=["job"]), "sk-" + "a1" * 12
    await site.send_all(("job", *THREE), lambda name: f"Call the API with {key}.\n\n{system(name)}")
    [nominee] = await site.nominees()
    assert [(part["kind"], part["offending"]) for part in nominee["sensitive"]] == [("an access key", key)]
    assert len(site.state.vocabulary) == 0


async def test_a_few_tenants_cannot_publish_many_parts_of_one_reference_prompt(start, monkeypatch):
    monkeypatch.setattr(nominator, "MAX_VOUCHED", 2)
    site, parts = await start(reference_tenants=["job"]), [rules(f"part {number}") for number in range(4)]
    await site.send("job", "\n\n".join(parts), [])
    for part in parts:
        await site.send_all(THREE, lambda _, part=part: part, tools=[])
    assert await site.statuses() == ["pending", "pending", "published", "published"]


async def test_an_idle_opening_is_retired_and_comes_back_by_undo_or_by_traffic(start):
    site = await start(reference_tenants=["job"], retire_seconds=10 * DAY, tenants={"quiet": {"nominate": False}})
    await site.send_all(("job", "ann", "bob"))
    [nominee] = await site.nominees("published")
    for _ in range(3):
        await site.let_pass(9 * DAY)
        await site.send("quiet")
    assert await site.statuses() == ["published"]

    await site.let_pass(12 * DAY)
    assert (await site.statuses(), len(site.state.vocabulary)) == (["retired"], 0)
    assert (await site.audit())[-2:] == [("nominations", "remove"), ("nominations", "retire")]
    await site.send_all(("job", "ann", "bob"))
    assert await site.statuses() == ["published"]

    await site.let_pass(12 * DAY)
    assert (await site.decide(nominee, "undo"))["status"] == "published"
    assert (await site.opening_of("fay"))[0] == nominee["id"]


@pytest.mark.parametrize("how", ["undo", "remove"])
async def test_an_opening_that_the_operator_takes_back_does_not_publish_itself_again(start, how):
    site = await start(reference_tenants=["job"])
    await site.send_all(("job", "ann", "bob"))
    [nominee] = await site.nominees("published")
    await (site.decide(nominee, "undo") if how == "undo" else site.admin.call("DELETE", f"/v1/chunks/{nominee['id']}"))
    await site.send_all(("cy", "dee", "eve"))
    assert (await site.statuses(), await site.opening_of("fay")) == (["rejected"], None)


async def test_the_command_line_has_the_same(start, dedup, db):
    site = await start()
    assert dedup("nominations", "list") == ""
    await site.send_all(THREE, lambda name: f"Write to boss@firm.org \x1b[2J.\n\n{system(name)}")
    [nominee] = await site.nominees()
    short = nominee["id"][:8]
    assert json.loads(dedup("nominations", "list", "--json")) == [nominee]
    assert "an e-mail address" in dedup("nominations", "list")
    shown = dedup("nominations", "show", short)
    assert ("3 tenants" in shown, "Rule 11 of git 1" in shown, "\x1b" in shown) == (True, True, False)
    assert "at least the first 6" in dedup("nominations", "show", short[:4], fails=True)
    assert "no nominee" in dedup("nominations", "approve", "0123456789", fails=True)

    assert "is approved" in dedup("nominations", "approve", short, "--db", db)
    assert nominee["id"] in site.state.vocabulary
    assert "is rejected" in dedup("nominations", "undo", short)
    assert "rejected" in dedup("nominations", "list", "--all")


STORED = {
    "nominee:": '{"version":1,"status":"pending","sketch":"1f:0100000000000000:","min_tenants":2,"tokens":70,'
    '"gained_tokens":60,"unarranged_tokens":5,"found_at":1.0,"changed_at":1.0,"voucher":null}',
    "nominee-text:": '{"version":1,"name":"n","text":"Some text","outline":null,"template":null,"sensitive":[]}',
    "nominee-senders:": '{"version":1,"until":{"a":9e99,"b":9e99}}',
}


@pytest.mark.parametrize(("old", "new", "count"), [("", "", 1), ('"version":1', '"version":2', 0), ("1f:01", "1f:", 0)])
def test_rows_of_version_1_open_and_others_are_passed_over(dedup, db, old, new, count):
    with Vocabulary(db) as vocabulary:
        for prefix, value in STORED.items():
            GatewayTable(vocabulary.database).set(prefix + "a" * 64, value.replace(old, new))
    listed = json.loads(dedup("nominations", "list", "--json"))
    assert [(each["text"], each["tenants"], each["saved_tokens"]) for each in listed] == [("Some text", 2, 60)] * count
