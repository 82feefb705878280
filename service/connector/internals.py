"""All that the connector uses of vLLM beyond its connector interface and its configuration.

These names change between releases, so each is imported where it is used. A release that lacks one then raises one of
`CHANGED`, which turns sharing off, and does not stop vLLM from importing the connector.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from dedup.tokens import as_tokens
from service.connector.geometry import CacheGeometry

CHANGED = (ImportError, AttributeError, TypeError, LookupError, ValueError, AssertionError, RuntimeError)

_DENSE = {"FullAttentionManager", "SinkFullAttentionManager", "RSWAManager"}
_SPARSE = {"SlidingWindowManager", "DFlashSlidingWindowManager", "ChunkedLocalAttentionManager", "MambaManager"}
_DRAFTS_WITHOUT_KV = ("ngram", "ngram_gpu", "suffix")


class PrefixCache:
    """vLLM's `KVCacheManager`, in terms of block IDs and block hashes."""

    def __init__(self, manager: Any) -> None:
        self._manager, self._pool, coordinator = manager, manager.block_pool, manager.coordinator
        self._hash_size, self._step = self._pool.hash_block_size, coordinator.scheduler_block_size
        self.geometry = CacheGeometry(
            self._hash_size if coordinator.enable_partial_hash_hits else self._step,
            self._pool.num_hash_lookahead_tokens,
            _kinds(manager.kv_cache_config) <= _DENSE,
        )
        self.hashes_per_block = self.geometry.block_size // self._hash_size
        self.token_bytes = sum(  # A window or a recurrent state does not grow with the prompt.
            spec.page_size_bytes // group.block_size
            for group in manager.kv_cache_config.kv_cache_groups
            for spec in (group.kv_cache_specs.values() if group.manager_cls.__name__ in _DENSE else ())
        )
        self._pinned: Counter[int] = Counter()  # Pins, and blocks that are being saved. A reset must undo both.

    def intercept(self, public_hashes: Callable[[Any, int], list[bytes]], after_reset: Callable[[], None]) -> None:
        """Have look-ups start with `public_hashes(request, longest hit allowed)`, in place of the request's own.

        The request keeps its salted hashes, under which vLLM caches all that it computes. So no tenant can write a
        public hash, and a release that looks up in some other way merely misses.
        """
        manager = self._manager
        look_up, count, reset = manager.get_computed_blocks, manager.get_num_cached_tokens, manager.reset_prefix_cache

        @contextmanager
        def with_public_hashes(request: Any, limit: int | None) -> Iterator[None]:
            own = request.block_hashes
            if public := public_hashes(request, request.get_max_cache_hit_length(limit)):
                request.block_hashes = public + own[len(public) :]
            try:
                yield
            finally:
                request.block_hashes = own

        def get_computed_blocks(request: Any, max_cache_hit_length: int | None = None, *more: Any, **named: Any) -> Any:
            with with_public_hashes(request, max_cache_hit_length):
                return look_up(request, max_cache_hit_length, *more, **named)

        def get_num_cached_tokens(request: Any, *more: Any, **named: Any) -> Any:
            with with_public_hashes(request, None):
                return count(request, *more, **named)

        def reset_prefix_cache(*more: Any, **named: Any) -> Any:
            # vLLM refuses while any block is in use. Pins must not count, or its sleep mode would fail.
            self.unpin(pinned := list(self._pinned.elements()))
            is_done = reset(*more, **named)
            self.pin(pinned)
            if is_done:
                after_reset()
            return is_done

        manager.get_computed_blocks, manager.get_num_cached_tokens = get_computed_blocks, get_num_cached_tokens
        manager.reset_prefix_cache = reset_prefix_cache

    def find(self, hashes: list[bytes], blocks: int, prompt_tokens: int) -> list[list[int]] | None:
        """For each KV cache group, the IDs that a hit of exactly `blocks` reads. None if there is no such hit."""
        tokens, own = blocks * self.geometry.block_size, hashes[: blocks * self.hashes_per_block]
        groups, hit, _ = self._manager.coordinator.find_longest_cache_hit(own, tokens, prompt_tokens)
        return [[block.block_id for block in ids if not block.is_null] for ids in groups] if hit == tokens else None

    def pin(self, block_ids: Collection[int]) -> None:
        self._pinned.update(block_ids)
        self._pool.touch([self._pool.blocks[block_id] for block_id in block_ids])

    def unpin(self, block_ids: Collection[int]) -> None:
        self._pinned -= Counter(block_ids)
        self._pool.free_blocks([self._pool.blocks[block_id] for block_id in block_ids])

    def evict(self, block_ids: Iterable[int]) -> None:
        """End hits on these blocks. Requests that are reading them finish."""
        self._pool.evict_blocks(set(block_ids))

    def are_cached(self, block_ids: Iterable[int]) -> bool:
        return all(self._pool.blocks[block_id].block_hash for block_id in block_ids)

    def hash_of(self, block_id: int) -> bytes | None:
        from vllm.v1.core.kv_cache_utils import get_block_hash

        key = self._pool.blocks[block_id].block_hash
        return None if key is None else bytes(get_block_hash(key))

    def free_blocks(self) -> int:
        return int(self._pool.get_num_free_blocks())

    def budget(self, config: Any, share: float) -> int:
        """How many IDs may be pinned: a share of the pool, if the longest request that vLLM accepts still fits."""
        longest = sum(g.max_allocated_blocks_per_request(config) for g in self._manager.kv_cache_config.kv_cache_groups)
        return max(0, min(int(share * self.free_blocks()), self.free_blocks() - longest))

    def blocks_in(self, budget: int, checkpoint_tokens: int) -> int:
        """An upper bound on the blocks of text that this many pinned IDs can cover."""
        has_full_attention = _kinds(self._manager.kv_cache_config) & _DENSE
        tokens_each = self._step if has_full_attention else max(self._step, checkpoint_tokens)
        return int(budget * tokens_each // self.geometry.block_size)

    # For the check at the start, which runs no model.

    def scratch(self, blocks: int) -> tuple["PrefixCache", int]:
        """An empty cache of the same kinds with room for `blocks` of the scheduler's, and their size in tokens."""
        cache = self._manager.kv_cache_config
        manager = type(self._manager)(
            kv_cache_config=replace(
                cache, num_blocks=blocks * sum(self._step // g.block_size for g in cache.kv_cache_groups)
            ),
            max_model_len=blocks * self._step,
            scheduler_block_size=self._step,
            hash_block_size=self._hash_size,
            num_hash_lookahead_tokens=self.geometry.lookahead,
        )
        return PrefixCache(manager), self._step

    def new_request(self, tokens: list[int], salt: str) -> Any:
        from vllm import SamplingParams
        from vllm.utils.hashing import sha256
        from vllm.v1.core import kv_cache_utils
        from vllm.v1.request import Request

        if not hasattr(kv_cache_utils, "NONE_HASH"):  # The engine sets it only after it has made its scheduler.
            kv_cache_utils.init_none_hash(sha256)
        hasher = kv_cache_utils.get_request_block_hasher(self._hash_size, sha256, self.geometry.lookahead)
        return Request(salt, tokens, SamplingParams(max_tokens=1), None, cache_salt=salt, block_hasher=hasher)

    def prefill(self, request: Any) -> int:
        """Take a request through the cache as the scheduler would, and return its cached tokens."""
        blocks, cached, _ = self._manager.get_computed_blocks(request)
        for start in range(cached, request.num_tokens, self._step):
            hit = {"new_computed_blocks": blocks, "num_new_computed_tokens": cached} if start == cached else {}
            self._manager.new_step_starts()
            self._manager.allocate_slots(request, count := min(self._step, request.num_tokens - start), **hit)
            request.num_computed_tokens = start + count
        self._manager.free(request)
        self._manager.new_step_starts()
        return int(cached)

    def flood(self) -> None:
        """Put every free block to another use."""
        self._pool.free_blocks(self._pool.get_new_blocks(self.free_blocks()))


def prompt_tokens(request: Any) -> bytes:
    """The leading tokens whose KV depends on nothing but them and the adapter: those before any media."""
    from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys

    if request.prompt_token_ids is None or request.prompt_embeds is not None or request.resumable:
        return b""
    stop = min((media.mm_position.offset for media in request.mm_features), default=request.num_prompt_tokens)
    other_inputs, _ = generate_block_hash_extra_keys(request, 1, max(1, stop), 0)  # From 1, to leave the salt out.
    if any(key[0] != "lora" for key in other_inputs or ()):
        return b""
    return as_tokens(request.prompt_token_ids)[:stop].tobytes()


def block_hashes(request: Any) -> list[bytes]:
    return list(request.block_hashes)


def rehash(request: Any, salt: str) -> None:
    """Hash a request under another salt. It keeps its own `cache_salt`, so that KV events never show this one."""
    own, request.cache_salt = request.cache_salt, salt
    request.block_hashes.clear()
    request.update_block_hashes()
    request.cache_salt = own


def why_unsupported(config: Any, manager: Any) -> str | None:
    """Why no block of this engine can be shared, if that is so."""
    if not config.cache_config.enable_prefix_caching:  # vLLM turns it off where a prefix's KV depends on what follows.
        return "its prefix caching is off"
    if config.model_config.runner_type != "generate" or config.model_config.is_diffusion:
        return "it doesn't generate from left to right"
    if "PrefixLM" in str(config.scheduler_config.scheduler_cls):
        return "its prompts attend in both directions"
    if hasattr(manager, "get_num_common_prefix_blocks"):  # A pin would count as one more reader.
        return "this release's cascade attention takes reference counts for the number of readers"
    if config.aux_output_config.enabled:
        return "it keeps auxiliary outputs under each request's own block hashes"
    if unknown := _kinds(manager.kv_cache_config) - _DENSE - _SPARSE:
        return f"its KV cache is of an unknown kind: {', '.join(sorted(unknown))}"
    return None


def copyable_pages(config: Any, cache: Any) -> dict[str, int] | None:
    """Each layer's bytes in a block, if blocks can be copied as they are: under plain full attention."""
    from vllm.v1.kv_cache_interface import AttentionSpec, MLAAttentionSpec

    groups, parallel, drafts = cache.kv_cache_groups, config.parallel_config, config.speculative_config
    if len(groups) != 1 or _kinds(cache) != {"FullAttentionManager"}:
        return None
    specs = groups[0].kv_cache_specs
    if any(type(spec) not in (AttentionSpec, MLAAttentionSpec) or spec.page_size_padded for spec in specs.values()):
        return None
    is_split = parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1
    if is_split or (drafts is not None and drafts.method not in _DRAFTS_WITHOUT_KV):
        return None
    return {name: spec.page_size_bytes for name, spec in specs.items()}


def page_format(config: Any, cache: Any) -> dict[str, str]:
    """What decides how a worker packs a page, besides its tensors' shapes and its hardware."""
    (group,), layers = cache.kv_cache_groups, config.compilation_config.static_forward_context
    specs = getattr(group, "distinct_specs", None) or group.kv_cache_specs.values()  # 0.35 lists all pipeline stages'.
    return {
        "order": str(cache.kv_cache_layout),
        "specs": str(sorted(set(map(repr, specs)))),
        "backends": str([layers[name].get_attn_backend().get_name() for name in group.layer_names if name in layers]),
    }


def loaded_tokenizer(config: Any) -> Any:
    from vllm.tokenizers import cached_tokenizer_from_config

    return cached_tokenizer_from_config(config.model_config)


def _kinds(cache: Any) -> set[str]:
    """The managers of the groups that take part in hits. Any other group holds a running request's scratch data."""
    return {group.manager_cls.__name__ for group in cache.kv_cache_groups if group.prefix_cacheable}
