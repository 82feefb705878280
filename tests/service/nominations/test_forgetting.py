"""Erasure and retention cover sightings and nominees, on one server, across its workers and across sidecars."""

import asyncio
import functools

import pytest

from service.sharing.tables import accounts_were_sent
from tests.dedup.arranging.support import chat, system
from tests.service.nominations.support import THREE, Site
from tests.service.processes.conftest import family
from tests.service.processes.support import eventually
from tests.service.sharing.conftest import server

__all__ = ["family", "server"]


async def counts(site):
    return [nominee["tenants"] for nominee in await site.nominees()]


async def test_an_erased_tenant_no_longer_counts_towards_a_nominee(start):
    site = await start()
    await site.send_all(THREE[:2])
    await site.tenant("ann").call("DELETE", "/v1/data")
    await site.send("cy")
    assert await counts(site) == []
    await site.send("ann")
    assert await counts(site) == [3]


async def test_a_nominee_that_too_few_are_left_to_have_sent_is_gone_without_a_trace(start, db):
    site = await start()
    await site.send_all((*THREE, "dee"))
    [nominee] = await site.nominees()
    await site.tenant("ann").call("DELETE", "/v1/data")
    assert await counts(site) == [3]
    await site.admin.call("DELETE", "/v1/data?tenant=bob")
    assert await site.nominees("all") == []
    await site.decide(nominee, "approve", 404)
    assert [trace for trace in (b"Pilot", nominee["id"].encode()) if trace in db.read_bytes()] == []


async def test_a_tenant_counts_only_for_its_retention_time(start, db):
    site = await start(tenants={"ann": {"retention_seconds": 1000}})
    await site.send_all()
    await site.let_pass(990)
    assert await counts(site) == [3]
    await site.let_pass(20)
    assert (await counts(site), b"Pilot" in db.read_bytes()) == ([], False)
    assert {each.tenant for each in site.state.nominating.nominator._sightings} == {"bob", "cy"}


async def test_nominees_outlast_a_restart(start):
    site = await start()
    await site.send_all()
    before = await site.nominees()
    await site.scene.client.close()
    site = await start()
    assert await site.nominees() == before
    await site.send("dee")
    assert await counts(site) == [4]


async def test_sidecars_add_their_counts_and_share_decisions_and_erasures(start, server, tmp_path):
    first = await start(shared_state=server.url)
    for name in (*THREE, "dee"):
        first.tenant(name)
    await eventually(lambda: asyncio.to_thread(accounts_were_sent, first.state.vocabulary.database), True)
    second = await start(shared_state=server.url, db=tmp_path / "second.db")
    for site, name in ((first, "ann"), (second, "ann"), (second, "bob")):
        await site.send(name, tools=[])
        assert await site.nominees() == []
    assert b"Pilot" not in server.everything()

    await first.send("cy", tools=[])
    await eventually(lambda: counts(second), [3])
    await second.send("dee", tools=[])
    await eventually(lambda: counts(first), [4])

    for site, name in ((first, "bob"), (second, "cy")):
        await site.tenant(name).call("DELETE", "/v1/data")
    for site in (first, second):
        await eventually(lambda site=site: counts(site), [])
    await eventually(functools.partial(_has, server, b"Pilot"), False)
    assert [name for name in (*THREE, "dee") if await _has(server, f'["{name}","'.encode())] == ["ann", "dee"]

    await second.send("bob", tools=[])
    await eventually(lambda: counts(first), [3])
    await first.decide((await first.nominees())[0], "approve")
    await eventually(second.statuses, ["approved"])
    for site in (first, second):
        await site.scene.client.close()


async def test_what_was_seen_in_an_outage_counts_once_the_shared_state_is_back(start, server, tmp_path):
    first = await start(shared_state=server.url)
    for name in THREE:
        first.tenant(name)
    await eventually(lambda: asyncio.to_thread(accounts_were_sent, first.state.vocabulary.database), True)
    second = await start(shared_state=server.url, db=tmp_path / "second.db")
    with server.away():
        await first.send_all(THREE[:2])
        assert await first.nominees() == []
    await eventually(functools.partial(_has, server, b'["bob","'), True)
    await second.send("cy")
    assert await counts(second) == [3]
    for site in (first, second):
        await site.scene.client.close()


@pytest.mark.slow
async def test_the_workers_of_a_gateway_count_together(family, add_tenant, words, tmp_path):
    words.save_pretrained(tmp_path / "tokenizer")
    keys = {name: add_tenant(name) for name in THREE}
    site = Site(await family(settings=f'tokenizer = "{tmp_path / "tokenizer"}"\n[defaults]\nnominate = true'), keys.get)
    await site.send_all()
    assert await counts(site) == [3]
    await site.tenant("cy").call("DELETE", "/v1/data")
    assert await counts(site) == []
    await site.tenant("cy").call("POST", "/v1/plan", **chat(system("cy")))
    assert await counts(site) == [3]


async def _has(server, data):
    return data in server.everything()
