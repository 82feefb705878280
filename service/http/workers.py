"""The thread pool for tenants' blocking work."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from weakref import WeakValueDictionary

THREADS = 16
THREADS_PER_TENANT = 4

_Result = TypeVar("_Result")


class Workers:
    """A thread pool in which each tenant has a bounded share, so one's backlog never blocks another's request."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(THREADS, "dedup-worker")
        self._shares: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    async def run(self, tenant: str, work: Callable[[], _Result]) -> _Result:
        """Run `work` in a thread. If cancelled, drop it if it has not begun, and otherwise wait for it to end."""
        share = self._shares.get(tenant) or self._shares.setdefault(tenant, asyncio.Semaphore(THREADS_PER_TENANT))
        async with share:
            job = self._threads.submit(work)
            try:
                return await asyncio.wrap_future(job)
            except asyncio.CancelledError:
                if not job.cancel():
                    await asyncio.gather(asyncio.wrap_future(job), return_exceptions=True)
                raise

    def is_idle_for(self, tenant: str) -> bool:
        """Whether none of the tenant's work is waiting or running, and so none holds a lock on its state."""
        return tenant not in self._shares

    async def close(self) -> None:
        await asyncio.to_thread(self._threads.shutdown, cancel_futures=True)
