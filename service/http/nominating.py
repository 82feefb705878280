"""Runs a server's `Nominator` in a thread of its own, behind a bounded queue, so that no request waits for it."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import orjson

from dedup import DedupError, Planner, VocabularyError
from dedup.requests.chat import Chat
from service.nominations.intake import MAX_BYTES, Preamble
from service.nominations.nominator import Nominator
from service.protocol.errors import ApiError
from service.protocol.request import Json

MAX_QUEUED_BYTES = 32 * 2**20
TIDY_SECONDS = 1
_DELAY_SECONDS = 0.05  # By then a request is with its backend, and no longer needs the interpreter.
_log = logging.getLogger(__name__)

Reader = Callable[[Preamble], tuple[Planner, Callable[[Json], Chat]]]


class NominationLoop:
    """`reader` gives a preamble's planner, and how its engine reads a body. For the event loop's thread only."""

    def __init__(self, nominator: Nominator, reader: Reader, take_used: Callable[[], set[str]]) -> None:
        self.nominator, self._reader, self._take_used = nominator, reader, take_used
        self._thread = ThreadPoolExecutor(1, "dedup-nominations")
        self._queues: dict[str, deque[tuple[Preamble, int]]] = {}  # Each with its size. Tenants take turns.
        self._queued_bytes = 0
        self._arrived, self._draining = asyncio.Event(), asyncio.Lock()
        self._failure: str | None = None

    def put(self, preamble: Preamble) -> None:
        """If the queue is full it is dropped, and its tenant's next request after a while brings it again."""
        size = len(orjson.dumps(preamble.body))  # With what is not text, such as an image.
        if size <= 2 * MAX_BYTES and self._queued_bytes + size <= MAX_QUEUED_BYTES:
            self._queues.setdefault(preamble.tenant, deque()).append((preamble, size))
            self._queued_bytes += size
            self._arrived.set()

    async def drain(self) -> None:
        """Return once as many preambles have been observed as were waiting."""
        async with self._draining:
            for _ in range(sum(map(len, self._queues.values()))):
                if self._queues:
                    await self._run(partial(self._observe, self._next()))

    async def erase(self, tenant: str) -> None:
        self._queued_bytes -= sum(size for _, size in self._queues.pop(tenant, ()))
        await asyncio.wrap_future(self._thread.submit(self.nominator.erase, tenant))

    async def lifespan(self, _: object) -> AsyncIterator[None]:
        running = asyncio.create_task(self._keep_running())
        yield
        running.cancel()
        await asyncio.wait([running])
        await asyncio.wrap_future(self._thread.submit(lambda: None))  # The backend stops next.

    def close(self) -> None:
        self._thread.shutdown()

    async def _keep_running(self) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._arrived.wait(), TIDY_SECONDS)
            await asyncio.sleep(_DELAY_SECONDS)
            self._arrived.clear()
            await self.drain()
            await self._run(partial(self.nominator.tidy, self._take_used()))

    def _next(self) -> Preamble:
        queue = self._queues.pop(tenant := next(iter(self._queues)))
        preamble, size = queue.popleft()
        if queue:
            self._queues[tenant] = queue
        self._queued_bytes -= size
        return preamble

    def _observe(self, preamble: Preamble) -> None:
        try:
            self.nominator.observe(preamble, *self._reader(preamble))
        except VocabularyError:
            raise
        except (ApiError, DedupError):  # Its sender has been told what is wrong with it, or no tokenizer is loaded.
            pass

    async def _run(self, work: Callable[[], None]) -> None:
        """One failure must not end all nominating. A lasting one is logged once."""
        [error] = await asyncio.gather(asyncio.wrap_future(self._thread.submit(work)), return_exceptions=True)
        if isinstance(error, VocabularyError) and str(error) != self._failure:
            _log.warning("nominating is held up, because %s", error)
        elif isinstance(error, Exception) and not isinstance(error, VocabularyError):
            _log.error("nominating failed", exc_info=error)
        self._failure = str(error) if isinstance(error, VocabularyError) else None
