"""Assembles a worker's half from vLLM's configuration."""

import json
from collections.abc import Mapping
from typing import Any

import torch

from dedup.identity import digest
from service.connector import internals
from service.connector.log import log
from service.connector.worker.copier import BlockCopier, LayoutError
from service.connector.worker.worker import ConnectorWorker


def start_worker(config: Any, cache: Any, kv: Mapping[str, torch.Tensor], url: str | None) -> ConnectorWorker | None:
    """`kv` is each layer's KV cache, and `url` the remote store's. Returns None if the cache can't be copied."""
    try:
        if (pages := internals.copyable_pages(config, cache)) is None:
            return None
        copier = BlockCopier(kv, pages)
        layout = _layout_digest(config, cache, copier) if url else ""
    except (LayoutError, *internals.CHANGED) as error:
        log.warning("token-dedup can't copy blocks, so it keeps none in host memory: %s", error)
        return None
    if url is None:
        return ConnectorWorker(copier, None)
    from service.connector.worker.remote import RemoteTransfers  # Needs the `valkey` extra.

    return ConnectorWorker(copier, RemoteTransfers(url, copier, layout))


def _layout_digest(config: Any, cache: Any, copier: BlockCopier) -> str:
    """A digest of all that decides what this worker's bytes mean.

    An attention backend may pack a page in its own way, and in another way on other hardware.
    """
    parallel = config.parallel_config
    return digest(
        tensors=copier.layout,
        **internals.page_format(config, cache),
        hardware=_hardware(copier.device),
        sizes=f"{parallel.tensor_parallel_size} {parallel.pipeline_parallel_size}",
        rank=str(parallel.rank % parallel.world_size),
    )


def _hardware(device: torch.device) -> str:
    if device.type == "cpu":
        return json.dumps(sorted(name for name, value in torch.cpu.get_capabilities().items() if value is True))
    return str(torch.get_device_module(device).get_device_name(device))
