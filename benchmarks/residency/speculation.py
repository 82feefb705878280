"""A log through the engine, without its passes. The pool has a quarter of all distinct KV, and host memory the rest.

Tenants take turns in two halves: each half is replayed with what was learned from the other.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.accelerator.scene import SPECK, no_pass, random_llama
from benchmarks.common import MODEL, mined_vocabulary, read_rows
from benchmarks.open_engine import OpenEngine
from benchmarks.prediction.examples import examples_of
from benchmarks.residency.lru import make_lru
from benchmarks.traffic.slices import Request, requests_of
from dedup import Vocabulary
from dedup.prediction.learning import learn
from dedup.text.loading import load_tokenizer
from dedup.vocabulary.learned import Learned, save_learned
from gpu import Tiers
from gpu.kvcache.block_store import ChunkCopy
from gpu.options import RequestOptions

SHARE = 0.25
_ROOM_FOR_ALL = 2**21
_SEEN_AHEAD = 4  # Requests, by the clairvoyant.


@dataclass(frozen=True)
class Bench:
    model: Any
    tokenizer: Any
    vocabulary: Vocabulary

    def engine(self, kv_tokens: int, **settings: Any) -> OpenEngine:
        return OpenEngine(self.model, self.vocabulary, tokenizer=self.tokenizer, kv_tokens=kv_tokens, **settings)

    def replay(self, requests: list[Request], kv_tokens: int, policy: str) -> Counter[str]:
        """Counts the tokens that a request had to wait for, which were in a tier or were published."""
        prefetches, profile = policy not in ("LRU", "eviction alone"), "profile" in policy
        counts: Counter[str] = Counter()
        with self.engine(kv_tokens, tiers=Tiers(host_tokens=_ROOM_FOR_ALL), speculation=SHARE * prefetches) as engine:
            core = engine.core
            engine.always_load_from_tiers()
            if policy == "LRU":
                make_lru(core.store)
            for number, request in enumerate(requests):
                if policy == "clairvoyant":
                    core.prefetch_queue.candidates = _foreknowledge(engine, requests[number + 1 :][:_SEEN_AHEAD])
                before = _fetched(engine)
                with core.loop.locked():  # So that nothing is prefetched before the count is read.
                    engine.submit(request.tokens, tenant=request.tenant, reuse="blend", max_tokens=1, profile=profile)
                    while core.scheduler.is_busy:
                        core.scheduler.tidy()
                        core.scheduler.step()
                    counts["missing"] += (arrived := _fetched(engine)) - before
                engine.step()
                core.loop.wait_until_idle()
                counts["prefetched"] += _fetched(engine) - arrived
            counts["useful"] = core.store.pool.prefetch_hits
        return counts

    def distinct_tokens(self, requests: list[Request]) -> int:
        with self.engine(_ROOM_FOR_ALL // 2) as engine:
            for request in requests:
                engine.generate(request.tokens, tenant=request.tenant, reuse="blend", max_tokens=1)
            return engine.stats().cached_tokens


def _fetched(engine: OpenEngine) -> int:
    return engine.core.context.builder.built_tokens + engine.core.storage.stats()["loaded_tokens"]


def _foreknowledge(engine: OpenEngine, coming: list[Request]) -> Callable[[], list[ChunkCopy]]:
    prompts = [
        engine.core.inputs.process(request.tokens, request.tenant, RequestOptions(reuse="blend")) for request in coming
    ]
    copies = []
    for prompt in prompts:
        copies += [ChunkCopy(prompt.opening)] if prompt.opening else []
        copies += [ChunkCopy(m.chunk, is_movable=True) for m in prompt.matches if m.stop > prompt.opening_length]
    return lambda: list(dict.fromkeys(copies))


def policies(log: Path, names: list[str]) -> Iterator[str]:
    tokenizer = load_tokenizer(MODEL)
    requests = requests_of(read_rows(log), MODEL)
    shape = {"vocab_size": len(tokenizer), "max_position_embeddings": max(len(r.tokens) for r in requests) + 1}
    bench = Bench(random_llama(SPECK | shape, "cpu"), tokenizer, mined_vocabulary(log))
    tenants = sorted({request.tenant for request in requests})
    halves = [[r for r in requests if tenants.index(r.tenant) % 2 == side] for side in (0, 1)]
    totals, pools = {name: Counter() for name in names}, []
    with patch("gpu.model.runner.ModelRunner.run", no_pass):
        for taught, replayed in (halves, halves[::-1]):
            pools.append(bench.distinct_tokens(replayed) // 4)
            fitting = [request for request in replayed if len(request.tokens) < pools[-1]]
            with bench.engine(2) as engine:
                examples = list(examples_of(engine.core.planner.catalog, taught))
            for name in names:
                learned = learn(examples, min_tenants=3, min_pair_tenants=1 if "one tenant" in name else 3)
                if name.startswith("popularity"):
                    learned = {chunk: Learned(version=1, share=entry.share) for chunk, entry in learned.items()}
                save_learned(bench.vocabulary, learned)
                totals[name] += bench.replay(fitting, pools[-1], name)
    yield f"{log.name.partition('.')[0]}: pools of {pools[0]:,} and {pools[1]:,} tokens"
    for name, counts in totals.items():
        fall = 1 - counts["missing"] / totals[names[0]]["missing"]
        prefetched = f"; {counts['prefetched']:,} prefetched, {counts['useful']:,} useful" * bool(counts["prefetched"])
        yield f"  {name}: {counts['missing']:,} not resident, {fall:.0%} fewer{prefetched}"
