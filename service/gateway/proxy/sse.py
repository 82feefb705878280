"""Splits a backend's stream into server-sent events. It works on bytes, so that no character is decoded in halves."""

import re
from collections.abc import Iterator

MAX_EVENT_BYTES = 64 * 2**20

_BLANK_LINE = re.compile(rb"(?:\r\n?+|\n)(?:\r\n?+|\n)")  # Without {2}, so that `re` skips ahead to a line's end.
USUAL_ENDINGS = (b"}\n\n", b"}\r\n\r\n", b"]\n\n")  # Engines write each event whole, so most pieces end so.
_DATA = re.compile(rb"(?:^|(?<=[\r\n]))data: ?([^\r\n]*)")


class EventTooLargeError(Exception):
    """An event has grown past `MAX_EVENT_BYTES`, which is the argument."""


class EventSplitter:
    """An incremental, linear-time splitter. What it returns and its `rest`, joined, are exactly what was fed."""

    def __init__(self) -> None:
        self._held = bytearray()

    @property
    def rest(self) -> bytes:
        return bytes(self._held)

    @property
    def held_bytes(self) -> int:
        return len(self._held)

    def feed(self, piece: bytes) -> bytes:
        """The whole events that this piece completes, unsplit."""
        if not self._held and piece.endswith(USUAL_ENDINGS):
            return piece
        searched = max(len(self._held) - 3, 0)
        self._held += piece
        end = max((blank.end() for blank in _BLANK_LINE.finditer(self._held, searched)), default=0)
        events = bytes(self._held[:end])
        del self._held[:end]
        if len(self._held) > MAX_EVENT_BYTES:
            raise EventTooLargeError(MAX_EVENT_BYTES)
        return events


def each_event(events: bytes) -> Iterator[bytes]:
    start = 0
    for blank in _BLANK_LINE.finditer(events):
        yield events[start : (start := blank.end())]


def data_of(event: bytes) -> bytes:
    return b"\n".join(_DATA.findall(event))


def with_data(event: bytes, data: bytes) -> bytes:
    """The event with its data replaced, and its other fields kept."""
    others = [line for line in event.splitlines() if line and not line.startswith(b"data:")]
    return b"\n".join([*others, b"data: " + data]) + b"\n\n"
