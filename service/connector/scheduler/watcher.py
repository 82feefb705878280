"""Watches the vocabulary from a thread, so that the engine's steps never wait for its file or for a tokenizer."""

import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from dedup import PromptError, Vocabulary, VocabularyError
from dedup.text.template import ChatTemplate
from dedup.text.tokenizer import Tokenizer
from dedup.tokens import MIN_RUN, TOKEN_BYTES
from dedup.vocabulary import BusyError, Publication, SharedListing, follow_shared_listing
from service.connector.geometry import CacheGeometry
from service.connector.log import log
from service.connector.scheduler.openings import OpeningTree
from service.protocol.warmup import warmup_text

POLL_SECONDS = 0.1


class VocabularyWatcher:
    """Keeps `openings` current: a tree of at most `capacity` blocks of the public and group chunks.

    The tree is replaced whole when those chunks or the groups change, so the engine's thread reads it without a lock.
    """

    def __init__(
        self,
        path: Path,
        loaded_tokenizer: Any,
        geometry: CacheGeometry,
        *,
        capacity: int,
        max_tokens: int,
        checkpoint_tokens: int,
    ) -> None:
        self._tree = partial(OpeningTree, geometry=geometry, checkpoint_tokens=checkpoint_tokens)
        self.openings = self._empty = self._tree((), {}, capacity=0)
        self._database = Vocabulary(path).database
        self._tokenizer = Tokenizer(loaded_tokenizer)
        self._header = ChatTemplate(loaded_tokenizer).header
        self._capacity = capacity
        self._max_tokens = max_tokens
        self._shared = follow_shared_listing(self._database)
        self._listing: SharedListing | None = None  # What `openings` was built from.
        self._tokens: dict[Publication, bytes] = {}
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self.refresh()
        self._thread = threading.Thread(target=self._run, name="dedup-watcher", daemon=True)
        self._thread.start()

    def refresh(self) -> None:
        """Rebuild `openings` if the vocabulary has changed. Only new chunks are tokenised."""
        with self._lock:
            listing = self._shared.get()
            if listing is not self._listing and listing != self._listing:
                used: dict[Publication, bytes] = {}
                texts = self._texts(listing.chunks, used)
                self.openings = self._tree(texts, listing.groups, capacity=self._capacity)
                self._tokens = used
            self._listing = listing

    def grow(self, blocks: int) -> None:
        with self._lock:
            self._capacity, self._listing = self._capacity + blocks, None
        with suppress(BusyError):  # The thread tries again.
            self.refresh()

    def close(self) -> None:
        self._stopping.set()
        self._thread.join()
        self._database.close()

    def _run(self) -> None:
        has_warned = False
        try:
            while not self._stopping.wait(POLL_SECONDS):
                try:
                    self.refresh()
                    has_warned = False
                except BusyError:
                    continue
                except VocabularyError as error:
                    if not has_warned:
                        log.warning("token-dedup goes on from the last state of the vocabulary: %s", error)
                    has_warned = True
        finally:  # No removal would be noticed from here on, so nothing may be served.
            self.openings = self._empty

    def _texts(self, chunks: list[Publication], used: dict[Publication, bytes]) -> Iterator[tuple[str, bytes]]:
        """Each chunk's scope and tokens, recorded in `used`. It is lazy, so those that don't fit aren't tokenised."""
        for chunk in chunks:
            tokens = used[chunk] = self._tokens[chunk] if chunk in self._tokens else self._tokenise(chunk)
            if len(tokens) >= MIN_RUN * TOKEN_BYTES:
                yield chunk.scope, tokens

    def _tokenise(self, chunk: Publication) -> bytes:
        text = warmup_text(self._database, chunk, self._header)
        try:
            return self._tokenizer.encode(text, limit=self._max_tokens)[: self._max_tokens].tobytes() if text else b""
        except PromptError as error:
            log.warning("token-dedup leaves out the chunk %s: %s", chunk.id[:12], error)
            return b""
