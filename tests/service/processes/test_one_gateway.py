"""Whichever worker answers, the limits, the figures and the routes are those of one gateway."""

import asyncio
import sys

import pytest

from tests.service.gateway.mock import CHAT, COMPLETIONS, DONE, RESPONSES, Mock
from tests.service.http.support import until
from tests.service.processes.support import eventually, opened
from tests.service.sharing.support import Server
from tests.support import ids, text

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads other processes' sockets")


async def test_limits_and_figures_are_those_of_the_whole(family):
    scene = await family(settings="max_queued = 5\n[tenants.a]\nrequests_per_minute = 3\n[tenants.b]\nmax_queued = 3")
    assert len({seen.body["cache_salt"] for seen in scene.mock.seen}) == 4 * 4  # Four routes were probed, once each.
    at_a, admins = await scene.at_each_worker("a"), await scene.at_each_worker("admin")
    assert [(await one.post(CHAT, "10 11")).status for one in at_a * 3] == [200] * 3 + [429] * 3
    assert (await at_a[0].ask(CHAT, "10", 429))["retry_after"] == "20"

    release = scene.hold_streams()
    streams = [await opened(scene.b), await opened(scene.b, n=2)]
    assert [(await scene.b.ask(CHAT, "10", 429))["code"] for _ in range(2)] == ["queue_full"] * 2
    streams += [await opened(scene.admin), await opened(scene.admin)]
    for admin in admins:
        assert (await admin.ask(CHAT, "10", 503))["code"] == "overloaded"
        assert (await admin.call("GET", "/v1/chunks", 503))["code"] == "overloaded"
        assert (await admin.call("GET", "/admin/fleet"))["data"][0]["running"] == 4
        stats = await admin.call("GET", "/admin/stats")
        assert (stats["queued"], stats["totals"]["replies"], stats["tenants"][0]["name"]) == (5, 3, "a")
        assert await admin.metric("responses_total", status="429") == 6
        assert await admin.metric("bytes_in_flight") > 4 * 64
        assert [await admin.metric(name) for name in ("worker_up", "worker_restarts_total")] == [2, 0]
        assert await admin.metric("worker_cpu_seconds_total", worker="1") > 0
    assert [await scene.b.metric(name) for name in ("up", "queued")] == [1, 0]
    await scene.b.call("GET", "/admin/fleet", 403)

    streams.pop().close()
    await eventually(lambda: admins[0].metric("queued"), 4)
    release.set()
    assert [(await stream.read()).endswith(DONE) for stream in streams] == [True] * 3
    await eventually(lambda: admins[1].metric("queued"), 0)
    names = ("replies_total", "first_token_seconds_count", "failures_total", "backend_running", "bytes_in_flight")
    assert [await admins[0].metric(name) for name in names] == [6, 3, 1, 0, 0]


async def test_workers_agree_on_salts_responses_and_the_health_of_replicas(family, start_mock):
    scene = await family(Mock(), Mock(), settings="health_seconds = 0.1")
    first, second = await scene.at_each_worker("a")
    prompt = text(ids(1, 100))
    assert [await first.hits(CHAT, prompt), await second.hits(CHAT, prompt)] == [0, 96]
    stored = await first.ask(RESPONSES, "10")
    assert await second.call("GET", f"/v1/responses/{stored['id']}") == stored
    await first.call("DELETE", "/v1/data")
    await second.call("GET", f"/v1/responses/{stored['id']}", 404)
    assert await second.hits(CHAT, prompt) == 0

    home, other = sorted(scene.mocks, key=lambda mock: -len(mock.seen))
    port = home.server.port
    await home.server.close()
    for tenant in (first, second):
        await tenant.ask(CHAT, "12")
    other.health = 503

    async def readiness():
        return [(await tenant.client.get("/ready")).status for tenant in (first, second)]

    await eventually(readiness, [503, 503])
    home.restart()
    home.unsalted = {CHAT}  # Workers must go by the new probe.
    await start_mock(home, port)
    await eventually(readiness, [200, 200])
    for tenant in (first, second):
        assert (await tenant.ask(CHAT, "12", 503))["code"] in ("backend_not_isolated", "no_backend")
        await tenant.ask(COMPLETIONS, "12")
    assert await scene.admin.metric("backend_running") == 0


@pytest.mark.slow
async def test_a_conversation_stays_on_its_replica_and_an_erasure_reaches_every_worker(family, tiny_folder):
    scene = await family(*(Mock([tiny_folder]) for _ in range(3)))
    workers, prompt = await scene.at_each_worker("a"), text(ids(1, 100))

    async def routed():
        return [await scene.admin.metric("routed_total", reason=reason) for reason in ("tenant", "conversation")]

    for turn, tenant in enumerate(workers * 2):
        await tenant.ask(COMPLETIONS, f"{prompt} {text(ids(2, 20 * turn))}")
    assert await routed() == [1, 3]
    assert [bool(await tenant.matched(prompt)) for tenant in workers] == [True, True]
    assert (await workers[0].call("DELETE", "/v1/data"))["erased"]
    assert [bool(await tenant.matched(prompt)) for tenant in workers] == [False, False]

    chunk = (await scene.admin.publish(published := text(ids(3, 100)), scope="public"))["id"]
    assert [await tenant.matched(published) for tenant in workers] == [[chunk]] * 2
    assert (await scene.admin.call("GET", "/admin/stats"))["top_chunks"][0]["matched_tokens"] == 200
    await until(lambda: any(seen.body.get("prompt") == [0] for seen in scene.mock.seen))
    assert len((await scene.admin.call("GET", "/admin/fleet"))["warming"]) == 3
    await scene.admin.call("DELETE", f"/v1/chunks/{chunk}")
    assert [chunk in await tenant.matched(published) for tenant in workers] == [False, False]
    assert await scene.admin.metric("unplanned_total") == 0


@pytest.mark.slow
async def test_workers_share_one_mirror_and_the_shared_rate_limit(family, serve, tmp_path):
    with Server(tmp_path) as redis:
        policy = {"requests_per_minute": 4}
        scene = await family(settings=f'shared_state = "{redis.url}"\n[tenants.a]\nrequests_per_minute = 4')
        other = await serve(db=tmp_path / "other.db", shared_state=redis.url, tenants={"a": policy})
        assert (await other.get("/v1/chunks", headers=scene.a.headers)).status == 200
        assert [(await scene.a.post(CHAT, "10")).status for _ in range(5)] == [200] * 3 + [429] * 2
        assert await scene.admin.metric("shared_state_up") == 1
        await asyncio.gather(*(scene.a.call("GET", "/ready") for _ in range(2)))
        await other.close()
