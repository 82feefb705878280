"""Runs the application on a socket until a signal ends it."""

import asyncio
import gc
import logging
import signal
import socket
import sys
import traceback
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager

import uvloop
from aiohttp import web
from aiohttp.http import HttpProcessingError

from dedup import DedupError
from service.http.state import STATE

BACKLOG = 1024
_LAST_WRITES_SECONDS = 1  # After draining, for responses that are still being written.


class QuietFormatter(logging.Formatter):
    """A log formatter that leaves out exceptions' messages, since those can quote a prompt or a key."""

    def formatException(self, exc_info: "logging._SysExcInfoType") -> str:
        kind, _, frames = exc_info
        return "".join(traceback.format_tb(frames)) + (kind.__name__ if kind else "")


def start_logging() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(QuietFormatter("%(asctime)s %(levelname)s %(message)s"))
    handler.addFilter(_is_our_fault)
    logging.basicConfig(handlers=[handler])


def bind(host: str, port: int) -> socket.socket:
    """Bind without listening yet, so that a taken port fails early and no client waits for the model to load."""
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(addresses, key=lambda found: found[0])  # IPv4, if the name has both.
        listener = socket.socket(family, kind, protocol)
    except (OSError, UnicodeError) as error:
        raise DedupError(f"can't listen on {host}: {error}") from None
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise DedupError(f"can't listen on {host}, port {port}: {error.strerror}") from None
    return listener


def run(main: Coroutine[None, None, None]) -> None:
    """Run a server's coroutine on uvloop, whose sockets and timers take less of a stream's time than asyncio's."""
    uvloop.run(main)


async def serve(app: web.Application, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    """Serve until SIGTERM or SIGINT, and then drain. A second signal cuts the drain short."""
    state = app[STATE]
    stopping = stop_signal(state.drain.give_up)
    async with running(app) as runner:
        await web.SockSite(runner, listener, backlog=BACKLOG).start()
        on_ready()
        await stopping.wait()
        await state.drain.run(state.settings.drain_seconds)  # Still listening, so that /ready can say why.


def stop_signal(on_repeat: Callable[[], None]) -> asyncio.Event:
    """An event that the first SIGTERM or SIGINT sets. Any later one calls `on_repeat`."""
    stopping = asyncio.Event()

    def on_signal() -> None:
        if stopping.is_set():
            on_repeat()
        stopping.set()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    return stopping


@asynccontextmanager
async def running(app: web.Application) -> AsyncIterator[web.AppRunner]:
    """Start the application, without a socket yet, and stop it on exit."""
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=_LAST_WRITES_SECONDS)
    await runner.setup()
    gc.collect()
    gc.freeze()  # Or each full collection would walk all that was imported, and stall every stream meanwhile.
    try:
        yield runner
    finally:
        await runner.cleanup()
        gc.unfreeze()  # Or extension modules would report leaks at exit.


def _is_our_fault(record: logging.LogRecord) -> bool:
    """False for malformed HTTP and for disconnects, with which anyone could fill the log."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError | ConnectionResetError)
