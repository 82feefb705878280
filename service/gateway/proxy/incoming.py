"""Receives a backend's reply within the limits on memory, and names the ways in which a backend can fail."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager

from aiohttp import ClientResponse

from service.gateway.backends.client import NETWORK_ERRORS, BackendClient, never_connected
from service.gateway.budget import FREE_BYTES, Reservation
from service.gateway.proxy.splice import Splice
from service.protocol.errors import ApiError

MAX_REPLY_BYTES = 64 * 2**20  # That one reply may hold at a time, whatever the budget.


class BackendError(Exception):
    """A backend's failure. Its `__cause__` is the network error, if any. No message names the backend.

    It `is_final` if another attempt would only repeat the cost.
    """

    def __init__(self, status: int, message: str, code: str, *, is_final: bool = False) -> None:
        self.refusal = ApiError(status, message, code=code, retry_after=1 if status == 503 else None)
        self.is_final = is_final

    @classmethod
    def of(cls, error: BaseException) -> "BackendError":
        if never_connected(error):
            return cls(502, "the backend can't be reached", "backend_unreachable")
        if isinstance(error, TimeoutError):
            return cls(504, "the backend has been silent for too long", "backend_timeout", is_final=True)
        return cls(502, "the backend broke off before its reply was complete", "backend_broke")

    @classmethod
    def too_large(cls, what: str, limit: int) -> "BackendError":
        message = f"the backend's {what} is past the limit of {limit:,} bytes"
        return cls(502, message, "backend_broke", is_final=True)


class IncomingReply:
    """A backend's reply whose headers have arrived. Its methods raise `BackendError`."""

    def __init__(self, answer: ClientResponse, client: BackendClient, reservation: Reservation) -> None:
        self.status, self.headers, self.content_type = answer.status, answer.headers, answer.content_type
        self.reservation = reservation
        self._answer, self._content, self._client = answer, answer.content, client
        self._read_bytes = 0
        self._splice: Splice | None = None

    async def read(self) -> bytes:
        """The next piece, decompressed, or nothing at the end."""
        try:
            piece = await self._content.readany()
        except NETWORK_ERRORS as error:
            raise BackendError.of(error) from error
        self._client.heard()
        self._read_bytes += len(piece)
        return piece

    def splice(self, relay: Callable[[bytes, bytes], bool]) -> None:
        """Note that all that was read has been sent. Until more is to be read, `relay` is offered what arrives."""
        connection = self._answer.connection  # None once the reply has ended.
        if self._splice is None and connection and connection.transport and "Content-Encoding" not in self.headers:
            self._splice = Splice(connection.transport, self._content, relay, self._client.unseen_seconds)
        if self._splice:
            self._splice.sent_bytes = self._read_bytes

    async def read_start(self, limit: int) -> tuple[bytearray, bool]:
        """Read until the reply ends, passes `limit` or fills the budget. Returns that, and whether it is all."""
        data = bytearray()
        while piece := await self.read():
            data += piece
            if len(data) > limit or not self.reservation.resize(len(data)):
                return data, False
        return data, True

    async def read_whole(self) -> bytes:
        data = bytearray()
        while piece := await self.read():
            data += piece
            self.hold(len(data))
        return bytes(data)

    def hold(self, size: int) -> None:
        """Record that `size` bytes of this reply must be in memory."""
        if size <= FREE_BYTES and not self.reservation.charged:
            return
        if size > MAX_REPLY_BYTES:
            raise BackendError.too_large("reply", MAX_REPLY_BYTES)
        if not self.reservation.resize(size):
            message = "the reply does not fit in this tenant's share of reply_buffer_bytes"
            raise BackendError(503, message, "overloaded", is_final=True)


@asynccontextmanager
async def receiving(
    call: AbstractAsyncContextManager[ClientResponse], client: BackendClient, reservation: Reservation
) -> AsyncIterator[IncomingReply]:
    """Send a request, and turn only its own network errors into `BackendError`.

    Those raised inside the block are left alone, since aiohttp raises the same ones for a client that has left.
    """
    async with AsyncExitStack() as stack:
        try:
            answer = await stack.enter_async_context(call)
        except NETWORK_ERRORS as error:
            raise BackendError.of(error) from error
        stack.callback(reservation.resize, 0)
        yield IncomingReply(answer, client, reservation)
