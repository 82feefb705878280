"""Sends streamed chat requests, and times them."""

import asyncio
import itertools
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import aiohttp
import orjson

from benchmarks.plan_route import _NUMBER

CONNECTIONS = 64
_CPU = re.compile(r"^process_cpu_seconds_total (\S+)$", re.MULTILINE)


@dataclass(frozen=True)
class Door:
    """A server, and the keys that take turns at it."""

    url: str
    keys: Sequence[str]


class Client:
    def __init__(self, session: aiohttp.ClientSession, admin: Door) -> None:
        self._session, self._admin = session, admin
        self._numbers = itertools.count()

    async def first_events(self, doors: Mapping[str, Door], body: object, count: int) -> dict[str, list[float]]:
        """Seconds to the first event, one request at a time. The doors take turns, so that drift hits all alike."""
        template = orjson.dumps(body)
        seconds: dict[str, list[float]] = {name: [] for name in doors}
        for number in range(count):
            for name, door in doors.items():
                seconds[name].append(await self._ask(door, number, template))
                await asyncio.sleep(0.002)  # A shadow's plan outlasts a reply that takes no time.
        return seconds

    async def under_load(self, door: Door, body: object, count: int) -> tuple[float, float]:
        """Requests a second, and the gateway's seconds of CPU for each."""
        template, turns = orjson.dumps(body), iter(range(count))

        async def connection() -> None:
            for number in turns:
                await self._ask(door, number, template)

        used, started = await self._gateways_cpu(), time.perf_counter()
        await asyncio.gather(*(connection() for _ in range(CONNECTIONS)))
        return count / (time.perf_counter() - started), (await self._gateways_cpu() - used) / count

    async def metrics(self) -> str:
        async with self._session.get(f"{self._admin.url}/metrics", headers=_headers(self._admin, 0)) as response:
            return await response.text()

    async def _gateways_cpu(self) -> float:
        if not (found := _CPU.search(await self.metrics())):
            raise SystemExit("this needs Linux, where the server's metrics tell its CPU time")
        return float(found[1])

    async def _ask(self, door: Door, turn: int, template: bytes) -> float:
        data, url = template.replace(_NUMBER, b"%d" % next(self._numbers)), f"{door.url}/v1/chat/completions"
        sent = time.perf_counter()
        async with self._session.post(url, data=data, headers=_headers(door, turn)) as response:
            first = await response.content.readany()
            seconds = time.perf_counter() - sent
            if not (reply := first + await response.content.read()).endswith(b"[DONE]\n\n"):
                raise SystemExit(f"a reply is not whole: {reply[-300:]!r}")
        return seconds


def _headers(door: Door, turn: int) -> dict[str, str]:
    return {"Authorization": f"Bearer {door.keys[turn % len(door.keys)]}", "Content-Type": "application/json"}
