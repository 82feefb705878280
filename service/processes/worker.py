"""A worker process. It serves the connections that it is handed, until its link to the supervisor closes."""

import asyncio
import logging
import signal
import socket
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

from pydantic import TypeAdapter

from dedup import DedupError, ShortChunkWarning
from service.app import app_for
from service.gateway.context import GATEWAY
from service.http import server
from service.http.state import ServerState
from service.processes.handoff import ConnectionTaker
from service.processes.link import Link
from service.processes.messages import Assignment, FleetUpdate, PollAnswer
from service.processes.remote import WorkerGateway, WorkerState
from service.protocol.request import Json

_FLEET_UPDATE = TypeAdapter(FleetUpdate)


class WorkerCalls:
    """What the supervisor may ask of a worker."""

    def __init__(self, state: WorkerState, gateway: WorkerGateway) -> None:
        self._state, self._gateway = state, gateway
        self._polled_at = time.monotonic()
        self._draining: asyncio.Task[None] | None = None

    def all(self) -> list[Callable[..., Any]]:
        return [self.update, self.poll, self.erase_cached, self.release_chunks, self.drain, self._state.drain.give_up]

    async def update(self, fields: Json) -> None:
        await self._gateway.update(_FLEET_UPDATE.validate_python(fields))

    def poll(self) -> PollAnswer:
        since, self._polled_at = self._polled_at, time.monotonic()
        heard_at = {r.url: r.client.heard_at for r in self._gateway.replicas if r.client.heard_at > since}
        return PollAnswer(self._state.metrics.take(), self._state.footprint(), time.process_time(), heard_at)

    async def erase_cached(self, tenant: str) -> bool:
        return await self._state.retention.erase(tenant)

    async def release_chunks(self, tenant: str, removed: list[str]) -> None:
        await ServerState.release_chunks(self._state, tenant, removed)

    async def drain(self) -> None:
        if self._draining is None:
            self._draining = asyncio.create_task(self._state.drain.run(self._state.settings.drain_seconds))
        await self._draining


async def work(assignment: Assignment, link_end: socket.socket, handoff: socket.socket) -> None:
    if not assignment.settings.db.exists():  # Opening it would create an empty one.
        raise DedupError(f"the vocabulary {assignment.settings.db} is gone")
    state = WorkerState(assignment.settings, link := Link())
    state.authenticator.keyless &= assignment.keyless
    async with server.running(app := app_for(state)) as runner:
        gateway, protocol = app[GATEWAY], runner.server
        assert isinstance(gateway, WorkerGateway)
        assert protocol is not None
        gateway.started_at = assignment.started_at
        calls = WorkerCalls(state, gateway)
        await link.open(link_end, calls.all())
        taker = ConnectionTaker(handoff, protocol)
        await link.closed.wait()
        await calls.drain()  # In case the supervisor was killed. Replies under way need nothing more of it.
        await taker.close()
        await link.close()


def main() -> int:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd sends it to every process. The supervisor leads the drain.
    server.start_logging()
    warnings.simplefilter("ignore", ShortChunkWarning)
    try:
        link_end, handoff = (socket.socket(fileno=int(descriptor)) for descriptor in sys.argv[1:])
        server.run(work(Assignment.model_validate_json(sys.stdin.buffer.read()), link_end, handoff))
    except DedupError as error:
        logging.getLogger(__name__).error("a worker can't start: %s", error)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
