"""A gateway of real processes, with a way to reach each worker."""

import asyncio
import time
from contextlib import suppress

import psutil
from aiohttp import ClientSession, TCPConnector

from tests.service.gateway.mock import CHAT, DONE, event, open_stream
from tests.service.gateway.support import Tenant
from tests.service.http.support import PATIENCE


class Family:
    """`a`, `b` and `admin` open a connection for each request, so the workers answer them in turn."""

    def __init__(self, process, keys, mocks, sessions):
        self.process, self.keys, self.mocks, self.mock, self._sessions = process, keys, mocks, mocks[0], sessions
        self.first_workers = self.workers()
        self.client = self._session(force_close=True)
        self.a, self.b, self.admin = (Tenant(self.client, keys[name]) for name in ("a", "b", "admin"))

    def workers(self):
        return psutil.Process(self.process.pid).children()

    async def at_each_worker(self, name):
        """A tenant for each of `workers()`, with one lasting connection to it."""
        found, workers = {}, self.workers()
        async with asyncio.timeout(PATIENCE):
            while len(found) < len(workers):
                before = _ports(workers)
                await (tenant := Tenant(self._session(limit=1), self.keys[name])).call("GET", "/health")
                for worker, ports in _ports(workers).items():
                    if {local for local, _ in ports - before[worker]} & {int(self.process.url.rpartition(":")[2])}:
                        found[worker] = tenant
        return [found[worker] for worker in workers]

    def hold_streams(self):
        """Streams stop after their first event, until the result is set."""
        release = asyncio.Event()

        async def script(request, body):
            response = await open_stream(request)
            await response.write(event({}))
            await release.wait()
            await response.write(DONE)
            return response

        for mock in self.mocks:
            mock.script = script
        return release

    async def exit_status(self):
        """Once the workers have ended too, and so closed the supervisor's standard error."""
        self.log = await asyncio.wait_for(asyncio.to_thread(self.process.stderr.read), PATIENCE)
        return self.process.wait(PATIENCE)

    def kill_workers(self):
        with suppress(psutil.NoSuchProcess):
            self.first_workers += self.workers()
        for worker in self.first_workers:
            with suppress(psutil.NoSuchProcess):
                worker.kill()

    def _session(self, **options):
        session = ClientSession(self.process.url, connector=TCPConnector(**options))
        self._sessions.push_async_callback(session.close)
        return session


async def opened(tenant, **fields):
    response = await tenant.post(CHAT, "10", stream=True, **fields)
    assert response.status == 200, await response.text()
    return response


async def eventually(read, expected):
    deadline = time.monotonic() + PATIENCE
    while (found := await asyncio.wait_for(read(), PATIENCE)) != expected:
        assert time.monotonic() < deadline, f"still {found!r}, and not {expected!r}"
        await asyncio.sleep(0.02)


def _ports(workers):
    return {worker: {(c.laddr.port, c.raddr) for c in worker.net_connections("tcp")} for worker in workers}
