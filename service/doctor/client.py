"""The doctor's HTTP client, and the admin key that it sends."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple, Self

import aiohttp
import orjson

from dedup import DedupError
from dedup.files import read_text
from service.audit.client.address import api_root
from service.audit.client.json_fields import dig
from service.audit.client.keys import ApiKeys, Tenant
from service.doctor.results import Advice

KEY_VARIABLE = "DOCTOR_KEY"  # Not DEDUP_..., for which `dedup serve` would warn of an unknown setting.
CONNECT_SECONDS = 10
ANSWER_SECONDS = 40  # Longer than a server waits for a locked vocabulary.
MAX_ANSWER_BYTES = 64 << 20
_MAX_KEY_CHARACTERS = 16_384


class ExaminationError(Exception):
    """The server gave no answer that the doctor can go on with."""

    def __init__(self, message: str, remedy: str) -> None:
        super().__init__(message)
        self.advice = Advice(message, remedy)


class ServerAnswer(NamedTuple):
    """A response's status, and its JSON if it has any."""

    status: int
    document: object

    def error(self, field: str) -> str | None:
        value = dig(self.document, "error", field)
        return value if isinstance(value, str) else None


class DoctorClient:
    """Sends requests to one address. It follows no redirect, so the key goes nowhere else."""

    def __init__(self, root: str, key: str | None) -> None:
        self.root, self.has_key, self._key = root, key is not None, key
        self._keys = ApiKeys({Tenant.A: key} if key else {})

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    def quote(self, text: str) -> str:
        """Text from the server as one short line, without the key."""
        return self._keys.redact(text)

    async def call(
        self, path: str, body: object = None, *, with_key: bool = True, seconds: float = ANSWER_SECONDS
    ) -> ServerAnswer:
        """POST `body`, or GET without one. Raises `ExaminationError` if no whole answer comes."""
        headers = {"Authorization": f"Bearer {self._key}"} if with_key and self._key else {}
        content, document = bytearray(), None
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                self.root + path,
                json=body,
                headers=headers,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=seconds, connect=CONNECT_SECONDS),
            ) as response:
                async for part in response.content.iter_any():
                    content += part
                    if len(content) > MAX_ANSWER_BYTES:
                        message = f"The answer from {path} is past {MAX_ANSWER_BYTES >> 20} MiB"
                        raise ExaminationError(message, "Check that the URL is that of `dedup serve`.")
        except (aiohttp.ClientError, TimeoutError, UnicodeError) as error:
            raise self._no_answer(path, error, seconds) from None
        if 300 <= response.status < 400:
            place = self.quote(response.headers.get("Location", "another address"))
            raise ExaminationError(f"{path} redirects to {place}", "Give the server's final URL.")
        with suppress(orjson.JSONDecodeError):
            document = orjson.loads(content)
        return ServerAnswer(response.status, document)

    def _no_answer(self, path: str, error: Exception, seconds: float) -> ExaminationError:
        remedy = "Start `dedup serve`, or correct the URL. A gateway opens its port once it has probed its backends."
        if isinstance(error, aiohttp.ClientSSLError):
            cause = str(error)
            remedy = "The server itself speaks plain HTTP. For a proxy with your own CA, set SSL_CERT_FILE."
        elif isinstance(error, aiohttp.ConnectionTimeoutError):
            cause = f"no connection within {CONNECT_SECONDS} s"
        elif isinstance(error, TimeoutError):
            cause, remedy = f"it took over {seconds:g} s", "See the server's log, and its load on the admin page."
        elif isinstance(error, aiohttp.ClientConnectorError) and isinstance(error.os_error, ConnectionError):
            cause = os.strerror(error.errno) if error.errno else "the connection failed"
        else:
            cause = str(error) or type(error).__name__
        return ExaminationError(self.quote(f"No answer from {self.root}{path}: {cause}"), remedy)


def server_root(url: str) -> str:
    """The server's own root, from its URL, its API's or its admin page's."""
    root = api_root(url)
    return root[: root.rindex("/v1")].removesuffix("/admin")


def read_admin_key(file: str | None, environment: Mapping[str, str]) -> str | None:
    """None if no key is given, as for a server without keys."""
    try:
        key = (environment.get(KEY_VARIABLE, "") if file is None else read_text(file, _MAX_KEY_CHARACTERS)).strip()
    except DedupError as error:
        # Without the path, which is the key itself if that was given by mistake.
        cause = error.__cause__.strerror if isinstance(error.__cause__, OSError) else None
        raise DedupError(f"can't read the key file: {cause or 'it is not a short text'}") from None
    if (key or file is not None) and not re.fullmatch("[!-~]+", key):
        raise DedupError("the admin key must be one word of printable ASCII, with nothing around it")
    return key or None
