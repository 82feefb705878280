"""Tests whether a backend isolates its prefix cache by salt: sends one random prompt under several, and counts hits.

Each endpoint is probed separately: llama.cpp, for one, obeys `cache_prompt` on three and ignores it on the fourth.
"""

import secrets
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from service.gateway.backends.client import MAX_FETCHED_BYTES, BackendClient, read_at_most
from service.gateway.backends.info import BackendInfo, UnhealthyError
from service.gateway.endpoints import CHAT, COMPLETIONS, RESPONSES, Endpoint
from service.protocol.lenient import parse_object
from service.protocol.request import Json
from service.tenancy.salts import SaltMaker

Isolation = Literal[
    "salted",  # It hits under the same salt only.
    "uncached",  # It hits under any salt, but not if told `cache_prompt: false`.
    "pooled",  # It hits under any salt.
    "unverified",  # It reports no hit, so nothing is known of its cache.
    "absent",  # It does not serve the endpoint.
]
CACHE_OFF = {"cache_prompt": False}
_CACHE_ON = {"cache_prompt": True}
# SGLang deals requests out to its data-parallel ranks in turn, and each has a cache of its own.
_ONE_RANK = {"X-Data-Parallel-Rank": "0"}

_ASSUMED_BLOCK = 512
_LEAST_WORDS = 48
_TEMPLATE_TOKENS = 96
_CHANCE_TOKENS = 4  # An earlier probe may have started with the same few letters.
# Single letters are one token each in most tokenizers, and two in the rest.
_LETTERS = "abcdefghijklmnopqrstuvwxyz"


@dataclass(frozen=True)
class ProbeResult:
    """How one endpoint isolates its cache, and the evidence."""

    isolation: Isolation
    seen: str  # For the log. It follows "the probe saw".
    is_assumed: bool = False  # It is served on weaker evidence than a hit.

    @property
    def is_settled(self) -> bool:
        """False if a passing fault could have caused it, such as an error or a busy cache's evictions."""
        return self.isolation not in ("unverified", "absent")


class _RefusedError(Exception):
    """The backend refuses a probe. The argument is the status."""


async def probe(client: BackendClient, info: BackendInfo, endpoint: Endpoint) -> ProbeResult:
    """How one endpoint isolates its cache. Raises `UnhealthyError` if the backend is too unwell to tell."""
    trial = _Trial(client, info, endpoint, {})
    try:
        finding = await trial.run()
    except _RefusedError as refused:  # As for chat with a model that has no template.
        return ProbeResult("absent", f"status {refused}")
    if finding.isolation != "unverified":
        return finding
    # vLLM reports no hits by default. Refusing an empty salt at least shows that this route reads the field.
    if info.is_vllm and await trial.refuses_empty_salt():
        return ProbeResult("salted", f"{finding.seen}, but a vLLM that refuses an empty salt", is_assumed=True)
    if trial.has_counts:  # llama.cpp's cache may be off by default.
        with suppress(_RefusedError):
            if (retried := await _Trial(client, info, endpoint, _CACHE_ON).run()).isolation != "unverified":
                return retried
    return finding


class _Trial:
    """One random prompt, to be sent under several salts."""

    def __init__(self, client: BackendClient, info: BackendInfo, endpoint: Endpoint, options: Json) -> None:
        model, served = next(iter(info.models.items()))
        words = max(2 * (info.block_tokens or _ASSUMED_BLOCK), _LEAST_WORDS)
        if info.is_sglang:  # A recurrent model hits only where a state was kept, however small its pages are.
            words = max(words, 2 * _ASSUMED_BLOCK)
        if room := min(filter(None, (served.context, info.kv_tokens)), default=None):
            words = min(words, max((room - _TEMPLATE_TOKENS) // 2, room // 4))
        text = " ".join(secrets.choice(_LETTERS) for _ in range(words))
        self._client, self._endpoint, self._words = client, endpoint, words
        self._body = {"model": model, **_probe_body(endpoint, text), **options}
        self._headers, self._advice = _ONE_RANK if info.is_sglang else None, _how_to_report_hits(info)
        self._salts = SaltMaker.one_off()
        self.has_counts = False  # Whether any reply had a count of cached tokens.

    async def run(self) -> ProbeResult:
        await self._hit("owner")
        # Two strangers, lest a busy cache evict the prompt in between.
        foreign = await self._hit("stranger") or await self._hit("another")
        if not foreign:
            if not (own := await self._hit("owner")):
                if self.has_counts:
                    return ProbeResult("unverified", "no hit reported for a repeated prompt")
                return ProbeResult("unverified", f"no count of cached tokens{self._advice}")
            # Where one address leads to several caches, the strangers may just have met empty ones.
            if not (foreign := await self._hit("latecomer")):
                return ProbeResult("salted", f"a hit of {own:,} tokens under the same salt, and none under others")
        seen = f"a hit of {foreign:,} tokens under another salt"
        if await self._misses_with_cache_off():
            return ProbeResult("uncached", f"{seen}, which cache_prompt: false removed")
        return ProbeResult("pooled", f"{seen}, which cache_prompt: false did not remove")

    async def refuses_empty_salt(self) -> bool:
        status, _ = await self._client.fetch(self._endpoint.path, self._body | {"cache_salt": ""})
        return status == 400

    async def _misses_with_cache_off(self) -> bool:
        """Whether the prompt that has just hit is now reported to miss, twice."""
        try:
            return [await self._hit(name, CACHE_OFF) for name in ("off", "off again")] == [0, 0]
        except _RefusedError:
            return False

    async def _hit(self, sender: str, options: Json | None = None) -> int | None:
        """The cached tokens if they reach into the random words, else 0. None if the reply has no such count."""
        endpoint, body = self._endpoint, self._body | (options or {}) | {"cache_salt": self._salts.salt(sender)}
        async with self._client.call("POST", endpoint.path, body, self._headers) as response:
            status, reply = response.status, await read_at_most(response, MAX_FETCHED_BYTES)
        if status in (401, 403, 408, 429, 502, 503, 504) or (status == 500 and endpoint in (CHAT, COMPLETIONS)):
            raise UnhealthyError(f"{endpoint.path} answers {status}")
        if status != 200:
            raise _RefusedError(status)
        counts = endpoint.counts(endpoint.usage_in(parse_object(reply)) or {})
        if counts.cached is None:
            return None
        self.has_counts = True
        # The template's own start may hit under any salt, if it is published. The random words can't.
        return counts.cached if counts.cached > max(counts.prompt_tokens - self._words, 0) + _CHANCE_TOKENS else 0


def _how_to_report_hits(info: BackendInfo) -> str:
    """Advice to append to a finding, if the engine is known to count cached tokens only with a flag."""
    if info.is_sglang:
        return " (start SGLang with --enable-cache-report)"
    return " (start vLLM with --enable-prompt-tokens-details)" if info.engine == "vllm" else ""


def _probe_body(endpoint: Endpoint, text: str) -> Json:
    prompt = text if endpoint in (COMPLETIONS, RESPONSES) else [{"role": "user", "content": text}]
    unstored = {"store": False} if endpoint is RESPONSES else {}
    return {endpoint.prompt_field: prompt, endpoint.limit_fields[0]: 1, "temperature": 0, **unstored}
