"""Who steps the engine: whichever thread is waiting for a reply, or one in the background."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gpu.errors import EngineError
from gpu.request import Request
from gpu.scheduler import Job, Scheduler
from gpu.withdrawal import Withdrawals

_POLL_SECONDS = 0.005


class Driver:
    def __init__(self, scheduler: Scheduler, withdrawals: Withdrawals) -> None:
        self._scheduler, self._withdrawals = scheduler, withdrawals
        self._lock = threading.Lock()
        self._turnstile = threading.Lock()  # Locks are not fair: without it, a stepping thread would starve the rest.
        self._state = threading.Lock()  # Guards the two below. Never held for long.
        self._background: threading.Thread | None = None
        self._closed = False

    def queue(self, job: Job) -> Request:
        with self._state:
            if self._closed:
                raise EngineError("the engine is closed")
            self._scheduler.inbox.append(job)
        return job.request

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The engine's lock, with the store up to date with the vocabulary and with cancellations."""
        while not self._catch_up(timeout=-1):
            pass
        try:
            yield
        finally:
            self._lock.release()

    def step(self) -> bool:
        with self.locked():
            self._scheduler.step()
            return self._scheduler.is_busy

    def wait_for(self, request: Request) -> Any:
        try:
            while not request.done:
                # While another thread steps, it works on this request too, and may finish it.
                if self._catch_up(_POLL_SECONDS):
                    try:
                        self._scheduler.step()
                    finally:
                        self._lock.release()
        finally:
            if not request.done:
                request.cancel()
                with self._lock:
                    self._scheduler.tidy()
        return request._value()

    def step_in_background(self) -> None:
        """Until no work is left. An idle engine has no thread."""
        with self._state:
            if self._background is None and not self._closed:
                self._background = threading.Thread(target=self._run_background, name="dedup-engine")
                self._background.start()

    def close(self) -> None:
        with self._state:
            self._closed, background = True, self._background
        self._fail_all("the engine was closed")
        if background:
            background.join()

    def _run_background(self) -> None:
        idle = False
        try:
            while not idle:
                if not self.step():
                    with self._state:
                        if idle := not self._scheduler.is_busy:
                            self._background = None
        finally:
            if not idle:  # Nobody may be left waiting for a thread that has died.
                with self._state:
                    self._background = None
                self._fail_all("the engine's thread failed")

    def _fail_all(self, why: str) -> None:
        with self._turnstile, self._lock:
            self._scheduler.end_all(EngineError(why))

    def _catch_up(self, timeout: float) -> bool:
        """Try to take the lock, and to bring the store up to date. If True, the caller holds the lock."""
        change, ready = self._withdrawals.read(), False
        if not self._turnstile.acquire(timeout=timeout):
            return False
        try:
            acquired = self._lock.acquire(timeout=timeout)
        finally:
            self._turnstile.release()
        try:
            if acquired and self._withdrawals.apply(change):
                self._scheduler.tidy()
                ready = True
        finally:
            if acquired and not ready:
                self._lock.release()
        return ready
