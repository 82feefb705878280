"""The HTTP client for backends. It overrides each aiohttp default that would cut traffic off or mix callers up."""

import errno
import io
import socket
import time
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager

import aiohttp
import orjson
from pydantic import SecretStr

from service.protocol.request import Json

CONNECT_SECONDS = 3  # Before another replica is tried, if there is one.
MAX_FETCHED_BYTES = 4 * 2**20  # Of a reply to the gateway's own request: a list of models, or a probe's.
_KEEP_ALIVE_SECONDS = 4  # vLLM and llama.cpp close an idle connection after 5, which would race with its reuse.
_READ_BUFFER_BYTES = 64 * 2**10  # With twice this unread, a backend is made to wait for a slow client.
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, socket.EAI_AGAIN)

NETWORK_ERRORS = (aiohttp.ClientError, TimeoutError)


class OversizedReplyError(aiohttp.ClientPayloadError):
    """A backend's reply is longer than its reader's limit."""


class Connections:
    """The connections to all backends: `pooled` ones are kept alive, and `fresh` ones carry one request.

    A backend may close a pooled connection just as a request is sent on it. That can't happen to a fresh one.
    """

    def __init__(self, idle_seconds: float, dead_seconds: float) -> None:
        self.pooled = _session(aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS))
        self.fresh = _session(aiohttp.TCPConnector(limit=0, force_close=True))
        self.unseen_seconds = min(idle_seconds / 100, 1)  # How long a splice may keep a stream's events from aiohttp.
        self.patient = aiohttp.ClientTimeout(connect=dead_seconds, sock_read=idle_seconds + self.unseen_seconds)
        self.hasty = aiohttp.ClientTimeout(connect=CONNECT_SECONDS, sock_read=idle_seconds + self.unseen_seconds)

    async def close(self) -> None:
        await self.pooled.close()
        await self.fresh.close()


class BackendClient:
    """The HTTP client for one backend, with that backend's API key."""

    def __init__(self, connections: Connections, url: str, key: SecretStr | None) -> None:
        self._connections = connections
        self.url, self.unseen_seconds = url, connections.unseen_seconds
        self.credentials = {"Authorization": f"Bearer {key.get_secret_value()}"} if key else {}
        self.heard_at = time.monotonic()  # When the backend last showed that it is at work.

    def heard(self) -> None:
        self.heard_at = time.monotonic()

    def call(
        self,
        method: str,
        path: str,
        body: Json | None = None,
        headers: Mapping[str, str] | None = None,
        query: Mapping[str, str] | None = None,
        *,
        fresh: bool = True,
        hasty: bool = False,
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """Send a request. Leaving the block early closes the connection, which makes the engine abort the request.

        A caller that can send it again may do without a `fresh` connection. One that has another replica to go to
        may be `hasty`, and wait only `CONNECT_SECONDS` for a connection.
        """
        own = {"Content-Type": "application/json", **self.credentials}
        connections = self._connections
        return (connections.fresh if fresh else connections.pooled).request(
            method,
            self.url + path,
            data=None if body is None else _payload(body),
            headers={**(headers or {}), **own},
            params=query,
            allow_redirects=False,
            timeout=connections.hasty if hasty else connections.patient,
        )

    def get(self, path: str) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        return self.call("GET", path, fresh=False)  # aiohttp itself repeats a GET that meets a closed connection.

    async def fetch(self, path: str, body: Json | None = None) -> tuple[int, bytes]:
        async with self.get(path) if body is None else self.call("POST", path, body) as response:
            return response.status, await read_at_most(response, MAX_FETCHED_BYTES)


async def read_at_most(response: aiohttp.ClientResponse, limit: int) -> bytes:
    """A reply's whole body. Raises `OversizedReplyError` past `limit`, which counts bytes after decompression."""
    data = bytearray()
    async for piece in response.content.iter_any():
        data += piece
        if len(data) > limit:
            raise OversizedReplyError(f"{response.url.path} answers with more than {limit:,} bytes")
    return bytes(data)


def never_connected(error: BaseException | None) -> bool:
    return isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)


def was_closed(error: BaseException | None) -> bool:
    """Whether the connection ended before any reply, as a pooled one does that the backend has just given up."""
    closed = aiohttp.ServerDisconnectedError | aiohttp.ClientOSError | aiohttp.ClientConnectionResetError
    return isinstance(error, closed) and not never_connected(error)


def is_unreachable(error: BaseException | None) -> bool:
    """Whether an error proves that a backend is down. A timeout does not, nor does a shortage on this machine."""
    return isinstance(error, aiohttp.ClientConnectorError) and error.errno not in (*_SHORTAGES, errno.ETIMEDOUT)


def _session(connector: aiohttp.TCPConnector) -> aiohttp.ClientSession:
    """The connector has no limit, since `max_queued` is the bound, and a wait for it would count as connecting."""
    return aiohttp.ClientSession(
        connector=connector,
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"Accept-Encoding": "identity", "User-Agent": "token-dedup"},
        read_bufsize=_READ_BUFFER_BYTES,
    )


def _payload(body: Json) -> bytes | io.BytesIO:
    """A large body goes as a file, since aiohttp warns of more than a mebibyte that it can't send in pieces."""
    data = orjson.dumps(body)
    return data if len(data) <= 2**20 else io.BytesIO(data)
