"""Reads a backend's reply as it passes through the gateway."""

import json
import re
from contextlib import suppress

import orjson

from service.gateway.endpoints import BackendUsage, Endpoint
from service.gateway.proxy.response_ids import ResponseIds
from service.gateway.proxy.sse import data_of, each_event, with_data
from service.protocol.lenient import objects_in, parse_object
from service.protocol.request import Json

DONE = b"[DONE]"
_USAGE = re.compile(rb'"usage"\s*:\s*(?=\{)')  # Within a string, the quotes would be escaped.
_MAX_USAGE_BYTES = 4096
# Every key and value that `ReplyReader.event` acts on, in any API. A match in a reply's text only costs a parse.
_SIGNIFICANT = re.compile(
    rb'"(?:(?:usage|finish_reason|error)"(?!: ?null)'
    rb'|response(?:_id|\.(?:completed|incomplete|failed|deleted))?"|previous_response_id"|message_stop")'
)
_ESCAPED_LETTER = re.compile(rb"\\u00(?:2[eE]|5[fF]|[67])")  # JSON may spell any of those words with these.


class ReplyReader:
    """Tracks a reply's usage and whether it is complete. What needs no change is passed on byte for byte.

    `choices` is how many must finish in a stream that has no [DONE]. `sealing` signs the IDs of stored responses.
    """

    def __init__(
        self, endpoint: Endpoint, choices: int, hide_usage: bool = False, sealing: tuple[ResponseIds, str] | None = None
    ) -> None:
        self._endpoint, self._unfinished, self._hide_usage, self._sealing = endpoint, choices, hide_usage, sealing
        self.counts = BackendUsage()
        self.complete = False
        self.failed = False  # The backend has sent an error event, which the client has been passed.
        self.rewrites = sealing is not None  # Whether a whole reply must be parsed before any of it is sent.
        self.held_bytes = 0  # Of a stream, that it keeps until the end.
        self._tail = b""

    def whole(self, document: Json, raw: bytes) -> bytes:
        self.complete = True
        return orjson.dumps(document) if self._inspect(document) else raw

    def unparsed(self, piece: bytes) -> None:
        """Look for the usage in the next piece of a whole reply that is too long to parse."""
        window = self._tail + piece
        self._tail = window[-_MAX_USAGE_BYTES:]
        for start in [found.end() for found in _USAGE.finditer(window)][-1:]:
            with suppress(ValueError, RecursionError):  # It may end in the next piece.
                usage, _ = json.JSONDecoder().raw_decode(window[start : start + _MAX_USAGE_BYTES].decode("latin-1"))
                self.counts = self.counts.updated(self._endpoint.counts(usage))

    def end_unparsed(self) -> bool:
        """Note that such a reply has ended. Returns whether it ends as an object does."""
        self.complete = self._tail.rstrip().endswith(b"}")
        return self.complete

    def ignores(self, events: bytes) -> bool:
        """Whether it is sure, without a parse, that some whole events need no change and tell it nothing."""
        return not (_SIGNIFICANT.search(events) or DONE in events or _ESCAPED_LETTER.search(events))

    def events(self, raw: bytes) -> bytes:
        """What to send for some whole events. It is what `event` makes of each, but most are not parsed."""
        if self.ignores(raw):
            return raw
        return b"".join([one if self.ignores(one) else self.event(one) for one in each_event(raw)])

    def event(self, raw: bytes) -> bytes:
        data = self._parse(raw)
        changed = self._inspect(data)
        if self._hide_usage and data.get("usage") and data.get("choices") == []:
            return b""
        return with_data(raw, orjson.dumps(data)) if changed else raw

    def end(self) -> bytes:
        """Note that the stream has ended cleanly. Returns any bytes that are still to be sent."""
        self.complete |= self._unfinished <= 0
        return b""

    def _parse(self, event: bytes) -> Json:
        """An event's data. Notes whether it ends the stream, or one of its choices."""
        written = data_of(event)
        data = parse_object(written)
        self.failed |= self._endpoint.is_failure(data)
        self.complete |= written.strip() == DONE or self._endpoint.is_last(data)
        self._unfinished -= sum(1 for choice in objects_in(data.get("choices")) if choice.get("finish_reason"))
        return data

    def _inspect(self, document: Json) -> bool:
        """Record the usage, and seal IDs in place. Returns whether the document changed."""
        changed = self._sealing is not None and self._sealing[0].seal_within(document, self._sealing[1])
        if usage := self._endpoint.usage_in(document):
            changed |= self._endpoint.clamp_cached(usage)
            self.counts = self.counts.updated(self._endpoint.counts(usage))
        return changed
