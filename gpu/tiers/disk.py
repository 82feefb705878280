"""The disk tier. Its index changes at once, under the engine's lock, and its threads bring the files in line."""

import shutil
import time
import warnings
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from safetensors import SafetensorError

from dedup import DedupError
from gpu.tiers.copier import Copier, HostCopy
from gpu.tiers.files import BadPageError, describe_page, read_page, write_page
from gpu.tiers.folder import Folder
from gpu.tiers.pages import Page, PageIndex

READERS = 8
_MOST_WRITES = 256  # Pages that wait in host memory for their turn.
_HEADER_BYTES = 2048  # Counted for each file, and more than its header takes.

Read = Future[tuple[HostCopy, float]]  # With the seconds that reading took.


class DiskTier:
    """Pages as files in a folder, within a budget of bytes."""

    def __init__(
        self, folder: Folder, fingerprint: str, budget: int | None, copier: Copier, chunk_ids: Collection[str]
    ) -> None:
        self.dropped_tokens = 0  # Pushed out by the budget, or not written.
        self._folder, self._fingerprint, self._copier = folder, fingerprint, copier
        self._writer = ThreadPoolExecutor(1, "dedup-disk-writer")  # One, so that a deletion follows its write.
        self._readers = ThreadPoolExecutor(READERS, "dedup-disk-reader")
        self._writes: dict[Page, tuple[HostCopy, Future[bool]]] = {}
        self._last: Future[bool] | Future[None] | None = None
        self._undeleted: dict[Path, str] = {}  # With their scopes. Only the writer changes these two.
        self._sweep_failed = False
        try:
            folder.keep_only(chunk_ids)
        except OSError as error:
            raise DedupError(f"can't delete a removed chunk's blocks in {folder.root}: {error.strerror}") from error
        found = self._scan()
        self.index = PageIndex(budget or (shutil.disk_usage(folder.root).free + sum(map(self._size, found))) // 2)
        for page in found:
            self._add_to_index(page)
        if not found and folder.others_have_blocks():
            warnings.warn(f"the blocks in {folder.root} are of another model or configuration", stacklevel=1)

    @property
    def is_behind(self) -> bool:
        self.settle()
        return len(self._writes) >= _MOST_WRITES

    def put(self, page: Page, copy: HostCopy) -> None:
        if self._add_to_index(page):
            self._last = written = self._writer.submit(self._write, page, copy)
            self._writes[page] = copy, written

    def read(self, page: Page) -> Read:
        if page in self._writes:
            waiting: Read = Future()
            waiting.set_result((self._writes[page][0], 0.0))
            return waiting
        return self._readers.submit(self._read, page)

    def reject(self, page: Page, cause: object) -> None:
        """The file stays until its page is written again. One that was dropped meanwhile is no surprise."""
        if page in self.index:
            self.index.remove(page)
            _warn_unused(self._folder.path_of(page), cause)
            if not page.chunk:  # Erasure must not miss it.
                self._delete(page)

    def remove(self, page: Page) -> None:
        self.index.remove(page)
        self._delete(page)

    def keep_only(self, chunk_ids: Collection[str]) -> None:
        self._later(partial(self._sweep, chunk_ids))

    def delete_again(self, scope: str, chunk_ids: Collection[str]) -> None:
        """Retry the deletions that have failed, and may have left some of a scope's blocks."""

        def retry() -> None:
            for path in [path for path, owner in self._undeleted.items() if owner == scope]:
                self._unlink(path, scope)
            if self._sweep_failed:
                self._sweep(chunk_ids)

        self._later(retry)

    def has_leftovers(self, scope: str) -> bool:
        return self._sweep_failed or scope in list(self._undeleted.values())

    def settle(self) -> None:
        """Forget the writes that have ended, and the pages of those that failed."""
        while self._writes and (oldest := next(iter(self._writes.items())))[1][1].done():
            page, (_, written) = oldest
            del self._writes[page]
            if not written.result() and page in self.index:
                self.index.remove(page)
                self.dropped_tokens += len(page.tokens)

    def wait(self) -> None:
        """Until the files are in line. Needs no lock."""
        if self._last is not None:
            self._last.result()

    def close(self) -> None:
        self._readers.shutdown(wait=False, cancel_futures=True)
        self._writer.shutdown()
        self.settle()
        self._folder.close()

    def _scan(self) -> list[Page]:
        """Oldest first, and a chunk's end before its start, as it would be evicted."""
        found = []
        for path in self._folder.blocks.glob("*.safetensors"):
            try:
                found.append((int(path.stat().st_mtime) // 60, describe_page(path, self._fingerprint)))
            except (OSError, BadPageError) as error:
                _warn_unused(path, error)
        return [page for _, page in sorted(found, key=lambda entry: (entry[0], -entry[1].start))]

    def _size(self, page: Page) -> int:
        spread = 0 if page.spread is None else 2 * page.spread.nbytes + 128  # In hexadecimal, with its recipe.
        return len(page.tokens) * self._copier.bytes_per_token + _HEADER_BYTES + spread

    def _add_to_index(self, page: Page) -> bool:
        for displaced in self.index.add(page, self._size(page)):
            self._delete(displaced)
            self.dropped_tokens += len(displaced.tokens)
        return page in self.index

    def _delete(self, page: Page) -> None:
        self._later(partial(self._unlink, self._folder.path_of(page), page.owner.scope))

    def _unlink(self, path: Path, scope: str) -> None:
        try:
            path.unlink(missing_ok=True)
        except OSError:
            self._undeleted[path] = scope
            raise
        self._undeleted.pop(path, None)

    def _sweep(self, chunk_ids: Collection[str]) -> None:
        try:
            self._folder.keep_only(chunk_ids)
        except OSError:
            self._sweep_failed = True
            raise
        self._sweep_failed = False

    def _later(self, change: Callable[[], None]) -> None:
        def attempt() -> None:
            try:
                change()
            except OSError as error:
                warnings.warn(f"can't delete a block in {self._folder.root}: {error.strerror}", stacklevel=1)

        if self._folder.close.alive:
            self._last = self._writer.submit(attempt)
        else:
            attempt()

    def _write(self, page: Page, copy: HostCopy) -> bool:
        """A file gets its name only once it is whole. After a power cut, its checksum tells if it still is."""
        unfinished = self._folder.scratch / "unfinished"
        try:
            try:
                write_page(unfinished, self._fingerprint, page, copy.wait())
                unfinished.replace(self._folder.path_of(page))
            finally:
                unfinished.unlink(missing_ok=True)
        except (OSError, SafetensorError) as error:
            warnings.warn(f"can't write blocks to {self._folder.root}: {_cause(error)}", stacklevel=1)
            return False
        self._undeleted.pop(self._folder.path_of(page), None)
        return True

    def _read(self, page: Page) -> tuple[HostCopy, float]:
        started = time.perf_counter()
        kv = read_page(self._folder.path_of(page), self._fingerprint, page, self._copier.host_buffer)
        return HostCopy(kv), time.perf_counter() - started


def _cause(error: object) -> object:
    return getattr(error, "strerror", None) or error


def _warn_unused(path: Path, cause: object) -> None:
    warnings.warn(f"{path} is not used, and will be computed again: {_cause(cause)}", stacklevel=1)
