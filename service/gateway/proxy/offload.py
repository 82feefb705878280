"""Keeps a walk over a large request off the event loop, where it would hold up every stream."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from aiohttp import web

from service.http.body import INLINE_BYTES, body_bytes

_Result = TypeVar("_Result")


async def offloaded(request: web.Request, walk: Callable[[], _Result]) -> _Result:
    """Run `walk`, in a thread if the request's body is large."""
    return walk() if body_bytes(request) <= INLINE_BYTES else await asyncio.to_thread(walk)
