"""Calls in both directions between the supervisor and one worker, as lines of JSON on a private socket."""

import asyncio
import inspect
import itertools
import logging
import socket
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import orjson

from dedup import DedupError
from service.http.middleware import as_api_error
from service.protocol.errors import ApiError

_log = logging.getLogger(__name__)


class LinkClosedError(ApiError):
    """The other process has ended. Only a worker shows this to a client, and it is then shutting down."""

    def __init__(self) -> None:
        super().__init__(503, "the server is shutting down", code="draining", retry_after=1)


class Link(asyncio.Protocol):
    """One end. Handlers start in the order in which they were called, and an `ApiError` reaches their caller.

    A line is `[number, handler, arguments]`, with the number 0 if no answer is due. An answer is
    `[number, null, result]`, or `[number, false, error]`.
    """

    def __init__(self) -> None:
        self.closed = asyncio.Event()
        self._handlers: dict[str, Callable[..., Any]] = {}
        self._transport: asyncio.WriteTransport | None = None
        self._unended = bytearray()
        self._unsent: list[bytes] = []
        self._numbers = itertools.count(1)
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._running: set[asyncio.Task[Any]] = set()

    async def open(self, end: socket.socket, handlers: Iterable[Callable[..., Any]]) -> None:
        """Start to serve `handlers`, each under its own name. They may be coroutine functions."""
        self._handlers = {handler.__name__: handler for handler in handlers}
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=end)

    async def call(self, handler: str, *arguments: object) -> Any:
        """The handler's result. If this is cancelled, the handler still runs to its end."""
        if self.closed.is_set():
            raise LinkClosedError
        self._send(number := next(self._numbers), handler, arguments)
        self._answers[number] = answer = asyncio.get_running_loop().create_future()
        try:
            return await answer
        finally:
            del self._answers[number]

    def notify(self, handler: str, *arguments: object) -> None:
        self._send(0, handler, arguments)

    def flush(self) -> None:
        if self._unsent and self._transport and not self._transport.is_closing():
            self._transport.write(b"".join(self._unsent))
        self._unsent.clear()

    async def close(self) -> None:
        """Close this end, and wait for the handlers that are still running."""
        if self._transport:
            self._transport.abort()
            await self.closed.wait()
        await asyncio.gather(*self._running, return_exceptions=True)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport  # type: ignore[assignment]

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        self.closed.set()
        for answer in self._answers.values():
            if not answer.done():
                answer.set_exception(LinkClosedError())

    def data_received(self, data: bytes) -> None:
        *lines, rest = data.split(b"\n")
        if lines and self._unended:
            lines[0] = bytes(self._unended) + lines[0]
            self._unended.clear()
        self._unended += rest
        for number, handler, value in map(orjson.loads, lines):
            if handler:
                self._running.add(task := asyncio.create_task(self._run(handler, value)))
                task.add_done_callback(partial(self._answer, number))
            elif (answer := self._answers.get(number)) and not answer.done():
                if handler is None:
                    answer.set_result(value)
                else:
                    answer.set_exception(ApiError(**value))

    async def _run(self, handler: str, arguments: list[Any]) -> Any:
        result = self._handlers[handler](*arguments)
        return await result if inspect.iscoroutine(result) else result

    def _answer(self, number: int, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        error = LinkClosedError() if task.cancelled() else task.exception()
        refusal = None if error is None else vars(_as_refusal(error))
        if number:
            self._send(number, *((None, task.result()) if refusal is None else (False, refusal)))

    def _send(self, *line: object) -> None:
        """The lines of one turn of the event loop are written together, so a busy link makes few system calls."""
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self.flush)
        self._unsent.append(orjson.dumps(line, default=tuple, option=orjson.OPT_APPEND_NEWLINE))


def _as_refusal(error: BaseException) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, DedupError):
        return as_api_error(error)
    _log.error("a call between the gateway's processes failed", exc_info=error)
    return ApiError(500, "the gateway failed: its log says where")
