"""Runs a gateway's workers: starts them, replaces those that end or hang, and drains them on a signal."""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import closing, suppress

from aiohttp import web

from dedup import DedupError
from service.app import assemble
from service.config.settings import Settings
from service.http import server
from service.http.state import STATE
from service.processes import handoff
from service.processes.calls import SupervisorCalls
from service.processes.child import Child, spawned
from service.processes.crew import SupervisorState
from service.processes.link import LinkClosedError
from service.processes.messages import Assignment
from service.processes.sizing import one_share

POLL_SECONDS = 1
MAX_MISSED_POLLS = 30  # They are counted, and not timed, since this process may be the one that has stalled.
RESTART_SECONDS = 1
_log = logging.getLogger(__name__)


class Supervisor:
    """A gateway with `workers` processes. `app` is its own part, which serves no socket."""

    def __init__(self, settings: Settings, workers: int) -> None:
        self.app: web.Application = assemble(settings, lambda rates: SupervisorState(settings, rates, workers))
        state = self.app[STATE]
        assert isinstance(state, SupervisorState)
        self._state, self._workers, self._share = state, workers, one_share(settings, workers)
        self._is_draining = False

    async def serve(self, listener: socket.socket, on_ready: Callable[[], None]) -> None:
        """Serve until SIGTERM or SIGINT, and then drain. Raises `DedupError` if a worker fails at the start."""
        stopping = server.stop_signal(self._give_up)
        async with server.running(self.app):
            started = [asyncio.get_running_loop().create_future() for _ in range(self._workers)]
            tasks = [asyncio.create_task(self._keep_running(*one)) for one in enumerate(started)]
            tasks.append(asyncio.create_task(self._keep_publishing()))
            try:
                if not all(await asyncio.gather(*started)):
                    raise DedupError("a worker process failed to start")
                listener.listen(server.BACKLOG)
                tasks.append(asyncio.create_task(handoff.deal(listener, self._takers)))
                on_ready()
                await stopping.wait()
                self._is_draining = True
                await self._state.ask_all("drain")  # They still get connections, so that /ready can say why.
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)

    async def _keep_running(self, number: int, started: asyncio.Future[bool]) -> None:
        while True:
            try:
                ending = f"ended with status {await self._run_worker(number, started)}"
            except OSError as error:
                ending = f"can't be started ({error.strerror})"
            _log.error("worker %d %s", number, ending)
            if not started.done():
                started.set_result(False)
            await asyncio.sleep(RESTART_SECONDS)
            if self._is_draining:
                return
            self._state.metrics.add("worker_restarts")

    async def _run_worker(self, number: int, started: asyncio.Future[bool]) -> int | None:
        """Run one worker until it ends, and return its exit status."""
        state = self._state
        with closing(SupervisorCalls(self.app, state.gateway)) as calls:
            assignment = Assignment(
                settings=self._share, started_at=state.gateway.started_at, keyless=state.authenticator.keyless
            )
            async with spawned(assignment, calls.all()) as child:
                try:
                    with suppress(LinkClosedError):
                        await state.join(number, child)
                        if self._is_draining:
                            child.link.notify("drain")
                        if not started.done():
                            started.set_result(True)
                        await self._watch(number, child)
                finally:
                    state.leave(number)
        return child.process.returncode

    async def _watch(self, number: int, child: Child) -> None:
        """Poll a worker until its link closes. One that stops answering gets no connections, and is then killed."""
        while not child.link.closed.is_set():
            poll = self._state.poll(child)
            while not (await asyncio.wait([poll], timeout=POLL_SECONDS))[0]:
                child.missed_polls += 1
                if child.missed_polls == MAX_MISSED_POLLS:
                    _log.error("worker %d does not answer, and is killed", number)
                    child.kill()
            child.missed_polls = 0
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await child.link.closed.wait()

    async def _keep_publishing(self) -> None:
        """A change of health is published at once. This is for the rest, such as a replica that has become slow."""
        while True:
            await asyncio.sleep(POLL_SECONDS)
            self._state.publish()

    def _takers(self) -> list[socket.socket]:
        ready = self._state.ready()
        return [child.handoff for child in [child for child in ready if not child.missed_polls] or ready]

    def _give_up(self) -> None:
        for child in self._state.ready():
            if child.missed_polls:
                child.kill()
            child.link.notify("give_up")
