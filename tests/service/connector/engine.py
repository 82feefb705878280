"""vLLM's own scheduler and cache manager around both halves of the connector. Only the model is a stand-in.

Its KV at a position is a checksum of all tokens up to there, the adapter, the rank, the group and the layer. All groups
share one memory, as in vLLM. Each pass checks all that it reads, so any test fails on a block that is wrong, stale or
misplaced. It also records who wrote each block, and fails if a salt reads what another salt's request wrote.
"""

import copy
import itertools
import random
import zlib

import numpy as np
import torch
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import RequestStatus

from benchmarks.vllm_sharing import engine as driver
from benchmarks.vllm_sharing.engine import attention, base_config, latent, recurrent
from service.protocol.warmup import warmup_lengths

__all__ = ["KINDS", "Engine", "base_config"]

WARM_UP, LOADED = "a warm-up", "the host store"
KINDS = {
    "full": [attention("full")],
    "latent": [latent("latent")],
    "quantised": [attention("full", dtype=torch.uint8)],
    "two sizes": [attention("full"), attention("wide", block=32)],
    "sliding": [attention("full"), attention("window", "SlidingWindow", sliding_window=32)],
    "only sliding": [attention("window", "SlidingWindow", sliding_window=40)],
    "chunked": [attention("full"), attention("local", "ChunkedLocalAttention", attention_chunk_size=48)],
    "recurrent": [attention("full"), recurrent("state")],
    "only recurrent": [recurrent("state")],
    "all three": [attention("full"), attention("window", "SlidingWindow", sliding_window=32), recurrent("state")],
    "wide blocks": [attention("full", block=128), recurrent("state", block=128)],
    "partial blocks": [attention("full", block=64), recurrent("state", block=64)],  # Hits every 16 tokens.
}


class Engine(driver.Engine):
    """`drafts` tokens are speculated in each step, by a drafter whose KV depends on the next `lookahead` tokens."""

    def __init__(self, base, salts, *, kind="full", ranks=1, blocks=200, drafts=0, lookahead=0, change=None, **options):
        def configure(config, cache):
            config.parallel_config.tensor_parallel_size = config.parallel_config.world_size = ranks
            config.num_hash_lookahead_tokens = lookahead
            if kind == "partial blocks":
                config.cache_config.prefix_match_unit = 16
            if change:
                change(config, cache)

        groups = KINDS[kind]
        if drafts:
            groups = [
                recurrent("state", g.block_size, num_speculative_blocks=drafts) if _is_state(g) else g for g in groups
            ]
        super().__init__(base, groups, blocks, change=configure, **options)
        # What vLLM takes from an EAGLE model's configuration.
        self.scheduler.num_spec_tokens = self.scheduler.num_lookahead_tokens = drafts
        self.scheduler.num_prefill_lookahead = lookahead
        self.salts, self._drafts, self._lookahead, self._rng = salts, drafts, lookahead, random.Random(0)
        width = max(group.block_size for group in groups)
        self._memory = torch.full((ranks, 2, blocks, width, 16), torch.nan)  # Rank, layer, block, slot.
        self._writers = np.full((blocks, width), None)
        self.workers = [self._start_worker(rank, kind) for rank in range(ranks)]
        handshakes = {(0, rank): worker.get_handshake_metadata() for rank, worker in enumerate(self.workers)}
        self.connector = self.scheduler.connector
        self.connector.set_xfer_handshake_metadata_pp_aware(handshakes)
        self._aggregator = KVOutputAggregator.from_connector(self.connector, ranks)
        self.may_be_off = self._is_mid_step = False

    @property
    def connector_scheduler(self):
        return self.connector._scheduler

    def stores(self):
        return [worker._worker.blocks for worker in self.workers if worker._worker]

    def pinned(self):
        return set(self.connector_scheduler._pins._references) if self.connector_scheduler else set()

    def holds_any(self):
        return bool(self.pinned() or any(self.stores()))

    def block_ids(self, reply):
        return self.scheduler.kv_cache_manager.get_block_ids(reply.request.request_id)

    def add(self, tokens, salt, **details):
        if self.connector_scheduler:
            self.connector_scheduler.watcher.refresh()  # Rather than wait for its thread.
        reply = super().add(tokens, salt, **details)
        reply.writer = WARM_UP if self.salts.is_warm_up(salt) else salt
        return reply

    def ask(self, tenant, tokens, **details):
        return self.send(tokens, self.salts.for_tenant(tenant), **details)

    def warm(self, tokens, **details):
        """As the gateway does it. The last probe is answered once the remote store has the new blocks."""
        for length in warmup_lengths(len(tokens), self.probe(**details).checkpoint_tokens):
            reply = self.send(tokens[:length], self.salts.for_warm_up(), **details)
        self.probe(**details)
        return reply

    def probe(self, **details):
        return self.send([0], self.salts.for_warm_up(), **details).receipt

    def abort(self, reply):
        self.scheduler.finish_requests(reply.request.request_id, RequestStatus.FINISHED_ABORTED)

    def step(self):
        self._is_mid_step = True
        super().step()
        self._is_mid_step = False
        if self._drafts and self._depth == 1:
            running = [request.request_id for request in self.scheduler.running]
            self.scheduler.update_draft_token_ids(DraftTokenIds(running, [[7] * self._drafts for _ in running]))

    def check_balance(self):
        if self._is_mid_step:  # The test has failed, and vLLM would wait for ever for that step's output.
            return
        self.run()
        self.send([1], None)
        assert self.blocks_in_use == len(self.pinned())
        assert self.connector_scheduler or self.may_be_off, self.connector._why_off
        if self.connector_scheduler:
            assert len(self.pinned()) <= self.connector_scheduler._pins.budget
            assert all(store.keys() == self.connector._host._held for store in self.stores())
            assert not self.connector_scheduler._requests

    def close(self):
        for connector in (self.connector, *self.workers):
            connector.shutdown()

    def _start_worker(self, rank, kind):
        own = copy.copy(self.config)
        own.parallel_config = copy.copy(own.parallel_config)
        own.parallel_config.rank = rank
        worker = KVConnectorFactory.create_connector(own, KVConnectorRole.WORKER, self.cache)
        pages = self._memory[rank] if kind != "quantised" else []  # Its pages are smaller than the stand-in's.
        worker.register_kv_caches(dict(zip(self.cache.kv_cache_groups[0].layer_names, pages, strict=False)))
        return worker

    def _execute(self, step):
        for source, target in step.kv_cache_block_copies or ():
            self._memory[:, :, target], self._writers[target] = self._memory[:, :, source], self._writers[source]
        pieces = [_Piece(self, name, count, step) for name, count in step.num_scheduled_tokens.items()]
        for number, group in enumerate(self.cache.kv_cache_groups):
            # An attention layer writes before it reads. A recurrent one reads the last state, and writes the next.
            for act, piece in itertools.product((self._write, self._read)[:: -1 if _is_state(group) else 1], pieces):
                act(piece, number, group)
        outputs = [self._run_worker(worker, step) for worker in self.workers]
        outputs[0].sampled_token_ids = [piece.sampled for piece in pieces]
        return self._aggregator.aggregate(outputs)

    def _run_worker(self, worker, step):
        worker.bind_connector_metadata(copy.deepcopy(step.kv_connector_metadata))
        worker.start_load_kv(None)  # vLLM starts asynchronous loads after the pass.
        for command in step.kv_connector_metadata.commands:
            if hasattr(command, "request_id"):
                self._writers[list(command.block_ids.values())] = LOADED
        worker.wait_for_save()
        results = worker.get_transfer_results(step.finished_req_ids)
        report = KVConnectorOutput(
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            kv_connector_worker_meta=worker.build_connector_worker_meta(),
        )
        worker.clear_connector_metadata()
        return ModelRunnerOutput(req_ids=list(step.num_scheduled_tokens), kv_connector_output=report)

    def _write(self, piece, number, group):
        size = group.block_size
        if _is_state(group):  # At the end, and at the block boundary that accepted drafts have crossed.
            crossed = [end - 1 for end in range(piece.start + 1, piece.stop) if piece.is_decoding and end % size == 0]
            positions = np.array([*crossed, piece.stop - 1])
        else:
            positions = np.arange(piece.start, piece.stop)
        blocks, slots, values = self._place(piece, number, group, positions)
        is_shared = np.isin(blocks, list(self.pinned()))
        assert not is_shared.any(), "a pass would write a pinned block"
        self._memory.numpy()[:, :, blocks, slots], self._writers[blocks, slots] = values, piece.reply.writer

    def _read(self, piece, number, group):
        params = group.manager_config.params
        if _is_state(group):
            first, stop = max(0, piece.start - 1), piece.start
        elif chunk := getattr(params, "attention_chunk_size", None):
            first, stop = piece.start // chunk * chunk, piece.stop
        else:
            first, stop = max(0, piece.start + 1 - getattr(params, "sliding_window", piece.stop + 1)), piece.stop
        if not _is_state(group):  # The drafter's KV of the newest positions is not final.
            stop = max(first, min(stop, len(piece.tokens) - self._lookahead))
        blocks, slots, values = self._place(piece, number, group, np.arange(first, stop))
        assert (self._memory.numpy()[:, :, blocks, slots] == values).all(), "a pass would read wrong KV"
        assert set(self._writers[blocks, slots]) <= {piece.reply.writer, WARM_UP, LOADED}, "it read another salt's KV"

    def _place(self, piece, number, group, positions):
        """Where the KV of these positions lives, and what it must be on each rank and layer."""
        blocks = np.array(piece.tables[number])[positions // group.block_size]
        slots = positions * 0 if _is_state(group) else positions % group.block_size
        sums = piece.sums[positions + (0 if _is_state(group) else self._lookahead)]
        ranks, layers = np.ogrid[: len(self.workers), :2]
        return blocks, slots, ((1000 * number + 100 * ranks + 20 * layers)[..., None] + sums)[..., None] + np.arange(16)


class _Piece:
    """A request's part of a step. Making one samples its tokens, and accepts a random number of its drafts."""

    def __init__(self, engine, name, count, step):
        self.reply = reply = engine.replies[name]
        request, drafts = reply.request, len(step.scheduled_spec_decode_tokens.get(name, ()))
        prompt, known = list(request.prompt_token_ids), request.num_prompt_tokens + len(reply.tokens)
        self.tables = engine.block_ids(reply)
        # Under overlap, the scheduler's count includes drafts that have been rejected since.
        self.start = min(request.num_computed_tokens - count, known - 1)
        self.is_decoding = self.start == known - 1
        self.stop = self.start + count - engine._rng.randint(0, drafts)
        reply.computed += max(0, min(self.stop, len(prompt)) - self.start)
        self.sampled = [next_token(position) for position in range(known, self.stop + 1)]
        reply.tokens += self.sampled
        self.tokens = prompt + reply.tokens
        adapter = request.lora_request.lora_name if request.lora_request else ""
        foreseen = self.tokens + [next_token(len(self.tokens) + ahead) for ahead in range(engine._lookahead)]
        sums = itertools.accumulate(
            foreseen, lambda sum_, token: hash((sum_, token)), initial=zlib.crc32(adapter.encode())
        )
        self.sums = np.array(list(sums)[1:]) % 2**20


def next_token(position):
    """What the stand-in generates at a position, whatever came before."""
    return 10 + position % 100


def _is_state(group):
    return group.manager_cls.__name__ == "MambaManager"
