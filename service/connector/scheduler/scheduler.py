"""The connector's scheduler, which decides which blocks each request gets."""

from itertools import takewhile
from typing import Any

from dedup.tokens import MIN_RUN
from service.connector import internals
from service.connector.metadata import WorkerReport
from service.connector.scheduler.adapters import LoraRegistry
from service.connector.scheduler.copies import CopyTracker
from service.connector.scheduler.host_index import HostBlockIndex
from service.connector.scheduler.pins import PinTable
from service.connector.scheduler.request import RequestState
from service.connector.scheduler.senders import Sender, SenderLookup
from service.connector.scheduler.warmup import WarmupHandler
from service.connector.scheduler.watcher import VocabularyWatcher
from service.protocol.warmup import WarmupReceipt

BUSY_FILE_SECONDS = 0.1  # How long a request is put off while the vocabulary's file is being written.


class ConnectorScheduler:
    """The scheduler's half of the connector. It runs in the engine's loop, so no method blocks.

    A request goes through `add_request`, `public_hashes` during vLLM's own look-up, `match`, `load` if host memory has
    more for it, and `finish_request`. A preempted request is looked up again.
    """

    def __init__(
        self,
        cache: internals.PrefixCache,
        pins: PinTable,
        host: HostBlockIndex,
        watcher: VocabularyWatcher,
        senders: SenderLookup,
        loras: LoraRegistry,
    ) -> None:
        self.cache = cache
        self.watcher = watcher
        self._pins = pins
        self._host = host
        self._senders = senders
        self._loras = loras
        self._adapters = loras.digests()  # As of the last warm-up.
        self._openings = watcher.openings
        self._block_size = cache.geometry.block_size
        self._warmups = WarmupHandler(cache, pins, host)
        self._copies = CopyTracker(cache)
        self._requests: dict[str, RequestState] = {}

    def add_request(self, request: Any) -> None:
        self._requests[request.request_id] = RequestState(request, internals.prompt_tokens(request))
        self._apply_removals()

    def public_hashes(self, request: Any, max_tokens: int) -> list[bytes]:
        """The hashes of the pinned blocks that the request may hit. Each is sure to be in vLLM's prefix cache."""
        state = self._requests[request.request_id]
        state.was_looked_up = True
        state.sender = sender = state.sender or self._identify(state)
        if sender is None or sender.is_warmup:  # An admitted warm-up's own hashes are the public ones.
            return []
        state.adapter = self._loras.get(request.lora_request)
        if state.adapter is None:
            return []
        path = state.path(self._openings)[: max_tokens // self._block_size]
        return self._pins.public_hashes(state.adapter.digest, path, self._openings.scopes_of(sender.tenant))

    def match(self, request: Any, computed_tokens: int) -> int | None:
        """How many tokens host memory has after `computed_tokens`, or None if vLLM should look up again next step."""
        state = self._requests[request.request_id]
        state.offered = []
        if not state.was_looked_up:
            raise LookupError("its scheduler looks blocks up without get_computed_blocks")
        if state.sender is None:
            return None
        if state.sender.is_warmup:
            if not self._loras.register(request.lora_request):
                return None
            state.adapter = self._loras.get(request.lora_request)
            if not self._warmups.admit(state, self._openings):
                return None
        if len(self._host) and not state.load_failed:
            state.first_offered = computed_tokens // self._block_size
            # The last token is always computed, for its logits.
            keys = state.keys(self._openings, state.first_offered, (request.num_tokens - 1) // self._block_size)
            held = list(takewhile(self._host.__contains__, keys))
            if len(held) * self._block_size >= MIN_RUN:  # A load costs a step, which fewer tokens don't repay.
                state.offered = held
        state.cached_tokens = computed_tokens + len(state.offered) * self._block_size
        return state.cached_tokens - computed_tokens

    def load(self, request: Any, block_table: list[int], tokens: int) -> None:
        """Have the workers load the first `tokens` of the last match, for which vLLM has now allocated blocks."""
        state = self._requests[request.request_id]
        keys = state.offered[: -(-tokens // self._block_size)]
        block_ids = dict(zip(keys, block_table[state.first_offered :], strict=False))
        self._host.load(request.request_id, block_ids)
        if state.sender and not state.sender.is_warmup:
            self._copies.record(request, state.sender.tenant, state.first_offered, block_ids)

    def end_step(self) -> None:
        """vLLM has scheduled a step, which will carry out the commands queued so far."""
        self._warmups.release_saved()
        self._apply_removals()

    def update_from_workers(self, report: WorkerReport, failed_loads: set[str]) -> None:
        if self._host.update(report):
            self._warmups.new_epoch()
        for request_id in failed_loads & self._requests.keys():
            self._requests[request_id].load_failed = True

    def finish_request(self, request: Any, block_table: list[int]) -> WarmupReceipt | None:
        """Returns a receipt for a warm-up, and None for any other request."""
        state = self._requests.pop(request.request_id, None)
        if state is None or state.sender is None or not state.sender.is_warmup:
            return None
        if self._loras.forget_unloaded():
            self._warmups.new_epoch()  # In case it is the gateways that were away.
        known, self._adapters = self._adapters, self._loras.digests()
        if known - self._adapters:  # One was unloaded, or replaced by another of its name.
            self._warmups.keep_only(self._openings, self._adapters)
        return self._warmups.finish(state, self._openings, block_table)

    def reset(self) -> None:
        """Give every block back to vLLM."""
        self._warmups.reset()

    def _identify(self, state: RequestState) -> Sender | None:
        salt = state.request.cache_salt
        if (sender := self._senders.identify(salt)) or state.may_wait(BUSY_FILE_SECONDS):
            return sender
        return self._senders.last_known(salt)

    def _apply_removals(self) -> None:
        """Move to the watcher's latest openings, and take back the blocks that they no longer allow."""
        if (openings := self.watcher.openings) is not self._openings:
            self._openings = openings
            self._warmups.keep_only(openings, self._loras.digests())
            self._copies.revoke(openings)
        self._copies.evict_revoked(self._requests)
