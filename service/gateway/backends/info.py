"""Asks a backend whether it is healthy, which models it serves, and how large its KV cache is."""

import re
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace

from aiohttp import ClientResponse
from prometheus_client.parser import text_string_to_metric_families

from dedup.requests.chat import EngineName
from service.gateway.backends.client import BackendClient
from service.protocol.lenient import as_object, objects_in, parse_object
from service.protocol.request import Json

MAX_METRICS_BYTES = 64 * 2**20  # They are scanned, and not held.
_MAX_LINE_BYTES = 64 * 2**10
_MAX_DIGITS = 18
_BUSY = (408, 429)

_CACHE_CONFIG = re.compile(rb"^vllm:cache_config_info\{.*", re.MULTILINE)
# With several processes, Prometheus's client has no process metrics, but counters still tell when they were made.
_STARTED = re.compile(rb"^(?:process_start_time_seconds|vllm:prompt_tokens_created)\b.* (\S+)$", re.MULTILINE)
# SGLang has neither kind of start time. How long its start took is as good, since it is given to the nanosecond.
_SGLANG_GAUGE = re.compile(
    rb'^sglang:(max_total_num_tokens|page_size|startup_time_seconds(?=.*phase="scheduler_e2e"))'
    rb"\{.*\} (\d{1,18}(?:\.\d+)?(?:e[+-]0\d)?)$",
    re.MULTILINE,
)


class UnhealthyError(Exception):
    """A backend answers, but can't serve requests. The message is for the operator."""


@dataclass(frozen=True)
class ServedModel:
    """One model that a backend lists."""

    context: int | None  # As advertised.
    source: str  # The name or folder that the engine loaded, which may have its tokenizer.


@dataclass(frozen=True)
class BackendInfo:
    """What a backend reports about itself. A field that it does not report is None.

    One process always reports the same, unless it has loaded an adapter since.
    """

    models: dict[str, ServedModel]
    kv_tokens: int | None = None  # The most that one request can have.
    block_tokens: int | None = None  # The block size of its prefix cache.
    process: str | None = None  # Differs after a restart.
    is_vllm: bool = False
    completion_tokens: int | None = 16  # The default `max_tokens` of a text completion, as in OpenAI's API.
    engine: EngineName = "embedded"  # Whose way of rendering a prompt is nearest to its own.
    is_sglang: bool = False
    match_tokens: int | None = None  # Where hits can end inside a block, their unit.


async def fetch_info(client: BackendClient, known: BackendInfo) -> BackendInfo:
    """Ask a backend. What it is too busy to repeat is taken from `known`, lest that look like a restart."""
    status, _ = await client.fetch("/health")
    if status >= 500:  # vLLM goes on listing its models after its engine has died. Others have no such route.
        raise UnhealthyError(f"/health answers {status}")
    status, listing = await client.fetch("/v1/models")
    if status in (401, 403):
        raise UnhealthyError(f"/v1/models answers {status}: check backend_key")
    if status in _BUSY and known.models:
        return known
    listed = objects_in(parse_object(listing).get("data"))
    cards = {card["id"]: card for card in listed if isinstance(card.get("id"), str)}
    if status != 200 or not cards:
        raise UnhealthyError(f"/v1/models answers {status} and lists no model")
    models = {name: _served(cards.get(str(card.get("parent")), card)) for name, card in cards.items()}
    if any(card.get("owned_by") == "llamacpp" for card in cards.values()):
        status, properties = await client.fetch("/props")
        info = _of_llama_cpp(models, parse_object(properties))
    elif any(card.get("owned_by") == "sglang" for card in cards.values()):
        async with client.get("/metrics") as metrics:
            status, info = metrics.status, await _of_sglang(models, metrics)
    else:
        async with client.get("/metrics") as metrics:
            status, info = metrics.status, _of_vllm(models, await _wanted_lines(metrics))
        if info.is_vllm or any(card.get("owned_by") == "vllm" for card in cards.values()):  # It may have no metrics.
            info = replace(info, engine="vllm")
    return replace(known, models=models) if known.models and (status in _BUSY or status >= 500) else info


async def _whole_lines(metrics: ClientResponse) -> AsyncIterator[bytes]:
    """The metrics, in pieces that end where a line does."""
    unended, read = b"", 0
    while read < MAX_METRICS_BYTES and (piece := await metrics.content.readany()):
        lines, _, unended = (unended + piece).rpartition(b"\n")
        yield lines
        unended, read = unended[:_MAX_LINE_BYTES], read + len(piece)
    yield unended


async def _wanted_lines(metrics: ClientResponse) -> bytes:
    """The first line of vLLM's metrics that each pattern matches."""
    found: dict[re.Pattern[bytes], bytes] = {}
    async for lines in _whole_lines(metrics):
        for pattern in (_STARTED, _CACHE_CONFIG):
            if pattern not in found and (line := pattern.search(lines)):
                found[pattern] = line[0]
    return b"\n".join(found.values())


def _served(card: Json) -> ServedModel:
    context = _positive(card.get("max_model_len")) or _positive(as_object(card.get("meta")).get("n_ctx_train"))
    return ServedModel(context, str(card.get("root") or card["id"]))


def _of_llama_cpp(models: dict[str, ServedModel], properties: Json) -> BackendInfo:
    """A request has one slot's KV. The media marker is drawn anew at each start."""
    slot = _positive(as_object(properties.get("default_generation_settings")).get("n_ctx"))
    return BackendInfo(models, slot, 1, properties.get("media_marker"), completion_tokens=None)


async def _of_sglang(models: dict[str, ServedModel], metrics: ClientResponse) -> BackendInfo:
    """Each rank reports its own pool, in no fixed order. A request must fit in any of them, so the least counts.

    Without `--enable-metrics` there is no such page, and only the models are known.
    """
    least: dict[bytes, float] = {}
    async for lines in _whole_lines(metrics):
        for name, written in _SGLANG_GAUGE.findall(lines):
            if value := float(written):
                least[name] = min(value, least.get(name, value))
    kv_tokens, page = (int(least.get(name, 0)) or None for name in (b"max_total_num_tokens", b"page_size"))
    startup = least.get(b"startup_time_seconds")
    return BackendInfo(models, kv_tokens, page, repr(startup) if startup else None, is_sglang=True)


def _of_vllm(models: dict[str, ServedModel], metrics: bytes) -> BackendInfo:
    """Other engines have none of these lines."""
    started, config = _STARTED.search(metrics), _cache_config(metrics)
    block, blocks = _positive(config.get("block_size")), _positive(config.get("num_gpu_blocks"))
    in_blocks = block * (blocks - 1) if block and blocks else None  # One block is only ever padding.
    kv_tokens = _positive(config.get("kv_cache_size_tokens")) or in_blocks  # Only the first allows for hybrid caches.
    process, unit = started[1].decode(errors="replace") if started else None, _positive(config.get("prefix_match_unit"))
    return BackendInfo(models, kv_tokens, block, process, bool(config), match_tokens=unit)


def _cache_config(metrics: bytes) -> dict[str, str]:
    line = _CACHE_CONFIG.search(metrics)
    try:
        return next(iter(text_string_to_metric_families(line[0].decode()))).samples[0].labels if line else {}
    except ValueError:
        return {}


def _positive(value: object) -> int | None:
    number = int(value) if isinstance(value, str) and value.isdecimal() and len(value) <= _MAX_DIGITS else value
    return number if type(number) is int and number > 0 else None
