"""Keeps every replica's connector supplied with the published text, by sending it requests that hold nothing else."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import aiohttp

from dedup import Vocabulary, VocabularyError
from dedup.identity import PUBLIC, digest
from dedup.text.encoder import PromptEncoder
from dedup.vocabulary import Publication, follow_shared_listing
from service.gateway.warmup.client import WarmupClient, WarmupError
from service.gateway.warmup.state import WarmupState
from service.tenancy.salts import Salts

_log = logging.getLogger(__name__)

BUILDER_SECONDS = 120  # The longest that one replica waits for another to build a chunk.


class Warmer:
    """The background tasks that keep replicas warm. Use it only from the event loop's thread.

    Each model on each watched replica has a task of its own, so a slow or broken one holds up no other for long.
    A change of the vocabulary is noticed within `poll_seconds`. Every `probe_seconds`, a request of one token asks
    whether the replica still has its blocks, which also reveals a restart that fell between two health checks.
    """

    def __init__(
        self,
        session: aiohttp.ClientSession,
        vocabulary: Vocabulary,
        salts: Salts,
        *,
        poll_seconds: float = 0.25,
        probe_seconds: float = 10,
    ) -> None:
        self._session = session
        self._database = vocabulary.database
        self._shared = follow_shared_listing(self._database)
        self._salts = salts
        self._poll_seconds = poll_seconds
        self._probe_seconds = probe_seconds
        self._chunks: list[Publication] = []
        self._states: dict[tuple[str, str], WarmupState] = {}
        self._tasks: dict[WarmupState, asyncio.Task[None]] = {}

    def watch(
        self,
        url: str,
        model: str,
        encoder: PromptEncoder,
        *,
        headers: Mapping[str, str] | None = None,
        context: int | None = None,
    ) -> None:
        """Keep `model` warm on a healthy replica whose context length is `context`. Calling again costs nothing."""
        if (url, model) not in self._states:
            client = WarmupClient(self._session, url, model, headers or {}, self._salts)
            self._states[url, model] = WarmupState(client, self._database, encoder)
        state = self._states[url, model]
        state.context = context
        if state not in self._tasks or self._tasks[state].done():
            self._tasks[state] = asyncio.create_task(self._keep_warm(state))

    def unwatch(self, url: str) -> None:
        """Stop warming a replica that is down. If it comes back with its blocks, none is computed again."""
        for state in [state for state in self._tasks if state.client.url == url]:
            self._tasks.pop(state).cancel()

    def restarted(self, url: str) -> None:
        """Ask a replica at once what it still holds."""
        for state in self._states.values():
            if state.client.url == url:
                state.invalidate()

    def token_bytes(self, url: str, model: str) -> int | None:
        return state.token_bytes if (state := self._states.get((url, model))) else None

    @property
    def built_tokens(self) -> int:
        return sum(state.built_tokens for state in self._states.values())

    def status(self) -> list[dict[str, Any]]:
        """For the operator: how warm each watched replica is, and why not. Sorted by URL, and then by model."""
        return [state.status(self._chunks) for _, state in sorted(self._states.items()) if state in self._tasks]

    async def run(self) -> None:
        """Follow the vocabulary until cancelled, and then stop all warming."""
        try:
            while True:
                try:
                    self._set_chunks((await asyncio.to_thread(self._shared.get_or_last)).chunks)
                except VocabularyError as error:
                    _log.warning("warming goes on from the last state of the vocabulary: %s", error)
                    await asyncio.sleep(self._probe_seconds)
                await asyncio.sleep(self._poll_seconds)
        finally:
            tasks, self._tasks = self._tasks.values(), {}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _set_chunks(self, chunks: list[Publication]) -> None:
        if chunks != self._chunks:
            self._chunks = chunks
            for state in self._states.values():
                state.keep_only(chunks)

    async def _keep_warm(self, state: WarmupState) -> None:
        failures = 0
        while True:
            state.wake.clear()
            try:
                await self._round(state)
                state.set_fault(None)
                failures = 0
            except (WarmupError, VocabularyError) as error:
                state.set_fault(str(error))
                failures = min(failures + 1, 16)
            # Exponential backoff: a passing fault is retried soon, and a backend with no connector seldom.
            pause = min(2 ** (failures - 1), 6 * self._probe_seconds) if failures else self._probe_seconds
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await state.wake.wait()

    async def _round(self, state: WarmupState) -> None:
        """Warm the chunks that the replica lacks, in order. A change of the vocabulary ends the round early."""
        chunks = self._chunks
        # Probe after the last chunk's removal too, since an idle engine frees nothing until it takes a step.
        if chunks or state.epoch is not None:
            await state.start_round()
        for index, chunk in enumerate(chunks):
            if chunks is not self._chunks:
                return
            if state.needs(chunk):
                if state.shares and chunk.scope == PUBLIC:
                    await self._let_one_build(state, chunk)
                await state.warm(chunk)
            if state.skip_if_full(chunks, index):
                break
        state.finish_round()

    async def _let_one_build(self, state: WarmupState, chunk: Publication) -> None:
        """Wait for one replica to compute the chunk, so that the rest can fetch it. Every gateway picks the same."""
        peers = [peer for peer in self._tasks if peer.client.model == state.client.model and peer.may_build]
        builder = max(peers, key=lambda peer: digest(chunk=chunk.id, replica=peer.client.url), default=state)
        if builder is not state:
            with suppress(WarmupError, TimeoutError):  # The builder's own task reports its faults.
                async with asyncio.timeout(BUILDER_SECONDS):
                    await builder.warm(chunk)
