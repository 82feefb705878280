"""Passes accepted connections from the supervisor to its workers, as file descriptors on a Unix socket.

Workers that accepted for themselves would get unequal shares: the first to wake takes a whole burst. With a socket
each and SO_REUSEPORT, the kernel would go on giving connections to one that hangs.
"""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import suppress

_RETRY_SECONDS = 0.05
_log = logging.getLogger(__name__)


async def deal(listener: socket.socket, takers: Callable[[], list[socket.socket]]) -> None:
    """Accept connections until cancelled, and give them to `takers` in turn. While there is none, they wait."""
    loop, turn, has_warned = asyncio.get_running_loop(), 0, False
    listener.setblocking(False)
    while True:
        try:
            connection, _ = await loop.sock_accept(listener)
        except OSError as error:  # Such as too many open files.
            if not has_warned:
                _log.warning("a connection could not be accepted: %s", error.strerror)
            has_warned = True
            await asyncio.sleep(_RETRY_SECONDS)
            continue
        with connection:
            turn += 1
            while not _give(connection, takers(), turn):
                await asyncio.sleep(_RETRY_SECONDS)


class ConnectionTaker:
    """Serves the connections that arrive on `end`, each with a new protocol."""

    def __init__(self, end: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> None:
        self._end, self._protocol = end, protocol
        self._loop = asyncio.get_running_loop()
        self._starting: set[asyncio.Task[None]] = set()
        end.setblocking(False)
        self._loop.add_reader(end, self._take)

    async def close(self) -> None:
        self._loop.remove_reader(self._end)
        await asyncio.gather(*self._starting)

    def _take(self) -> None:
        with suppress(BlockingIOError):
            mark, descriptors, _, _ = socket.recv_fds(self._end, 1, 1)
            if not mark:
                self._loop.remove_reader(self._end)
            for descriptor in descriptors:  # There is none if this process has too many open files.
                self._starting.add(task := asyncio.create_task(self._serve(descriptor)))
                task.add_done_callback(self._starting.discard)

    async def _serve(self, descriptor: int) -> None:
        connection = socket.socket(fileno=descriptor)
        try:
            await self._loop.connect_accepted_socket(self._protocol, connection)
        except OSError:  # Its client has left already.
            connection.close()


def _give(connection: socket.socket, takers: list[socket.socket], turn: int) -> bool:
    for at in range(turn, turn + len(takers)):
        with suppress(OSError):  # That worker has just ended, or has hundreds of connections waiting.
            socket.send_fds(takers[at % len(takers)], [b"+"], [connection.fileno()])
            return True
    return False
