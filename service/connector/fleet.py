"""One worker's traffic with the fleet's store. It runs in a thread, and in order, so a delete follows its upload."""

import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from service.connector.commands import Fetch, Key, Unshare, Upload
from service.connector.identity import fleet_key
from service.connector.pages import Pages
from service.sharing.blocks import Blocks

RETRY_SECONDS = 2


class Fleet:
    def __init__(self, url: str, pages: Pages, layout: str) -> None:
        self._store = Blocks(url)
        self._pages = pages
        self._layout = layout
        self._thread = ThreadPoolExecutor(1, "dedup-fleet")
        self._jobs: dict[int, Future[int]] = {}
        self._fetches: dict[int, tuple[dict[Key, torch.Tensor], threading.Event]] = {}
        self._undeleted: set[str] = set()
        self._retry_at = 0.0

    def fetch(self, fetch: Fetch) -> None:
        found, abandoned = self._fetches[fetch.job] = {}, threading.Event()
        self._jobs[fetch.job] = self._thread.submit(self._fetch, fetch, found, abandoned)

    def end_fetch(self, job: int) -> Mapping[Key, torch.Tensor]:
        """A fetch that is still running can write only to this mapping, which its caller lets go."""
        found, abandoned = self._fetches.pop(job)
        abandoned.set()
        return found

    def upload(self, upload: Upload, blocks: dict[Key, torch.Tensor]) -> None:
        self._jobs[upload.job] = self._thread.submit(self._upload, upload.model, blocks)

    def unshare(self, unshare: Unshare) -> None:
        self._thread.submit(self._delete, {fleet_key(unshare.model, self._layout, key) for key in unshare.keys})

    def poll(self) -> list[tuple[int, int]]:
        """The jobs that have ended, with how many blocks each moved. Also repeats deletes that failed."""
        if self._undeleted and time.monotonic() > self._retry_at:
            self._retry_at = time.monotonic() + RETRY_SECONDS
            self._thread.submit(self._delete, set())
        ended = [(job, self._jobs.pop(job)) for job, future in list(self._jobs.items()) if future.done()]
        return [(job, 0 if future.exception() else future.result()) for job, future in ended]

    def close(self) -> None:
        for _, abandoned in self._fetches.values():
            abandoned.set()
        self._thread.shutdown()
        self._store.close()

    def _fetch(self, fetch: Fetch, found: dict[Key, torch.Tensor], abandoned: threading.Event) -> int:
        for key in fetch.keys:
            data = None if abandoned.is_set() else self._store.get(fleet_key(fetch.model, self._layout, key))
            if data is None or len(data) != self._pages.block_bytes:
                break
            found[key] = self._pages.from_bytes(data)
        return len(found)

    def _upload(self, model: str, blocks: dict[Key, torch.Tensor]) -> int:
        names = [fleet_key(model, self._layout, key) for key in blocks]
        self._undeleted.difference_update(names)
        return sum(
            self._store.put(name, block.numpy().tobytes()) for name, block in zip(names, blocks.values(), strict=True)
        )

    def _delete(self, names: set[str]) -> None:
        self._undeleted |= names
        if self._store.delete(*self._undeleted):
            self._undeleted.clear()
