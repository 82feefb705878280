"""vLLM's own scheduler and cache manager, with or without the connector, and with no model. The tests use it too."""

import copy
import itertools
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from vllm import ModelRegistry, SamplingParams
from vllm.config import CacheConfig, DeviceConfig, KVTransferConfig, ModelConfig, SchedulerConfig, VllmConfig
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup, MambaSpec, MLAAttentionSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from service.protocol.warmup import WarmupReceipt

BLOCK = 16


class StandIn(torch.nn.Module):
    """The methods by which vLLM knows a generating model. It would examine a real one in a slow child process."""

    def __init__(self, vllm_config: Any, prefix: str = "") -> None: ...
    def embed_input_ids(self, input_ids: Any) -> None: ...
    def forward(self, input_ids: Any, positions: Any) -> None: ...
    def compute_logits(self, hidden_states: Any) -> None: ...


def base_config(folder: Path, context: int = 512, step_tokens: int = 100, seats: int = 8) -> VllmConfig:
    ModelRegistry.register_model("StandIn", StandIn)
    kv_cache_utils.init_none_hash(sha256)
    return VllmConfig(
        model_config=ModelConfig(model=str(folder), max_model_len=context, enforce_eager=True, dtype="float32"),
        cache_config=CacheConfig(block_size=BLOCK, enable_prefix_caching=True),
        device_config=DeviceConfig("cpu"),
        scheduler_config=SchedulerConfig(
            max_num_seqs=seats, max_num_batched_tokens=step_tokens, max_model_len=context, is_encoder_decoder=False
        ),
    )


def attention(
    name: str, manager: str = "FullAttention", block: int = BLOCK, dtype: torch.dtype = torch.float32, **params: Any
) -> KVCacheGroup:
    spec = AttentionSpec(block_size=block, num_kv_heads=2, head_size=4, dtype=dtype)
    return _group(name, manager, spec, params)


def latent(name: str) -> KVCacheGroup:
    spec = MLAAttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=16, dtype=torch.float32)
    return _group(name, "FullAttention", spec, {})


def recurrent(name: str, block: int = BLOCK, **params: Any) -> KVCacheGroup:
    spec = MambaSpec(block_size=block, shapes=((block, 16),), dtypes=(torch.float32,))
    return _group(name, "Mamba", spec, {"enable_prefix_caching": True, **params})


def _group(name: str, manager: str, spec: Any, params: dict[str, Any]) -> KVCacheGroup:
    layer = getattr(managers, f"{manager}Manager").layer_config(spec, **params)
    return KVCacheGroup.from_layers({f"{name}.0": layer, f"{name}.1": layer})


@dataclass
class Reply:
    request: Request
    tokens: list[int] = field(default_factory=list)
    cached: int | None = None  # As vLLM reports it in the usage.
    computed: int = 0  # Of the prompt's tokens.
    params: dict[str, Any] | None = None

    @property
    def receipt(self) -> WarmupReceipt | None:
        return WarmupReceipt.from_params(self.params)


class Engine:
    """A scheduler, driven as vLLM's engine core drives it. `options` are the connector's; without any it has none.

    With `overlap`, a step is scheduled before the last one's output is in, as under `--async-scheduling`. `change` may
    edit the configuration and the cache's first.
    """

    def __init__(
        self,
        base: VllmConfig,
        groups: Sequence[KVCacheGroup],
        blocks: int,
        *,
        overlap: bool = False,
        change: Callable[[VllmConfig, KVCacheConfig], None] | None = None,
        **options: Any,
    ) -> None:
        self.blocks = blocks
        self.replies: dict[str, Reply] = {}
        self.seconds = 0.0  # The CPU time of the scheduler, and of the connector in it.
        self.config = config = copy.deepcopy(base)
        config.cache_config.num_gpu_blocks = blocks
        config.cache_config.block_size = min(group.block_size for group in groups)
        config.scheduler_config.async_scheduling = overlap
        if options:
            names = {"kv_connector": "DedupConnector", "kv_connector_module_path": "service.connector"}
            config.kv_transfer_config = KVTransferConfig(**names, kv_role="kv_both", kv_connector_extra_config=options)
        self.cache = KVCacheConfig(blocks, [], list(groups), config.cache_config.prefix_cache_retention_interval)
        if change:
            change(config, self.cache)
        block, hash_block = kv_cache_utils.resolve_kv_cache_block_sizes(self.cache, config)
        kind, grammars = AsyncScheduler if overlap else Scheduler, StructuredOutputManager(config)
        self.scheduler = kind(config, self.cache, grammars, block_size=block, hash_block_size=hash_block)
        self._hasher = kv_cache_utils.get_request_block_hasher(hash_block, sha256, config.num_hash_lookahead_tokens)
        self._numbers = itertools.count()
        self._in_flight: deque[tuple[Any, ModelRunnerOutput]] = deque()
        self._depth = 2 if overlap else 1

    @property
    def blocks_in_use(self) -> int:
        """Those that requests or pins hold. vLLM keeps one more for itself."""
        return self.blocks - 1 - self.scheduler.kv_cache_manager.block_pool.get_num_free_blocks()

    def add(
        self, tokens: Sequence[int], salt: str | None, max_tokens: int = 1, sampling: Any = None, **details: Any
    ) -> Reply:
        name, params = (
            str(next(self._numbers)),
            SamplingParams(max_tokens=max_tokens, ignore_eos=True, **sampling or {}),
        )
        request = Request(name, list(tokens), params, None, cache_salt=salt, block_hasher=self._hasher, **details)
        reply = self.replies[name] = Reply(request)
        self._timed(self.scheduler.add_request, request)
        return reply

    def send(self, tokens: Sequence[int], salt: str | None, **details: Any) -> Reply:
        reply = self.add(tokens, salt, **details)
        self.run()
        return reply

    def run(self, until: Callable[[], bool] = lambda: False) -> None:
        deadline = time.monotonic() + 120
        while (self.scheduler.has_requests() or self._in_flight) and not until():
            assert time.monotonic() < deadline, "the engine is stuck"
            self.step()

    def step(self) -> None:
        if has_work := self.scheduler.has_requests():
            step = self._timed(self.scheduler.schedule)
            self._in_flight.append((step, self._execute(step)))
            if not step.num_scheduled_tokens:
                time.sleep(0)  # Lets the connector's threads run.
        if self._in_flight and (len(self._in_flight) == self._depth or not has_work):
            for outputs in self._timed(self.scheduler.update_from_output, *self._in_flight.popleft()).values():
                for output in outputs.outputs:
                    reply = self.replies[output.request_id]
                    reply.params = output.kv_transfer_params
                    if output.prefill_stats:
                        reply.cached = output.prefill_stats.num_cached_tokens

    def close(self) -> None:
        self.scheduler.shutdown()

    def _execute(self, step: Any) -> ModelRunnerOutput:
        sampled = [self._advance(self.replies[name], count, step) for name, count in step.num_scheduled_tokens.items()]
        return ModelRunnerOutput(req_ids=list(step.num_scheduled_tokens), sampled_token_ids=sampled)

    def _advance(self, reply: Reply, count: int, step: Any) -> list[int]:
        """Count a request's part of a step, and return the tokens that it samples."""
        stop, prompt = reply.request.num_computed_tokens, reply.request.num_prompt_tokens
        reply.computed += max(0, min(stop, prompt) - (stop - count))
        if stop < prompt + len(reply.tokens):
            return []
        reply.tokens.append(10 + stop % 100)
        return reply.tokens[-1:]

    def _timed(self, method: Callable[..., Any], *arguments: Any) -> Any:
        started = time.thread_time()
        result = method(*arguments)
        self.seconds += time.thread_time() - started
        return result
