"""A request in flight, and following it from a thread or from an event loop."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from dedup.planning.opening_use import OpeningUse
from gpu.errors import EngineError
from gpu.outputs import Delta, Reply


class Request:
    """`tokens` and `logprobs` grow as the engine steps.

    Iterating over it, with `for` or `async for`, gives a `Delta` for each token while a background thread steps the
    engine. Leaving the loop early cancels it.
    """

    __slots__ = ("__dict__", "__weakref__", "logprobs", "prompt_tokens", "tokens")

    def __init__(self, start_stepping: Callable[[], None]) -> None:
        self.prompt_tokens = 0
        self.prompt_end = ""  # The text of its last few tokens, where a template may have opened a think block.
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self._start_stepping = start_stepping
        self._deltas: list[Delta] = []
        self._listeners: list[Callable[[], None]] = []
        self._outcome: Any = None
        self._done = self._cancelled = False

    @property
    def done(self) -> bool:
        return self._done

    def result(self) -> Reply:
        """The reply. Raises `EngineError` if the request failed, was cancelled or is not done."""
        reply: Reply = self._value()
        return reply

    def cancel(self) -> None:
        """End it, and free its slots, at the engine's next step. Never waits, and does nothing once it is done."""
        self._cancelled = True

    def __iter__(self) -> Iterator[Delta]:
        changed, seen = threading.Event(), 0
        with self._followed(changed.set):
            while not self._done or seen < len(self._deltas):
                if seen < len(self._deltas):
                    yield self._deltas[seen]
                    seen += 1
                else:
                    changed.wait()
                    changed.clear()
        self._value()

    async def __aiter__(self) -> AsyncIterator[Delta]:
        loop, changed, seen = asyncio.get_running_loop(), asyncio.Event(), 0

        def notify() -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(changed.set)

        with self._followed(notify):
            while not self._done or seen < len(self._deltas):
                if seen < len(self._deltas):
                    yield self._deltas[seen]
                    seen += 1
                else:
                    await changed.wait()
                    changed.clear()
        self._value()

    @contextmanager
    def _followed(self, listener: Callable[[], None]) -> Iterator[None]:
        self._listeners.append(listener)
        self._start_stepping()
        try:
            yield
        finally:
            self._listeners.remove(listener)
            self.cancel()

    def _value(self) -> Any:
        if not self._done:
            raise EngineError("the request is not done: iterate over it, or call step() until it is")
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome


class EngineRequest(Request):
    """A `Request` with the methods through which the engine fills it. Callers are given it as a plain `Request`."""

    def __init__(self, start_stepping: Callable[[], None]) -> None:
        super().__init__(start_stepping)
        self.arrived = time.perf_counter()
        self.opening_use: Callable[[], OpeningUse] = OpeningUse  # Only a server pays for working it out.
        self.newly_moved_tokens = 0  # The usage's `moved_tokens`, without those inherited from an earlier turn.

    @property
    def text(self) -> str:
        return "".join(delta.text for delta in self._deltas)

    @property
    def is_cancelled(self) -> bool:
        return self._cancelled

    def outcome(self) -> Any:
        """What its job returned, which is a `Reply`, a `Prefill` or a count of tokens. Raises the job's error."""
        return self._value()

    def add(self, delta: Delta) -> None:
        self.logprobs.append(delta.logprob)
        self.tokens.append(delta.token)
        self._deltas.append(delta)
        self._notify()

    def finish(self, outcome: object) -> None:
        self._outcome, self._done = outcome, True
        self._notify()

    def _notify(self) -> None:
        for listener in tuple(self._listeners):
            listener()
