"""Forwards a backend's reply, whole or streamed, to the client."""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from aiohttp import web

from service.gateway.endpoints import Endpoint
from service.gateway.proxy.incoming import BackendError, IncomingReply
from service.gateway.proxy.readers import DONE, ReplyReader
from service.gateway.proxy.refusals import as_too_long, message_of
from service.gateway.proxy.sse import USUAL_ENDINGS, EventSplitter, EventTooLargeError, data_of, each_event
from service.protocol.errors import ApiError, error_response
from service.protocol.events import EventStream, error_event, within_write_limit
from service.protocol.lenient import as_object, parse_object

BUFFERED_BYTES = 4 * 2**20  # A longer reply that needs no rewriting is passed on as it arrives.
MAX_ERROR_BYTES = 2**20  # Of a longer error, only the start is quoted.
_WRITE_BYTES = 64 * 2**10  # At a time, or the transport would hold a copy of all that a slow client has not read.
_QUOTED_BYTES = 2000


class ReplyForwarder:
    """Writes a backend's reply to one client, no faster than the client reads.

    Nothing is written before a whole event, a whole reply or `BUFFERED_BYTES` of one has arrived, so until then another
    replica can be tried.
    """

    def __init__(self, request: web.Request, endpoint: Endpoint, salt: str) -> None:
        self._request, self._endpoint, self._salt = request, endpoint, salt.encode()
        self._stream = EventStream(request)
        self._plain: web.StreamResponse | None = None  # A reply that is no stream of events, once it is being written.
        self.first_event_at: float | None = None

    @property
    def started(self) -> bool:
        return self.first_event_at is not None or self._plain is not None

    async def forward(
        self, reply: IncomingReply, reader: ReplyReader, translated: bool = False, may_retry: bool = False
    ) -> web.StreamResponse:
        """Forward one reply. Raises `BackendError` if the backend fails, and `ConnectionError` if the client left.

        With `may_retry`, a 429 or a 5xx is such a failure too.
        """
        if reply.status in (401, 403) or 300 <= reply.status < 400:  # Passed on, it would blame the client's key.
            raise BackendError(502, f"the backend refuses the gateway, with {reply.status}", "backend_refused")
        if reply.status != 200:
            response: web.StreamResponse = await self._read_refusal(reply, translated)
        elif reply.content_type == "text/event-stream":
            response = await self._forward_events(reply, reader, translated)
        else:
            response = await self._read_document(reply, reader)
        if may_retry and is_failure(response.status):
            raise BackendError(502, "the backend failed", "backend_error")
        return await self._write_whole(response) if isinstance(response, web.Response) else response

    async def fail(self, error: BackendError) -> web.StreamResponse:
        """End a stream with an error event, or cut a plain reply off. Before either has started, raise `ApiError`."""
        if not self.started:
            raise error.refusal from None
        if self._plain is not None:
            self._disconnect()
            return self._plain
        with suppress(ConnectionError):
            await self._stream.send(error_event(error.refusal, self._endpoint.path, self._stream.events_sent))
        return self._stream.response

    async def _read_refusal(self, reply: IncomingReply, translated: bool) -> web.Response:
        start, is_whole = await reply.read_start(MAX_ERROR_BYTES)
        raw = self._without_salt(bytes(start))
        if is_whole:
            response = self._refusal(reply.status, raw, reply.content_type, translated)
        else:
            message = f"the backend's error is too long, and starts: {raw[:_QUOTED_BYTES].decode(errors='replace')}"
            response = error_response(ApiError(reply.status, message), self._request.path)
        if "Retry-After" in reply.headers:
            response.headers["Retry-After"] = reply.headers["Retry-After"]
        return response

    async def _read_document(self, reply: IncomingReply, reader: ReplyReader) -> web.StreamResponse:
        if reader.rewrites:
            raw = await reply.read_whole()
        else:
            start, is_whole = await reply.read_start(BUFFERED_BYTES)
            if not is_whole and start.lstrip().startswith(b"{"):
                return await self._pass_on(reply, reader, start)
            raw = bytes(start)
        if not (document := parse_object(raw := self._without_salt(raw))):
            raise BackendError(502, "the backend's reply is not a JSON object", "backend_broke")
        return web.Response(body=reader.whole(document, raw), content_type="application/json")

    async def _pass_on(self, reply: IncomingReply, reader: ReplyReader, unsent: bytearray) -> web.StreamResponse:
        """Forward a whole reply as it arrives. `unsent` is its start, and is used up."""
        self._plain = response = web.StreamResponse(headers={"Content-Type": "application/json"})
        await response.prepare(self._request)
        has_more = True
        while has_more:
            unsent += (piece := await reply.read())
            has_more, data = bool(piece), self._without_salt(bytes(unsent))
            end = max(len(data) - len(self._salt), 0) if has_more else len(data)  # A salt may start in the rest.
            unsent[:], data = data[end:], data[:end]
            reader.unparsed(data)
            await self._write(response.write, data)
            del data
            reply.hold(0)
        if not reader.end_unparsed():
            raise BackendError.of(EOFError())
        return response

    async def _write_whole(self, response: web.Response) -> web.StreamResponse:
        """Write a large body now. aiohttp would do so after the request has given up its place and its reservation."""
        if not isinstance(response.body, bytes) or len(response.body) <= _WRITE_BYTES:
            return response
        self._plain = plain = web.StreamResponse(status=response.status, headers=response.headers)
        plain.content_length = len(response.body)
        await plain.prepare(self._request)
        await self._write(plain.write, response.body)
        return plain

    async def _forward_events(self, reply: IncomingReply, reader: ReplyReader, translated: bool) -> web.StreamResponse:
        splitter, relay = EventSplitter(), partial(self._relay_chunks, reader)
        try:
            while piece := await reply.read():
                reply.hold(splitter.held_bytes + reader.held_bytes + len(piece))
                events = self._without_salt(splitter.feed(piece))
                if self.first_event_at is None and (refusal := self._refusal_among(events, translated)) is not None:
                    return refusal
                events = reader.events(events)
                await self._send(events)
                del piece, events  # They are not held while the next are awaited.
                reply.hold(splitter.held_bytes + reader.held_bytes)
                if self.first_event_at is not None and not (splitter.held_bytes or translated):
                    reply.splice(relay)
        except (BackendError, EventTooLargeError) as error:
            if reader.complete or reader.failed:
                return self._stream.response
            if isinstance(error, EventTooLargeError):
                raise BackendError.too_large("event", *error.args) from None
            raise
        unended = splitter.rest.rstrip() + b"\n\n" if data_of(splitter.rest).strip() == DONE else b""
        await self._send(reader.events(unended) + reader.end())
        if not (reader.complete or reader.failed):
            raise BackendError.of(EOFError())
        return self._stream.response

    def _relay_chunks(self, reader: ReplyReader, chunks: bytes, events: bytes) -> bool:
        """Send HTTP chunks on as they are, if they hold whole events that need no change. Returns whether it did."""
        is_plain = events.endswith(USUAL_ENDINGS) and self._salt not in events and reader.ignores(events)
        return is_plain and self._stream.send_chunks(chunks, events)

    def _refusal_among(self, events: bytes, translated: bool) -> web.Response | None:
        """vLLM opens a stream before it validates, and so refuses in the first event."""
        data = data_of(next(each_event(events), b""))
        status = _status_of_error(data)
        return self._refusal(status, data, "application/json", translated) if status else None

    async def _send(self, events: bytes) -> None:
        if events and self.first_event_at is None:
            self.first_event_at = time.monotonic()
        for start in range(0, len(events), _WRITE_BYTES):
            await self._stream.send(events[start : start + _WRITE_BYTES])

    async def _write(self, write: Callable[[bytes], Awaitable[None]], data: bytes) -> None:
        for start in range(0, len(data), _WRITE_BYTES):
            await within_write_limit(self._request, write(data[start : start + _WRITE_BYTES]))

    def _disconnect(self) -> None:
        if self._request.transport:
            self._request.transport.abort()

    def _refusal(self, status: int, raw: bytes, content_type: str, translated: bool) -> web.Response:
        if too_long := as_too_long(raw, self._endpoint.prompt_field):
            return error_response(too_long, self._request.path)
        if not translated:
            return web.Response(body=raw, status=status, content_type=content_type)
        return error_response(ApiError(status, message_of(raw) or f"the backend answers {status}"), self._endpoint.path)

    def _without_salt(self, data: bytes) -> bytes:
        """Hide the salt, since an engine's error message may quote the whole request body."""
        return data.replace(self._salt, b"hidden")


def is_failure(status: int) -> bool:
    """Whether a status is the backend's fault, so that another replica may do better."""
    return status == 429 or status >= 500


def _status_of_error(data: bytes) -> int | None:
    code = as_object(parse_object(data).get("error")).get("code")
    if as_too_long(data):
        return 400
    return code if type(code) is int and 400 <= code < 600 else None
