"""The connector's handling of warm-ups, the only requests whose blocks it keeps."""

import secrets
from collections.abc import Set
from itertools import takewhile

from dedup.identity import digest
from dedup.tokens import MIN_RUN
from service.connector import internals
from service.connector.metadata import BlockKey
from service.connector.scheduler.host_index import HostBlockIndex
from service.connector.scheduler.openings import OpeningTree
from service.connector.scheduler.pins import PinTable
from service.connector.scheduler.request import RequestState
from service.protocol.warmup import WarmupOutcome, WarmupReceipt

PUBLICATION_WAIT_SECONDS = 3  # A warm-up can arrive before the mirror has brought its text to this replica.

_BAD_ADAPTER = "the adapter's files can't be read, or changed while it was loaded"
_NOT_TEXT = "the warm-up holds more than text"


class WarmupHandler:
    """Admits warm-ups, keeps their blocks when they finish, and writes their receipts.

    A warm-up's salt only shows that a gateway sent it. If all of its tokens are published text, it is hashed again
    under a secret that never leaves this process. Those are the *public hashes*, and nothing else writes them.

    One warm-up is active at a time, so that two gateways don't have the same text computed twice.
    """

    def __init__(self, cache: internals.PrefixCache, pins: PinTable, host: HostBlockIndex) -> None:
        self._cache = cache
        self._pins = pins
        self._host = host
        self._secret = secrets.token_hex(32)
        self._epoch = secrets.token_hex(8)
        self._has_overflowed = False  # Whether a warm-up of this epoch found the budget spent.
        self._active: RequestState | None = None
        self._fetch_job: int | None = None
        self._saving: list[int] = []  # Blocks that must outlive their warm-up until the workers have copied them.

    def admit(self, state: RequestState, openings: OpeningTree) -> bool:
        """Whether the warm-up may run now. It first waits for those of its blocks that the remote store has."""
        if state.outcome is None:
            state.outcome = self._try_to_start(state, openings)
            if state is self._active:
                return False  # vLLM has looked it up under its old hashes.
        if state is self._active and self._fetch_job is not None:
            if not self._host.is_done(self._fetch_job):
                return False
            self._end_fetch(self._shareable(state.keys(openings), state, openings))
        return state.outcome is not None

    def finish(self, state: RequestState, openings: OpeningTree, block_table: list[int]) -> WarmupReceipt:
        """End a warm-up, whether it completed or was aborted. `block_table` is that of its first KV cache group."""
        if not self._pins.is_intact():
            self.reset()
        outcome, held = state.outcome or "unpublished", 0
        if state is self._active:
            self._end_fetch([])
            self._active = None
            if not openings.is_published(state.tokens):
                outcome = "unpublished"
            elif not state.request.num_output_tokens:
                outcome = "lost"
            else:
                outcome, held = self._keep(state, openings, block_table)
        elif outcome == "held" and state.length >= MIN_RUN:  # The cache was reset while it ran.
            outcome = "lost"
        self._has_overflowed |= outcome == "full"
        self._host.drop_spare(self._pins)
        why_bypassed = _NOT_TEXT if state.adapter else _BAD_ADAPTER
        return WarmupReceipt(
            epoch=self._epoch + (state.adapter.digest[:16] if state.adapter else ""),
            outcome=outcome,
            held_tokens=held,
            built_tokens=max(0, held - state.cached_tokens),
            shares=self._shares(state),
            checkpoint_tokens=openings.checkpoint_tokens,
            pinned_blocks=self._pins.used,
            budget_blocks=self._pins.budget,
            host_blocks=len(self._host),
            reason=why_bypassed if outcome == "bypassed" else None,
            token_bytes=self._cache.token_bytes,
        )

    def release_saved(self) -> None:
        """The step just scheduled copies them, and only a later one could reuse them."""
        if self._saving:
            self._cache.unpin(self._saving)
            self._saving = []

    def keep_only(self, openings: OpeningTree, adapters: Set[str]) -> None:
        """Drop the blocks of other text and other adapters."""
        has_dropped = self._pins.keep_only(openings, adapters) | self._host.keep_only(openings, adapters)
        if has_dropped and (self._has_overflowed or openings.is_full):  # Others fit now, or these had to make way.
            self.new_epoch()

    def reset(self) -> None:
        """Release every pin, and make whatever vLLM still has under the public hashes unreachable."""
        self._end_fetch([])
        self._active, self._secret = None, secrets.token_hex(32)
        self.new_epoch()
        self.release_saved()
        self._host.cancel_saves()
        self._pins.clear()

    def new_epoch(self) -> None:
        """Have the gateways warm this replica again."""
        self._epoch, self._has_overflowed = secrets.token_hex(8), False

    def _try_to_start(self, state: RequestState, openings: OpeningTree) -> WarmupOutcome | None:
        """The outcome that the warm-up can expect, or None if it has to wait."""
        if state.length < state.request.num_prompt_tokens or state.adapter is None:
            return "bypassed"
        if state.length < MIN_RUN:  # A probe, which asks for the epoch. It is answered once all uploads are done.
            return None if self._host.is_uploading() else "held"
        if self._active:
            return None
        if not openings.is_published(state.tokens):
            if state.may_wait(PUBLICATION_WAIT_SECONDS):
                return None
            return "full" if openings.is_full else "unpublished"
        self._active = state
        # vLLM's hashes name an adapter, but don't cover its contents.
        internals.rehash(state.request, digest(secret=self._secret, adapter=state.adapter.digest))
        missing = [key for key in self._shareable(state.keys(openings), state, openings) if key not in self._pins]
        self._fetch_job = self._host.start_fetch(missing)
        return "held"

    def _keep(self, state: RequestState, openings: OpeningTree, block_table: list[int]) -> tuple[WarmupOutcome, int]:
        """Pin a completed warm-up's blocks, and save those past the budget. Returns the outcome and the tokens held."""
        assert state.adapter
        adapter, geometry = state.adapter.digest, openings.geometry
        path, keys = state.path(openings), state.keys(openings)
        pinning = self._pins.add(adapter, path, internals.block_hashes(state.request), state.length, openings)
        if pinning.has_displaced:
            self.new_epoch()
        self._has_overflowed |= not pinning.had_room
        held = self._pins.longest_hit(adapter, path)
        if self._host.capacity:
            block_ids, shareable = dict(zip(keys, block_table, strict=False)), self._shareable(keys, state, openings)
            saved = self._host.save({key: block_ids[key] for key in keys[held:] + self._host.unshared(shareable)})
            self._cache.pin(saved)
            self._saving += saved
            self._host.upload(shareable)
            held += len(list(takewhile(self._host.__contains__, keys[held:])))
        needed = geometry.whole_blocks(state.length) if geometry.is_dense else geometry.checkpoint(state.length)
        outcome: WarmupOutcome = "held"
        if len(path) < needed:  # The tree ends where memory does.
            outcome = "full"
        elif held < needed and path[needed - 1].ends_hits_of:
            outcome = "lost" if pinning.had_room else "full"
        return outcome, held * geometry.block_size

    def _end_fetch(self, wanted: list[BlockKey]) -> None:
        if self._fetch_job is not None:
            self._host.end_fetch(self._fetch_job, wanted)
            self._fetch_job = None

    def _shares(self, state: RequestState) -> bool:
        return bool(self._host.model and state.adapter and state.adapter.is_shareable)

    def _shareable(self, keys: list[BlockKey], state: RequestState, openings: OpeningTree) -> list[BlockKey]:
        """The blocks that may go to and come from the remote store. A group's never leave the replica."""
        return [key for key in keys if openings.is_public(key.prefix)] if self._shares(state) else []
