"""Writes server-sent events (SSE), and gives up on a client that stops reading."""

import asyncio
from collections.abc import Awaitable

import orjson
from aiohttp import web

from service.protocol.errors import ApiError, error_body
from service.protocol.request import Json

WRITE_SECONDS = 60
_UNBLOCKED_BYTES = 16 * 2**10  # Well below the 64 KiB that a transport buffers before it makes a writer wait.
_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-store",
    "X-Accel-Buffering": "no",  # Or nginx would hold the events back.
}


def event(data: Json, name: str | None = None) -> bytes:
    return (f"event: {name}\n".encode() if name else b"") + b"data: " + orjson.dumps(data) + b"\n\n"


def error_event(error: ApiError, path: str, events_sent: int = 0) -> bytes:
    """The event that ends a failed stream, in the shape of the API at `path`."""
    body = error_body(error, path)
    if path == "/v1/responses":  # The API's own event is flat, but its client raises only for one with `error`.
        return event({**body["error"], **body, "type": "error", "sequence_number": events_sent}, "error")
    return event(body, "error" if path == "/v1/messages" else None)


async def within_write_limit(request: web.Request, writing: Awaitable[None]) -> None:
    """Await a write. If the client takes too long to read it, drop the connection and raise `ConnectionError`."""
    try:
        async with asyncio.timeout(WRITE_SECONDS):
            await writing
    except TimeoutError:
        if request.transport:
            request.transport.abort()
        raise ConnectionResetError("the client has stopped reading") from None


class _EventResponse(web.StreamResponse):
    _send_headers_immediately = False  # They go in one packet with the first event, as aiohttp does for a whole body.


class EventStream:
    """An SSE response. It opens at its first event, so that an earlier failure can still have its own status."""

    def __init__(self, request: web.Request) -> None:
        self._request = request
        self.events_sent = 0
        self.response = _EventResponse(headers=_HEADERS)
        self._chunked_to: asyncio.Transport | None = None  # Once the response is open, if it is sent in chunks.

    async def send(self, events: bytes) -> None:
        if not events:
            return
        self.events_sent += events.count(b"\n\n")
        if not self.response.prepared:
            await self.response.prepare(self._request)
            if "Transfer-Encoding" in self.response.headers:
                self._chunked_to = self._request.transport
            else:
                self.response.force_close()  # Only that can tell a client of HTTP/1.0 where the stream ends.
        transport = self._request.transport
        if transport and len(events) <= _UNBLOCKED_BYTES and not transport.get_write_buffer_size():
            await self.response.write(events)  # It can't wait, and a timer would cost a third as much as the write.
        else:
            await within_write_limit(self._request, self.response.write(events))

    def send_chunks(self, chunks: bytes, events: bytes) -> bool:
        """Send `events` in the HTTP `chunks` that already hold them, unless that would have to wait."""
        if (transport := self._chunked_to) is None or transport.is_closing() or transport.get_write_buffer_size():
            return False
        self.events_sent += events.count(b"\n\n")
        transport.write(chunks)
        return True
