"""Copies a stream's ordinary events from the backend's socket to the client's, without waking the request's task.

Most of what aiohttp spends on an event goes into taking it out of its HTTP chunk, resuming a stack of coroutines and
putting it into another chunk. An event that needs no change can keep the chunk that it came in.
"""

import asyncio
import time
from collections.abc import Callable

from aiohttp import StreamReader

_MAX_BYTES = 64 * 2**10  # A longer read is left to the task, which writes it no faster than the client reads.


class Splice(asyncio.Protocol):
    """Stands between a backend's connection and aiohttp's parser, until the reply's `content` ends.

    A read that consists of whole HTTP chunks is offered to `relay`, with the chunks' payload. If that returns True,
    the parser never sees the read. That is sound only between two chunks, and only once all that the parser has
    produced has been sent. The parser still gets a read every `unseen_seconds`, since it times the backend's silence.
    """

    def __init__(
        self,
        transport: asyncio.Transport,
        content: StreamReader,
        relay: Callable[[bytes, bytes], bool],
        unseen_seconds: float,
    ) -> None:
        parser = transport.get_protocol()
        assert isinstance(parser, asyncio.Protocol)
        self._transport, self._parser, self._content = transport, parser, content
        self._relay, self._unseen_seconds = relay, unseen_seconds
        self._open_until = 0.0  # In the past, unless the parser is known to stand between two chunks.
        self.sent_bytes = 0  # How much of `content` has been dealt with. The reader of `content` keeps it current.
        transport.set_protocol(self)

    def data_received(self, data: bytes) -> None:
        payload, parsed = _payload_of(data), self._content.total_bytes
        is_open = self.sent_bytes == parsed and time.monotonic() < self._open_until
        if is_open and payload and self._relay(data, payload):
            return
        self._parser.data_received(data)
        # Had the parser been inside a chunk, it would have taken some of the framing for payload.
        is_between_chunks = payload and self._content.total_bytes - parsed == len(payload)
        self._open_until = time.monotonic() + self._unseen_seconds if is_between_chunks else 0
        if self._content.is_eof():  # The connection is back in the pool.
            self._transport.set_protocol(self._parser)

    def eof_received(self) -> bool | None:
        return self._parser.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._parser.connection_lost(exc)

    def pause_writing(self) -> None:
        self._parser.pause_writing()

    def resume_writing(self) -> None:
        self._parser.resume_writing()


def _payload_of(data: bytes) -> bytes:
    """The payload of some whole HTTP chunks. Empty for anything else, for the last chunk, and if a payload has CRLF."""
    if len(data) > _MAX_BYTES:
        return b""
    payload, lines = b"", data.split(b"\r\n")
    if lines.pop() or len(lines) % 2:
        return b""
    while lines:
        chunk, size = lines.pop(), lines.pop()
        if not chunk or size != b"%x" % len(chunk):
            return b""
        payload = chunk + payload
    return payload
