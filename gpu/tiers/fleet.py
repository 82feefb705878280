"""The pages of public chunks, which engines with one fingerprint hand each other through a store of bytes."""

import threading
import time
from collections.abc import Collection, Generator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from dedup.identity import digest
from dedup.tokens import Tokens, common_prefix
from gpu.kvcache.indices import PhysicalSlots
from gpu.kvcache.pool import SPREAD
from gpu.kvcache.tree import Owner
from gpu.tiers.config import SharedBytes
from gpu.tiers.copier import Copier, HostCopy
from gpu.tiers.files import EXACT_VERSION, MOVABLE_VERSION, raw_bytes
from gpu.tiers.pages import Page, prefix_digests

STALL_SECONDS = 10.0  # A fetch that takes longer ends with what it has.
RETRY_SECONDS = 2.0
_READERS = 4
_MOST_UPLOADS = 256  # Pages that wait in host memory for their turn.
_ID = np.dtype("<i4")

Fetched = list[tuple[Page, HostCopy]]


class RemoteTier:
    """Fetches and uploads public chunks' pages in threads, so that no call waits under the engine's lock.

    A value is a page's token IDs, then for a movable copy their spread, and then their KV.
    """

    def __init__(self, store: SharedBytes, fingerprint: str, copier: Copier) -> None:
        self._store, self._fingerprint, self._copier = store, fingerprint, copier
        self._writer = ThreadPoolExecutor(1, "dedup-fleet-writer")  # One, so that a deletion follows its upload.
        self._readers = ThreadPoolExecutor(_READERS, "dedup-fleet-reader")
        self._room = threading.Semaphore(_MOST_UPLOADS)
        self._closed = threading.Event()

    def fetch(self, owner: Owner, chunk: str, tokens: Tokens, start: int) -> Generator[None, None, Fetched]:
        """The pages that continue the chunk's built `tokens` from `start`, each cut to where it agrees with them."""
        found: Fetched = []
        abandoned, deadline = threading.Event(), time.monotonic() + STALL_SECONDS
        reading = self._readers.submit(self._read, owner, chunk, tokens, start, found, abandoned)
        try:
            while not reading.done() and time.monotonic() < deadline:
                yield None
        finally:
            abandoned.set()
        return found.copy()

    def share(
        self, owner: Owner, chunk: str, tokens: Tokens, physical_slots: PhysicalSlots, spread: np.ndarray | None
    ) -> None:
        """From the first token, since what was resident may have been built as another chunk, or lost by the store."""
        size = self._copier.page_tokens
        for first, prefix in prefix_digests(owner, tokens, 0, size):
            if not self._room.acquire(blocking=False):
                return
            try:
                copy = self._copier.offload(physical_slots[first : first + size])
            except torch.OutOfMemoryError:  # The request must not fail for a cache's sake.
                self._room.release()
                return
            head = tokens[first : first + size].astype(_ID).tobytes()
            head += b"" if spread is None else spread[first : first + size].tobytes()
            self._writer.submit(self._upload, self._key(owner, chunk, prefix), head, copy)

    def remove(self, chunks: Collection[str]) -> None:
        """Under every fingerprint, since text can be recovered from KV."""
        if chunks and not self._closed.is_set():
            self._writer.submit(self._delete, chunks)

    def close(self) -> None:
        self._closed.set()
        self._readers.shutdown(wait=False, cancel_futures=True)
        self._writer.shutdown()

    def _key(self, owner: Owner, chunk: str, prefix: str) -> str:
        version = MOVABLE_VERSION if owner.kind == "movable" else EXACT_VERSION
        return f"{chunk}/{digest(version=version, fingerprint=self._fingerprint, prefix=prefix)}"

    def _read(
        self, owner: Owner, chunk: str, tokens: Tokens, start: int, found: Fetched, abandoned: threading.Event
    ) -> None:
        size, is_movable = self._copier.page_tokens, owner.kind == "movable"
        head_bytes = _ID.itemsize + is_movable * SPREAD.itemsize
        for first, prefix in prefix_digests(owner, tokens, start, size):
            data = b"" if abandoned.is_set() else self._store.get(self._key(owner, chunk, prefix)) or b""
            count, rest = divmod(len(data), head_bytes + self._copier.bytes_per_token)
            if rest or not 0 < count <= size:
                return
            length = common_prefix(np.frombuffer(data, _ID, count), tokens[first : first + size])
            if first + length <= start:
                return
            kv = self._copier.host_buffer(count)
            raw_bytes(kv)[:] = np.frombuffer(data, np.uint8, offset=count * head_bytes)
            spread = np.frombuffer(data, SPREAD, length, count * _ID.itemsize).copy() if is_movable else None
            found.append((Page(owner, chunk, first, prefix, tokens[first : first + length], spread), HostCopy(kv)))
            if length < size:
                return

    def _upload(self, key: str, head: bytes, copy: HostCopy) -> None:
        try:
            self._store.put(key, b"".join([head, raw_bytes(copy.wait())]))
        finally:
            self._room.release()

    def _delete(self, chunks: Collection[str]) -> None:
        while not self._store.delete_under(*chunks) and not self._closed.wait(RETRY_SECONDS):
            pass
