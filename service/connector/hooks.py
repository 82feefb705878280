"""The class that vLLM loads: once in its scheduler, and once in each worker."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from dedup import DedupError
from service.connector.commands import Command, Report
from service.connector.options import read_options
from service.connector.startup import start_supplier, start_worker
from service.connector.supplier import Supplier
from service.connector.support import why_unsupported
from service.connector.worker import Worker

_log = logging.getLogger("vllm.token_dedup")  # vLLM shows only what is logged under its own name.


@dataclass
class _Greeting(base.KVConnectorHandshakeMetadata):
    host_bytes: int | None  # Of one block. None if the worker can't copy its cache.


@dataclass
class _Commands(base.KVConnectorMetadata):
    commands: list[Command]


@dataclass
class _Report(Report, base.KVConnectorWorkerMetadata):
    def aggregate(self, other: "_Report") -> "_Report":
        return _Report(self.jobs + other.jobs, self.lost | other.lost)


class DedupConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    """Supplies the KV of published openings to requests of any salt. Where it is unsupported, it does nothing.

    Loads are asynchronous to vLLM, although a worker ends each in the step that starts it. A request then runs, and
    its blocks enter vLLM's cache, only once every worker has them: a failed load leaves nothing that could be read.
    """

    _cache_hit_source = CacheHitSource.HOST

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        transfer = vllm_config.kv_transfer_config
        self._options = read_options(transfer.kv_connector_extra_config)
        if transfer.kv_role != "kv_both":
            raise DedupError(f"kv_role must be kv_both, not {transfer.kv_role}: the connector saves and loads")
        transfer.kv_load_failure_policy = "recompute"  # vLLM reads it after this. By default it fails the request.
        self._unsupported = why_unsupported(vllm_config, kv_cache_config)
        self._supplier: Supplier | None = None
        self._worker: Worker | None = None
        self._resources = ExitStack()

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: Any) -> bool:
        return True

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    def shutdown(self) -> None:
        self._resources.close()

    # In a worker.

    def register_kv_caches(self, kv_caches: Mapping[str, torch.Tensor]) -> None:
        if not self._unsupported:
            self._resources.close()
            self._worker = start_worker(self._vllm_config, self._kv_cache_config, self._options, kv_caches)
            if self._worker:
                self._resources.callback(self._worker.close)

    def get_handshake_metadata(self) -> _Greeting:
        return _Greeting(self._worker.pages.host_bytes if self._worker else None)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        if self._worker:
            self._worker.begin_step(self._get_connector_metadata().commands)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Nothing is done by layer, so whole passes can be CUDA graphs."""

    def save_kv_layer(self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: Any, **kwargs: Any) -> None:
        """See `wait_for_layer_load`."""

    def wait_for_save(self) -> None:
        if self._worker:
            self._worker.end_step(self._get_connector_metadata().commands)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        loads = self._worker.take_loads() if self._worker else {}
        failed = {request for request, has_succeeded in loads.items() if not has_succeeded}
        return base.KVConnectorTransferResults(finished_recving=set(loads), failed_recving=failed)

    def build_connector_worker_meta(self) -> _Report | None:
        report = self._worker.take_report() if self._worker else None
        return _Report(report.jobs, report.lost) if report else None

    # In the scheduler.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: Mapping[Any, _Greeting]) -> None:
        sizes = [greeting.host_bytes for greeting in metadata.values() if greeting.host_bytes]
        if len(sizes) < len(metadata):
            cause = self._unsupported or "its cache is not laid out in whole pages"
            _log.warning("token-dedup bypasses every request to this engine: %s", cause)
        elif self._supplier is None:
            pool = self._kv_cache_manager.block_pool
            config, cache = self._vllm_config, self._kv_cache_config
            self._supplier = start_supplier(config, cache, self._options, pool, sizes, self._resources)

    def on_new_request(self, request: Any) -> None:
        if self._supplier:
            self._supplier.arrive(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        count = self._supplier.offer(request, num_computed_tokens) if self._supplier else 0
        return count, bool(count)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if self._supplier and num_external_tokens:
            self._supplier.load(request, blocks.get_block_ids()[0], num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> _Commands:
        return _Commands(self._supplier.end_step(scheduler_output) if self._supplier else [])

    def update_connector_output(self, connector_output: Any) -> None:
        if self._supplier:
            report = connector_output.kv_connector_worker_meta or Report()
            self._supplier.note(report, connector_output.failed_recving)

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        return False, self._supplier.finish(request, block_ids) if self._supplier else None

    def request_finished_all_groups(
        self, request: Any, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        """Having this keeps vLLM's manager for hybrid caches on, which it would turn off for a connector."""
        return self.request_finished(request, block_ids[0] if block_ids else [])

    def reset_cache(self) -> bool:
        if self._supplier:
            self._supplier.ledger.reset()
        return True
