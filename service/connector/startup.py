"""Puts each half together from vLLM's configuration."""

import json
import logging
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import psutil
import torch
import vllm
from vllm.tokenizers import cached_tokenizer_from_config

from dedup import DedupError
from dedup.identity import digest
from dedup.text.loading import load_tokenizer
from service.connector.adapters import Adapters
from service.connector.callers import Callers
from service.connector.follower import Follower
from service.connector.identity import UnknownWeightsError, model_digest
from service.connector.ledger import Ledger
from service.connector.options import Options
from service.connector.pages import LayoutError, Pages
from service.connector.supplier import Supplier
from service.connector.worker import Worker

_log = logging.getLogger("vllm.token_dedup")


def start_worker(config: Any, cache: Any, options: Options, caches: Mapping[str, torch.Tensor]) -> Worker | None:
    specs = cache.kv_cache_groups[0].kv_cache_specs
    try:
        pages = Pages(caches, {name: spec.page_size_bytes for name, spec in specs.items()})
    except LayoutError as error:
        _log.warning("token-dedup can't copy blocks: %s", error)
        return None
    if options.shared_state is None:
        return Worker(pages, None)
    from service.connector.fleet import Fleet  # Needs an extra.

    return Worker(pages, Fleet(options.shared_state, pages, _layout_digest(config, cache, pages)))


def start_supplier(
    config: Any, cache: Any, options: Options, pool: Any, host_bytes: list[int], resources: ExitStack
) -> Supplier:
    """`host_bytes` is what a block takes on each worker."""
    capacity = options.memory_bytes // max(host_bytes)
    if not capacity:
        raise DedupError(f"memory_bytes is {options.memory_bytes:,}, and one block takes {max(host_bytes):,}")
    if options.shared_state and options.mirror:
        from service.sharing.mirror import Mirror  # Needs an extra.

        resources.enter_context(Mirror(options.shared_state, options.db))
    elif not options.db.is_file():
        raise DedupError(f"there is no vocabulary at {options.db}: give the sidecar's file, or set shared_state")
    model, block_size = config.model_config, cache.kv_cache_groups[0].block_size
    ledger = Ledger(capacity, len(host_bytes), _model_digest(config) if options.shared_state else None)
    tokenizer = load_tokenizer(options.tokenizer or cached_tokenizer_from_config(model) or model.tokenizer)
    follower = Follower(options.db, tokenizer, block_size, capacity, model.max_model_len - 1)
    resources.callback(follower.close)
    callers, adapters = Callers(options.db), Adapters(started_at())
    resources.callback(callers.close)
    resources.callback(adapters.close)
    _log.info("token-dedup has room for %d tokens of published text", capacity * block_size)
    return Supplier(follower, callers, adapters, ledger, pool, block_size)


def started_at() -> float:
    """The scheduler's process is older than anything that its workers have loaded."""
    return float(psutil.Process().create_time())


def _model_digest(config: Any) -> str | None:
    versions = f"vllm {vllm.__version__} torch {torch.__version__} invariant {vllm.envs.VLLM_BATCH_INVARIANT}"
    try:
        return model_digest(config, versions, started_at())
    except (UnknownWeightsError, OSError) as error:
        _log.warning("token-dedup shares no blocks with other replicas: %s", error)
        return None


def _layout_digest(config: Any, cache: Any, pages: Pages) -> str:
    """What a worker's bytes mean. A backend may pack a page in its own way, and in another on other hardware."""
    parallel, layers = config.parallel_config, config.compilation_config.static_forward_context
    group = cache.kv_cache_groups[0]
    return digest(
        tensors=pages.layout,
        order=str(cache.kv_cache_layout),
        specs=str(sorted(map(repr, group.distinct_specs))),
        backends=str([layers[name].get_attn_backend().get_name() for name in group.layer_names if name in layers]),
        hardware=_hardware(pages.device),
        sizes=f"{parallel.tensor_parallel_size} {parallel.pipeline_parallel_size}",
        rank=str(parallel.rank % parallel.world_size),
    )


def _hardware(device: torch.device) -> str:
    if device.type == "cpu":
        return json.dumps(sorted(name for name, value in torch.cpu.get_capabilities().items() if value is True))
    return str(torch.get_device_module(device).get_device_name(device))
