"""Signals, and processes that die or hang."""

import signal
import socket
import sys

import psutil
import pytest
from aiohttp import ClientError

from dedup import DedupError, Vocabulary
from service.config.settings import Settings
from service.http import server
from service.processes.supervisor import Supervisor
from tests.service.gateway.mock import CHAT, DONE, Mock
from tests.service.gateway.support import events_in
from tests.service.http.support import until
from tests.service.processes.support import eventually, opened

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads other processes' sockets")


async def test_a_signal_to_every_process_drains_and_a_second_ends_the_wait(family):
    scene = await family()
    first, second = await scene.at_each_worker("a")
    release = scene.hold_streams()
    finishing = await opened(first)
    scene.hold_streams()
    endless = await opened(second)
    for process in (*scene.workers(), scene.process):
        process.send_signal(signal.SIGTERM)

    async def readiness():
        return [(await scene.client.get("/ready")).status for _ in range(2)]

    await eventually(readiness, [503, 503])
    release.set()
    assert (await finishing.read()).endswith(DONE)
    assert [(await scene.b.ask(CHAT, "10", 503))["code"] for _ in range(2)] == ["draining"] * 2
    scene.process.send_signal(signal.SIGINT)
    assert events_in(await endless.read())[-1]["error"]["code"] == "draining"
    assert await scene.exit_status() == 0
    assert "ERROR" not in scene.log
    assert not any(worker.is_running() for worker in scene.first_workers)


async def test_a_worker_that_dies_is_replaced_and_leaves_nothing_held(family):
    scene = await family(settings="[defaults]\nmax_queued = 2")
    for _ in range(4):
        await scene.a.ask(CHAT, "10")
    tenants, release = await scene.at_each_worker("a"), scene.hold_streams()
    cut, spared = [await opened(tenant) for tenant in tenants]
    assert await scene.admin.metric("replies_total") == 4
    scene.first_workers[0].kill()
    with pytest.raises(ClientError):
        await cut.read()
    await until(lambda: not scene.first_workers[0].is_running())
    assert [await scene.admin.metric(name) for name in ("queued", "backend_running", "replies_total")] == [1, 1, 4]
    await eventually(lambda: scene.admin.metric("worker_up"), 2)
    release.set()
    assert (await spared.read()).endswith(DONE)
    for tenant in await scene.at_each_worker("a"):
        assert await tenant.stream(CHAT, "10") == [{}, "[DONE]"]
    assert await scene.admin.metric("worker_restarts_total") == 1


@pytest.mark.slow
async def test_a_worker_that_hangs_gets_no_connections_and_is_killed(family):
    scene = await family(poll_seconds=0.1, missed_polls=20)
    _, admin = await scene.at_each_worker("admin")
    _, tenant = await scene.at_each_worker("a")
    (hung := scene.first_workers[0]).suspend()
    await eventually(lambda: admin.metric("worker_up"), 1)
    for _ in range(4):
        await scene.b.ask(CHAT, "10")
    assert (await tenant.call("DELETE", "/v1/data"))["erased"]  # Not while the hung one still has its memory.
    await until(lambda: not hung.is_running())
    await eventually(lambda: admin.metric("worker_restarts_total"), 1)


@pytest.mark.slow
async def test_a_new_worker_neither_makes_a_lost_file_anew_nor_opens_the_server(family, db, tmp_path):
    scene = await family()
    db.unlink()
    for worker in scene.first_workers:
        worker.kill()
    assert any("is gone" in line for line in scene.process.stderr)
    assert not db.exists()
    with Vocabulary(tmp_path / "empty.db"):
        (tmp_path / "empty.db").rename(db)
    assert (await scene.client.get("/admin/stats")).status == 401  # The connection waits for a worker.


@pytest.mark.slow
async def test_workers_finish_their_replies_and_end_when_the_supervisor_is_killed(family):
    scene = await family()
    (streaming, idle), release = await scene.at_each_worker("a"), scene.hold_streams()
    stream = await opened(streaming)
    scene.process.kill()
    scene.process.wait()
    socket.create_server(("127.0.0.1", int(scene.process.url.rpartition(":")[2]))).close()  # The port is free at once.
    with pytest.raises((ClientError, AssertionError), match=r"draining|[Cc]onnect"):
        await idle.ask(CHAT, "10")
    release.set()
    assert (await stream.read()).endswith(DONE)
    await scene.exit_status()
    assert "ERROR" not in scene.log


async def test_a_worker_that_fails_at_the_start_stops_the_gateway(start_mock, db, monkeypatch):
    monkeypatch.setattr("service.processes.child.COMMAND", (sys.executable, "-c", "raise SystemExit(3)"))
    monkeypatch.setattr(server, "stop_signal", lambda _: None)
    before, mock = psutil.Process().children(), await start_mock(Mock())
    with server.bind("127.0.0.1", 0) as listener, pytest.raises(DedupError, match="failed to start"):
        await Supervisor(Settings(backends=[mock.url], db=db), 2).serve(listener, pytest.fail)
    assert psutil.Process().children() == before
