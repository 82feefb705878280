"""The class that vLLM loads, once in its scheduler and once in each worker, with the hooks that vLLM calls."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
import vllm
from vllm.distributed.kv_transfer.kv_connector.v1 import base

from dedup import DedupError
from service.connector.internals import CHANGED
from service.connector.log import log
from service.connector.metadata import Command, WorkerReport
from service.connector.options import read_options
from service.connector.scheduler.host_index import HostBlockIndex
from service.connector.scheduler.scheduler import ConnectorScheduler
from service.connector.scheduler.startup import UnsupportedError, enable_host, open_senders, start_scheduler
from service.connector.worker.startup import start_worker
from service.connector.worker.worker import ConnectorWorker
from service.protocol.warmup import WarmupReceipt

# A release that lacks these can still import the connector, and be told that it is not supported.
_HandshakeBase: Any = getattr(base, "KVConnectorHandshakeMetadata", object)
_WorkerBase: Any = getattr(base, "KVConnectorWorkerMetadata", object)


@dataclass
class _HandshakeMetadata(_HandshakeBase):
    host_bytes: int | None  # Of one block. None if the worker can't copy its KV cache.


@dataclass
class _StepMetadata(base.KVConnectorMetadata):
    commands: list[Command]


@dataclass
class _WorkerMetadata(WorkerReport, _WorkerBase):
    def aggregate(self, other: "_WorkerMetadata") -> "_WorkerMetadata":
        return _WorkerMetadata(self.jobs + other.jobs, self.lost | other.lost)


class DedupConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    """A KV connector with which requests of any salt read one pinned copy of each published opening.

    Bad settings stop the engine from starting. Anything else that is amiss turns sharing off: vLLM then serves as it
    would without the connector, and each warm-up is told why.

    Loads from host memory are asynchronous to vLLM, although a worker ends each in the step that starts it. A request
    then runs only once every worker has its blocks, so a failed load leaves nothing that could be read.
    """

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        transfer = vllm_config.kv_transfer_config
        self._options = read_options(transfer.kv_connector_extra_config)
        if transfer.kv_role != "kv_both":
            raise DedupError(f"kv_role must be kv_both, not {transfer.kv_role}: the connector saves and loads")
        transfer.kv_load_failure_policy = "recompute"  # vLLM reads it after this. By default it fails the request.
        self._scheduler: ConnectorScheduler | None = None
        self._worker: ConnectorWorker | None = None
        self._why_off: str | None = None
        self._host = HostBlockIndex()
        self._resources = ExitStack()
        if role == base.KVConnectorRole.SCHEDULER:
            self._senders = open_senders(self._options, self._resources)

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
        self._resources.close()
        self._worker = start_worker(self._vllm_config, self._kv_cache_config, kv_caches, self._options.shared_state)
        if self._worker:
            self._resources.callback(self._worker.close)

    def get_handshake_metadata(self) -> _HandshakeMetadata:
        return _HandshakeMetadata(self._worker.copier.host_bytes if self._worker else None)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        if self._worker:
            self._worker.execute(self._get_connector_metadata().commands)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Nothing is done per layer, so that a whole forward pass can be one CUDA graph."""

    def save_kv_layer(self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: Any, **kwargs: Any) -> None:
        """See `wait_for_layer_load`."""

    def wait_for_save(self) -> None:
        """Blocks are saved in a step after the one that computed them, so no save waits for a forward pass."""

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        results = super().get_transfer_results(finished_req_ids)
        for request_id, has_succeeded in self._worker.take_loads().items() if self._worker else ():
            results.finished_recving.add(request_id)
            if not has_succeeded:
                results.failed_recving.add(request_id)
        return results

    def build_connector_worker_meta(self) -> _WorkerMetadata | None:
        report = self._worker.take_report() if self._worker else None
        return _WorkerMetadata(report.jobs, report.lost) if report else None

    # In the scheduler.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        with self._failing_closed():
            parts = self._options, self._senders, self._host, self._resources
            self._scheduler = start_scheduler(self._vllm_config, kv_cache_manager, *parts)
            self._scheduler.cache.intercept(self._public_hashes, self._reset)

    def set_xfer_handshake_metadata_pp_aware(self, metadata: Mapping[Any, _HandshakeMetadata]) -> None:
        sizes = [worker.host_bytes for worker in metadata.values() if worker.host_bytes]
        if self._scheduler and len(sizes) == len(metadata) and not self._host.capacity:
            with self._failing_closed():
                self._cache_hit_source = base.CacheHitSource.HOST
                enable_host(self._vllm_config, self._options, sizes, self._host, self._scheduler.watcher)

    def on_new_request(self, request: Any) -> None:
        if self._scheduler:
            with self._failing_closed():
                self._scheduler.add_request(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        count: int | None = 0
        if self._scheduler:
            with self._failing_closed():
                count = self._scheduler.match(request, num_computed_tokens)
        elif self._why_off is None:
            self._turn_off(f"vLLM {vllm.__version__} doesn't give connectors its KV cache manager")
        return count, bool(count)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if self._scheduler and num_external_tokens:
            with self._failing_closed():
                self._scheduler.load(request, blocks.get_block_ids()[0], num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> _StepMetadata:
        if self._scheduler:
            with self._failing_closed():
                self._scheduler.end_step()
        return _StepMetadata(self._host.take_commands())

    def update_connector_output(self, connector_output: Any) -> None:
        if self._scheduler:
            with self._failing_closed():
                report = connector_output.kv_connector_worker_meta or WorkerReport()
                self._scheduler.update_from_workers(report, connector_output.failed_recving)

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        """A warm-up's reply gets a receipt, in its `kv_transfer_params`."""
        with self._failing_closed():
            if self._scheduler:
                receipt = self._scheduler.finish_request(request, block_ids)
                return False, receipt.to_params() if receipt else None
        with suppress(*CHANGED):
            if (sender := self._senders.identify(request.cache_salt)) and sender.is_warmup:
                return False, WarmupReceipt("", "bypassed", reason=self._why_off).to_params()
        return False, None

    def request_finished_all_groups(
        self, request: Any, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        """Without this hook, vLLM would turn its hybrid KV cache manager off when the connector is configured."""
        return self.request_finished(request, block_ids[0] if block_ids else [])

    def reset_cache(self) -> bool:
        """vLLM asks for this when the weights may have changed."""
        self._reset()
        self._host.reset()
        return True

    def _public_hashes(self, request: Any, max_tokens: int) -> list[bytes]:
        if self._scheduler:
            with self._failing_closed():
                return self._scheduler.public_hashes(request, max_tokens)
        return []

    def _reset(self) -> None:
        if self._scheduler:
            with self._failing_closed():
                self._scheduler.reset()

    @contextmanager
    def _failing_closed(self) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            self._turn_off(str(error))
        except CHANGED as error:
            if isinstance(error, DedupError) and self._scheduler is None:
                raise  # A bad setting.
            cause = f"{type(error).__name__}: {error}"
            self._turn_off(f"vLLM {vllm.__version__} differs from the releases that the connector supports ({cause})")

    def _turn_off(self, why: str) -> None:
        log.warning("token-dedup shares nothing in this engine, which serves each salt on its own: %s", why)
        scheduler, self._scheduler, self._why_off = self._scheduler, None, why
        if scheduler:
            with suppress(*CHANGED):
                scheduler.reset()
