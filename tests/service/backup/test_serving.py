"""Backups and restores beside a gateway that is serving and writing."""

import asyncio
from contextlib import asynccontextmanager
from itertools import count

import aiohttp
import pytest
import redis

from tests.service.backup.support import kept_beside, rows
from tests.service.gateway.mock import COMPLETIONS, Mock
from tests.service.gateway.support import Tenant
from tests.service.http.support import running, until
from tests.service.sharing.support import sync
from tests.support import ids, text

PROMPT = text(ids(9, 40))


async def salt_of(tenant, mock):
    await tenant.ask(COMPLETIONS, PROMPT)
    return [seen.body["cache_salt"] for seen in mock.seen if seen.body.get("prompt") == PROMPT][-1]


@asynccontextmanager
async def traffic(reader, writer):
    """Requests and publications, of which none may fail. Yields the IDs that were published, in order."""
    published, is_over = [], False

    async def ask():
        while not is_over:
            await reader.ask(COMPLETIONS, PROMPT)

    async def publish():
        for number in count():
            published.append((await writer.publish(f"{number} {text(ids(3, 100))}", scope="tenant:bolt"))["id"])
            if is_over:
                return

    async with asyncio.TaskGroup() as group:
        for work in (ask, ask, publish):
            group.create_task(work())
        yield published
        is_over = True


@pytest.mark.slow
async def test_a_busy_gateway_is_backed_up_restored_and_moved_to_an_empty_folder(
    dedup, db, filled, start_mock, serve, tmp_path
):
    mock = await start_mock(Mock())

    def chunks_of_bolt(path):
        return {chunk for (chunk,) in rows(path, "SELECT id FROM chunks WHERE scope = 'tenant:bolt'")}

    async def after_more_writes(*arguments):
        goal = len(published) + 3
        await until(lambda: len(published) >= goal)
        await asyncio.to_thread(dedup, *arguments)

    process = await asyncio.to_thread((server := running("--backend", mock.url, "--db", db)).__enter__)
    try:
        async with aiohttp.ClientSession(process.url) as session:
            acme, admin = Tenant(session, filled["acme"]), Tenant(session, filled["admin"])
            salt = await salt_of(acme, mock)
            async with traffic(acme, admin) as published:
                for number in range(4):
                    await after_more_writes("backup", f"{number}.db")
                    await after_more_writes("restore", f"{number}.db")
            assert await salt_of(acme, mock) == salt
            listed = await admin.call("GET", "/v1/chunks?scope=tenant:bolt")
    finally:
        server.__exit__(None, None, None)
    first = chunks_of_bolt("0.db")
    assert first == set(published[: len(first)])
    assert {chunk["id"] for chunk in listed["data"]} == chunks_of_bolt(db)
    assert set().union(*map(chunks_of_bolt, [db, *kept_beside(db)])) == set(published)
    assert rows(db, "PRAGMA integrity_check") == [("ok",)]

    (moved := tmp_path / "empty" / "dedup.db").parent.mkdir()
    dedup("restore", "3.db", "--db", moved)
    client = await serve(db=moved, backends=[mock.url])
    assert await salt_of(Tenant(client, filled["acme"]), mock) == salt
    assert (await Tenant(client, filled["admin"]).call("GET", "/admin/modes"))["tenants"] == {"bolt": "shadow"}


async def test_a_running_gateway_gets_back_what_the_restore_names(dedup, gateway, accounts):
    scene = await gateway()
    own, salt = (await scene.a.publish(text(ids(2, 100))))["id"], await salt_of(scene.a, scene.mock)
    dedup("backup", "backup.db")
    await scene.a.call("DELETE", "/v1/data")
    accounts.revoke("b", "test")
    assert await salt_of(scene.a, scene.mock) != salt
    await scene.b.ask(COMPLETIONS, PROMPT, 401)
    last_seen = (await scene.admin.call("GET", "/v1/audit"))["data"][-1]["id"]

    said = dedup("restore", "backup.db")
    assert "the erased tenant a, with 1 chunk and its earlier salt: `DELETE /v1/data?tenant=a`" in said
    assert "`dedup tenant revoke b`" in said
    assert await salt_of(scene.a, scene.mock) == salt
    assert [chunk["id"] for chunk in (await scene.a.call("GET", "/v1/chunks"))["data"]] == [own]
    await scene.b.ask(COMPLETIONS, PROMPT)
    [entry] = (await scene.admin.call("GET", f"/v1/audit?after={last_seen}"))["data"]
    assert (entry["action"], entry["subject"]) == ("restore", "backup.db")


async def test_a_running_gateway_recovers_from_a_damaged_file(dedup, db, gateway):
    scene = await gateway()
    salt = await salt_of(scene.a, scene.mock)
    dedup("backup", "backup.db")
    db.write_bytes(b"damage" * 1000)
    await scene.a.ask(COMPLETIONS, PROMPT, 503)
    dedup("restore", "backup.db")
    assert await salt_of(scene.a, scene.mock) == salt


def test_shared_state_undoes_a_restore_unless_the_whole_fleet_starts_from_it(dedup, site, server):
    a, b = site("a"), site("b")
    key = a.accounts.add("acme", "test")
    sync(a, b)
    dedup("backup", "backup.db", "--db", a.path)
    b.accounts.revoke("acme", "test")
    sync(b, a)
    dedup("restore", "backup.db", "--db", a.path)
    assert a.accounts.owner(key) == "acme"
    sync(a)
    assert a.accounts.owner(key) is None

    with redis.Redis.from_url(server.url) as client:
        client.flushall()
    dedup("restore", "backup.db", "--db", a.path)
    a.join()
    sync(a, new := site("new"))
    assert new.accounts.owner(key) == "acme"
