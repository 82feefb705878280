"""Parses a client's JSON within limits on its nesting and on its number of values, which decide what it costs."""

import gc
from typing import Any, NamedTuple

import numpy as np
import orjson

from dedup.errors import PromptTooLongError
from dedup.requests.chat import parse_arguments
from dedup.text.messages import require_bounded
from service.protocol.errors import ApiError
from service.protocol.request import Json

MAX_NESTING = 64
MAX_STRUCTURES = (
    200_000  # Objects, arrays and keys. Each is validated in Python, while other requests wait for the GIL.
)
MAX_VALUES = 1_500_000  # Enough for the longest prompt as token IDs.
_SHORT_BYTES = 8192  # Up to here, numpy's calls cost more than its counting saves.
_VALUE_BYTES = 64  # What Python spends on a parsed value, beside its text.


class _Counts(NamedTuple):
    structures: int
    values: int


def parsed_bytes(data: bytes | bytearray) -> int:
    """An estimate of the memory that JSON takes once parsed. Raises `ApiError` if it has too many values."""
    counts = _count(data)  # Too high, if strings hold punctuation, but quick.
    if counts.structures > MAX_STRUCTURES or counts.values > MAX_VALUES:
        counts = _count(_outside_strings(data))
    if counts.structures > MAX_STRUCTURES:
        raise _too_many(f"{MAX_STRUCTURES:,} objects, arrays and keys")
    if counts.values > MAX_VALUES:
        raise _too_many(f"{MAX_VALUES:,} values")
    return len(data) + counts.values * _VALUE_BYTES


def decode_arguments(messages: list[Json]) -> list[Json]:
    """Parse the arguments of the messages' tool calls in place, within limits.

    They are JSON inside the body's strings, which `parsed_bytes` has not counted. Raises `PromptError` for too much.
    """
    functions = [call["function"] for message in messages for call in message.get("tool_calls", ())]
    texts = [function["arguments"].encode() for function in functions if isinstance(function["arguments"], str)]
    # Strings are left out text by text, or an open quote in one would hide the next.
    counts = (_count(b"".join(map(part, texts))).values for part in (bytes, _outside_strings))
    if texts and all(count > MAX_STRUCTURES for count in counts):
        raise PromptTooLongError(
            f"the tool calls' arguments hold more than the limit of {MAX_STRUCTURES:,} JSON values"
        )
    require_bounded(parse_arguments(messages), None)
    return messages


def parse_body(data: bytes | bytearray) -> dict[str, Any]:
    """The object in a body that has passed `parsed_bytes`."""
    try:
        body = orjson.loads(data)
    except orjson.JSONDecodeError as error:
        if any(word in error.msg for word in ("depth", "recursion", "memory")):  # The last is for unclosed levels.
            raise _too_deep() from None
        raise ApiError(400, f"the body is not valid JSON: {error}", code="invalid_json") from None
    if not isinstance(body, dict):
        raise ApiError(400, "the body must be a JSON object", code="invalid_json")
    level: list[Any] = [body]
    for _ in range(MAX_NESTING):
        if not (level := gc.get_referents(*level)):  # What the objects and arrays hold, without a loop in Python.
            return body
    if any(type(value) in (dict, list) for value in level):
        raise _too_deep()
    return body


def _count(data: bytes | bytearray) -> _Counts:
    if len(data) <= _SHORT_BYTES:
        *structures, commas = map(data.count, b"{[:,")
    else:
        codes = np.frombuffer(data, dtype=np.uint8)  # `bytes.count` is slower, and holds the GIL, which streams need.
        *structures, commas = (int(np.count_nonzero(codes == code)) for code in b"{[:,")
    return _Counts(sum(structures), sum(structures) + commas)


def _outside_strings(data: bytes | bytearray) -> bytes:
    unescaped = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), dtype=np.uint8)
    return unescaped[~np.logical_xor.accumulate(unescaped == ord('"'))].tobytes()


def _too_deep() -> ApiError:
    return ApiError(400, f"the body nests deeper than the limit of {MAX_NESTING} levels", code="body_too_deep")


def _too_many(what: str) -> ApiError:
    return ApiError(400, f"the body holds more than the limit of {what}", code="body_too_complex")
