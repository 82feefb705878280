"""Reads a request's JSON within the limits on size, memory and time, and writes a response's."""

import asyncio
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import orjson
import zstandard
from aiohttp import hdrs, web
from pydantic import BaseModel, ValidationError

from service.http.workers import Workers
from service.protocol.errors import ApiError
from service.protocol.json_limits import parse_body, parsed_bytes
from service.tenancy.admission import ByteClaim

READ_SECONDS = 60
INLINE_BYTES = 2**20  # In memory. Parsing that much takes about a millisecond, and holds the GIL in any thread.
_ENCODINGS = ("gzip", "deflate", "zstd")

_Result = TypeVar("_Result")
_Model = TypeVar("_Model", bound=BaseModel)


@dataclass(frozen=True)
class BodyAllowance:
    """What reading a request's body is charged to: its claim on memory, and its tenant's share of the threads."""

    claim: ByteClaim
    workers: Workers

    async def run(self, work: Callable[[], _Result], is_quick: bool = False) -> _Result:
        return work() if is_quick else await self.workers.run(self.claim.caller.tenant, work)


ALLOWANCE = web.RequestKey("allowance", BodyAllowance)


async def read_json(request: web.Request) -> dict[str, Any]:
    """The request's body. Each step claims the memory of the next, and the claim lasts until the request ends."""
    allowance = request[ALLOWANCE]
    data: bytes | bytearray = await _read(request, allowance.claim)
    if (encoding := request.headers.get(hdrs.CONTENT_ENCODING, "").lower()) in (*_ENCODINGS, "br"):
        data = await allowance.run(partial(_decompress, data, encoding, request.client_max_size))
        allowance.claim.grow_to(len(data))
    size = await allowance.run(partial(parsed_bytes, data), len(data) <= INLINE_BYTES // 4)
    allowance.claim.grow_to(size)
    return await allowance.run(partial(parse_body, data), size <= INLINE_BYTES)


def body_bytes(request: web.Request) -> int:
    """The memory that the body takes, once `read_json` has parsed it."""
    return request[ALLOWANCE].claim.size


def validated(model: type[_Model], fields: Mapping[str, Any]) -> _Model:
    """Check a body or a query against its model. Raises `ApiError` that names the wrong field."""
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        param = ".".join(map(str, problem["loc"]))[:100]
        cause = "this route has no such field" if problem["type"] == "extra_forbidden" else problem["msg"]
        raise ApiError(400, f"{param}: {cause}", param=param) from None


def json_response(document: object) -> web.Response:
    """A JSON response. `document` may be, or hold, pydantic models."""
    return web.Response(body=orjson.dumps(document, default=dict), content_type="application/json")


async def _read(request: web.Request, claim: ByteClaim) -> bytearray:
    """The body as it was sent. It is claimed as it arrives, so a slow sender holds only what it has sent."""
    limit = request.client_max_size
    if (request.content_length or 0) > limit:
        raise _too_large(limit)
    data = bytearray()
    try:
        async with asyncio.timeout(READ_SECONDS):
            async for piece in request.content.iter_any():
                if len(data) + len(piece) > limit:
                    raise _too_large(limit)
                claim.grow_to(len(data) + len(piece))
                data += piece
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {READ_SECONDS} seconds") from None
    except web.RequestPayloadError:
        raise _garbled() from None
    return data


def _decompress(data: bytes | bytearray, encoding: str, limit: int) -> bytes:
    """aiohttp would do this on the event loop, even for the rest of a body that was refused."""
    if encoding not in _ENCODINGS:
        raise ApiError(415, f"the Content-Encoding {encoding} is not supported, only {', '.join(_ENCODINGS)}")
    try:
        if encoding == "zstd":
            plain, is_whole = zstandard.ZstdDecompressor().stream_reader(data).read(limit + 1), True
        else:
            is_raw = encoding == "deflate" and (not data or data[0] & 0xF != zlib.DEFLATED)  # Some omit zlib's header.
            stream = zlib.decompressobj(-zlib.MAX_WBITS if is_raw else 32 + zlib.MAX_WBITS)
            plain, is_whole = stream.decompress(data, limit + 1), stream.eof and not stream.unused_data
    except (zlib.error, zstandard.ZstdError):
        raise _garbled() from None
    if len(plain) > limit:
        raise _too_large(limit)
    if not is_whole:
        raise _garbled()
    return plain


def _too_large(limit: int) -> ApiError:
    return ApiError(413, f"the body is past the limit of {limit:,} bytes", code="body_too_large")


def _garbled() -> ApiError:
    return ApiError(400, "the body does not match its Content-Encoding or Transfer-Encoding")
