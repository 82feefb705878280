"""A backend that is slow, or that a stalled gateway takes for slow, is not dead."""

import asyncio
import errno
import time

import aiohappyeyeballs
import pytest
from aiohttp import web

from service.gateway.backends import client, pool
from tests.service.gateway.mock import COMPLETIONS, DONE, REPLY, Mock, event, open_stream
from tests.service.gateway.test_backends import PROMPT
from tests.service.gateway.test_failover import home_of
from tests.service.http.support import PATIENCE, until


@pytest.fixture
def before_connecting(monkeypatch):
    """By mock, what is awaited before each connection to it opens. No connection is reused."""
    delays, connect = {}, aiohappyeyeballs.start_connection

    async def delayed(addr_infos, **options):
        for mock, delay in list(delays.items()):
            if addr_infos[0][4][1] == mock.server.port:
                await delay()
        return await connect(addr_infos, **options)

    monkeypatch.setattr(aiohappyeyeballs, "start_connection", delayed)
    monkeypatch.setattr(client, "_KEEP_ALIVE_SECONDS", 0)
    return delays


async def full_backlog():
    await asyncio.sleep(0.2)


async def stalled_loop():
    time.sleep(0.05)
    await asyncio.sleep(0.01)


async def never(*_):
    await asyncio.sleep(PATIENCE)


async def said(scene):
    return (await scene.a.ask(COMPLETIONS, PROMPT))["choices"][0]["text"]


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("delay", [full_backlog, stalled_loop])
async def test_a_late_connection_is_waited_for(gateway, before_connecting, monkeypatch, delay, replicas):
    monkeypatch.setattr(client, "CONNECT_SECONDS", 0.02)
    scene = await gateway(*(Mock() for _ in range(replicas)))
    before_connecting |= dict.fromkeys(scene.mocks, delay)
    assert await asyncio.gather(*(said(scene) for _ in range(3))) == [REPLY] * 3
    assert sum(len(mock.seen) for mock in scene.mocks) == 3
    assert await scene.admin.metric("backend_up") == replicas


async def test_one_that_does_not_connect_is_passed_over_until_it_answers(gateway, before_connecting, monkeypatch):
    monkeypatch.setattr(client, "CONNECT_SECONDS", 0.5)
    scene, opened = await gateway(Mock(), Mock()), asyncio.Event()
    home = await home_of(scene)
    before_connecting[home] = opened.wait
    assert (await said(scene), home.seen) == (REPLY, [])
    assert await scene.admin.metric("backend_slow", backend=home.url) == 1
    opened.set()
    await until(lambda: not any(replica.is_slow for replica in scene.pool.replicas))


async def test_a_shortage_of_sockets_here_is_not_the_backends_death(gateway, before_connecting):
    async def no_socket():
        raise OSError(errno.EMFILE, "Too many open files")

    scene = await gateway()
    before_connecting[scene.mock] = no_socket
    await scene.a.ask(COMPLETIONS, PROMPT, 502)
    await scene.check()
    before_connecting.clear()
    assert await said(scene) == REPLY


async def test_a_kept_connection_that_the_backend_has_given_up_costs_no_request(gateway):
    scene, used = await gateway(), set()

    async def closes_a_reused_connection(request, body):
        if request.transport in used:
            request.transport.close()
        used.add(request.transport)
        return web.json_response(scene.mock.reply(request.path, body)[0])

    scene.mock.script = closes_a_reused_connection
    assert [await said(scene) for _ in range(4)] == [REPLY] * 4
    assert await scene.admin.metric("retries_total") > 0


@pytest.fixture
async def late(gateway, monkeypatch):
    """A gateway whose one backend no longer answers health checks, which now get 20 ms whatever their limit."""
    scene, fetch_info = await gateway(), pool.fetch_info
    monkeypatch.setattr(pool, "fetch_info", lambda *asked: asyncio.wait_for(fetch_info(*asked), 0.02))
    scene.mock.pages["/health"] = never
    return scene


async def test_late_health_checks_take_nothing_out(late):
    scene = late
    for _ in range(3):
        await scene.check()
    (status,) = (await scene.admin.call("GET", "/admin/fleet"))["data"]
    assert (status["healthy"], status["slow"], await said(scene)) == (True, True, REPLY)


async def test_only_a_backend_from_which_nothing_comes_is_dead(late):
    scene = late
    (replica,) = scene.pool.replicas

    async def script(request, body):
        nonlocal stream
        await (stream := await open_stream(request)).write(event({}))
        await done.wait()
        await stream.write(DONE)
        return stream

    stream, done, scene.mock.script = None, asyncio.Event(), script
    response = await scene.a.post(COMPLETIONS, PROMPT, stream=True)
    replica.client.heard_at -= 3600
    await stream.write(event({"next": 1}))
    await response.content.readuntil(b"next")
    for _ in range(3):
        await scene.check()
    assert replica.healthy
    replica.client.heard_at -= 3600
    await scene.check()
    assert replica.problem == "it does not answer in time"
    done.set()
    assert (await response.read()).endswith(DONE)


@pytest.mark.parametrize(("page", "status"), [("/metrics", 503), ("/v1/models", 429)])
async def test_a_busy_page_is_no_restart(gateway, page, status):
    async def busy(request):
        return web.Response(status=status)

    scene = await gateway()
    scene.mock.pages[page] = busy
    await scene.check()
    assert not scene.mock.seen
    assert await scene.admin.metric("backend_up") == 1
    assert await scene.admin.metric("backend_kv_tokens") == 8192


async def test_health_checks_stop_even_if_one_has_just_been_asked_for(gateway):
    scene = await gateway()
    scene.pool.suspect(scene.pool.replicas[0], pool.Suspicion())
    closing = asyncio.create_task(scene.pool.close())
    assert (await asyncio.wait([closing], timeout=PATIENCE))[0]
