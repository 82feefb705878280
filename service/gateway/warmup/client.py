"""The HTTP requests that warm a replica."""

import asyncio
from collections.abc import Mapping
from typing import Any

import aiohttp
import orjson

from service.gateway.backends.client import read_at_most
from service.protocol.request import Json
from service.protocol.warmup import VERSION, WarmupReceipt
from service.tenancy.salts import Salts

MAX_REPLY_BYTES = 16 * 2**20  # Room for the IDs of two million tokens.
_TIMEOUT = aiohttp.ClientTimeout(total=600, sock_connect=10)  # A long opening may queue behind tenants' requests.
NO_CONNECTOR = (
    "it runs no connector, so each tenant computes published text for itself. If it does run one, that has another "
    f"vocabulary or does not speak version {VERSION}"
)


class WarmupError(Exception):
    """A replica can't be warmed just now. The message is for the operator, and quotes neither text nor salt."""


class WarmupClient:
    """An HTTP client for warming one model on one replica. Every failed request raises `WarmupError`."""

    def __init__(
        self, session: aiohttp.ClientSession, url: str, model: str, headers: Mapping[str, str], salts: Salts
    ) -> None:
        self.url = url
        self.model = model
        self._root = url.rstrip("/").removesuffix("/v1")
        self._session = session
        self._headers = dict(headers)
        self._salts = salts

    async def tokenize(self, prompt: str | Json) -> list[int]:
        """The replica's own token IDs for a text as it is, or for a chat's body under its chat template."""
        body = {"prompt": prompt, "add_special_tokens": False} if isinstance(prompt, str) else prompt
        tokens = (await self._post("/tokenize", **body)).get("tokens")
        if not isinstance(tokens, list):
            raise WarmupError("/tokenize gave no tokens")
        return tokens

    async def warm_up(self, tokens: list[int]) -> WarmupReceipt:
        """Have the replica prefill `tokens` under the salt that marks a warm-up."""
        salt = await asyncio.to_thread(self._salts.for_warm_up)
        reply = await self._post("/v1/completions", prompt=tokens, max_tokens=1, temperature=0, cache_salt=salt)
        receipt = WarmupReceipt.from_params(reply.get("kv_transfer_params"))
        if receipt is None:
            raise WarmupError(NO_CONNECTOR)
        return receipt

    async def _post(self, path: str, **body: object) -> dict[str, Any]:
        try:
            async with self._session.post(
                self._root + path,
                json={"model": self.model, **body},
                headers=self._headers,
                timeout=_TIMEOUT,
                allow_redirects=False,
            ) as response:
                if response.status != 200:
                    raise WarmupError(f"{path} answered with status {response.status}")
                reply = orjson.loads(await read_at_most(response, MAX_REPLY_BYTES))
        except (aiohttp.ClientError, TimeoutError, orjson.JSONDecodeError) as error:
            raise WarmupError(f"{path} failed with {type(error).__name__}") from None
        if not isinstance(reply, dict):
            raise WarmupError(f"{path} gave no JSON object")
        return reply
