"""Sends requests, and measures their delay and the CPU time of the server that relays them."""

import asyncio
import itertools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import aiohttp
import psutil

from benchmarks.gateway.cases import Case
from benchmarks.plan_route import NUMBER

_ENDINGS = (b"[DONE]", b"message_stop", b"response.completed")


@dataclass(frozen=True)
class Door:
    """A server, and the keys that take turns at it."""

    url: str
    process: psutil.Process
    keys: Sequence[str] = ("none",)

    def headers(self, turn: int = 0) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.keys[turn % len(self.keys)]}", "Content-Type": "application/json"}

    def processes(self) -> list[psutil.Process]:
        """The server's own process, and then its workers."""
        return [self.process, *self.process.children()]

    def cpu_seconds(self) -> list[float]:
        """Each process's time so far, in user and in system mode, over all its threads."""
        return [sum(process.cpu_times()[:2]) for process in self.processes()]


class Client:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._numbers = itertools.count()

    async def first_events(self, doors: Mapping[str, Door], case: Case, count: int) -> dict[str, list[float]]:
        """Seconds to the first event, one request at a time. The doors take turns, so that drift hits all alike."""
        template = case.template
        seconds: dict[str, list[float]] = {name: [] for name in doors}
        for turn in range(count):
            for name, door in doors.items():
                seconds[name].append(await self._ask(door, turn, case, template))
                await asyncio.sleep(0.002)  # A shadow's plan outlasts a reply that takes no time.
        return seconds

    async def cpu_under_load(self, door: Door, case: Case, count: int, connections: int) -> list[float]:
        """The seconds of CPU that each of the server's processes takes for a request."""
        template, turns = case.template, iter(range(count))

        async def connection() -> None:
            for turn in turns:
                await self._ask(door, turn, case, template)

        before = door.cpu_seconds()
        await asyncio.gather(*(connection() for _ in range(connections)))
        return [(now - then) / count for now, then in zip(door.cpu_seconds(), before, strict=True)]

    async def set_steps(self, backend: Door, steps: int) -> None:
        async with self._session.put(f"{backend.url}/steps", json=steps, raise_for_status=True):
            pass

    async def metrics(self, admin: Door) -> str:
        async with self._session.get(f"{admin.url}/metrics", headers=admin.headers()) as response:
            return await response.text()

    async def _ask(self, door: Door, turn: int, case: Case, template: bytes) -> float:
        data = template.replace(NUMBER, b"%d" % next(self._numbers))
        sent = time.perf_counter()
        async with self._session.post(door.url + case.path, data=data, headers=door.headers(turn)) as response:
            first = await response.content.readany()
            seconds = time.perf_counter() - sent
            reply = first + await response.content.read()
        if response.status != 200 or (case.body.get("stream") and not any(end in reply for end in _ENDINGS)):
            raise SystemExit(f"the reply to {case.name} is not whole: {reply[-300:]!r}")
        return seconds
