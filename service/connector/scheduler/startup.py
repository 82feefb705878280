"""Assembles the scheduler's half from vLLM's configuration."""

from contextlib import ExitStack, closing
from typing import Any

import psutil
import torch
import vllm

from dedup import DedupError
from dedup.text.loading import load_tokenizer
from service.connector import internals
from service.connector.log import log
from service.connector.options import ConnectorOptions
from service.connector.scheduler.adapters import LoraRegistry
from service.connector.scheduler.host_index import HostBlockIndex
from service.connector.scheduler.pins import PinTable
from service.connector.scheduler.scheduler import ConnectorScheduler
from service.connector.scheduler.self_check import first_failure
from service.connector.scheduler.senders import SenderLookup
from service.connector.scheduler.watcher import VocabularyWatcher
from service.connector.scheduler.weights import UnknownWeightsError, model_digest


class UnsupportedError(Exception):
    """Nothing can be shared in this engine. The message says why, for the operator."""


def open_senders(options: ConnectorOptions, resources: ExitStack) -> SenderLookup:
    """Open the vocabulary's file, which even an engine that shares nothing needs, to know a warm-up."""
    if options.shared_state and options.mirror:
        from service.sharing.mirror import Mirror  # Needs the `valkey` extra.

        resources.enter_context(Mirror(options.shared_state, options.db))
    elif not options.db.is_file():
        remedy = "give the gateway's file, which `dedup tenant add --admin` creates, or set shared_state"
        raise DedupError(f"there is no vocabulary at {options.db}: {remedy}")
    return resources.enter_context(closing(SenderLookup(options.db)))


def start_scheduler(
    config: Any,
    manager: Any,
    options: ConnectorOptions,
    senders: SenderLookup,
    host: HostBlockIndex,
    resources: ExitStack,
) -> ConnectorScheduler:
    """`manager` is vLLM's KV cache manager. Closing `resources` stops the threads."""
    if why := internals.why_unsupported(config, manager):
        raise UnsupportedError(why)
    cache = internals.PrefixCache(manager)
    if claim := first_failure(cache):
        raise UnsupportedError(f"vLLM {vllm.__version__} fails the connector's check that {claim}")
    pins = PinTable(cache, cache.budget(config, options.pinned_share))
    log.info("token-dedup may pin %d of the KV cache's %d blocks", pins.budget, cache.free_blocks())
    if pins.budget < int(options.pinned_share * cache.free_blocks()):
        log.warning("token-dedup pins less than pinned_share, to leave room for a request of --max-model-len")
    watcher = VocabularyWatcher(
        options.db,
        _tokenizer(config, options),
        cache.geometry,
        capacity=cache.blocks_in(pins.budget, options.checkpoint_tokens),
        max_tokens=config.model_config.max_model_len - 1,
        checkpoint_tokens=options.checkpoint_tokens,
    )
    resources.callback(watcher.close)
    loras = resources.enter_context(closing(LoraRegistry(started_at())))
    return ConnectorScheduler(cache, pins, host, watcher, senders, loras)


def enable_host(
    config: Any, options: ConnectorOptions, block_bytes: list[int], host: HostBlockIndex, watcher: VocabularyWatcher
) -> None:
    """Use the workers' host memory, in each of which a block takes its entry of `block_bytes`."""
    if capacity := options.memory_bytes // max(block_bytes):
        host.enable(capacity, len(block_bytes), _model_digest(config) if options.shared_state else None)
        watcher.grow(capacity)
    log.info("token-dedup has room for %d more blocks in host memory", capacity)


def started_at() -> float:
    """When the scheduler's process started, which is before its workers loaded any weights."""
    return float(psutil.Process().create_time())


def _tokenizer(config: Any, options: ConnectorOptions) -> Any:
    """vLLM's tokenizer. Where that is of another library, as Mistral's is, the one in the model's files."""
    if options.tokenizer:
        return load_tokenizer(options.tokenizer)
    model, loaded = config.model_config, internals.loaded_tokenizer(config)
    name = f"{model.tokenizer}@{model.tokenizer_revision}" if model.tokenizer_revision else model.tokenizer
    try:
        return load_tokenizer(loaded if hasattr(loaded, "backend_tokenizer") else name)
    except DedupError as error:
        raise UnsupportedError(f"{error}; name another with the connector's `tokenizer` setting") from None


def _model_digest(config: Any) -> str | None:
    versions = f"vllm {vllm.__version__} torch {torch.__version__} invariant {vllm.envs.VLLM_BATCH_INVARIANT}"
    try:
        return model_digest(config, versions, started_at())
    except (UnknownWeightsError, OSError) as error:
        log.warning("token-dedup shares no blocks with other replicas: %s", error)
        return None
