"""Keeps a vocabulary's file in step with the server, in both directions."""

import heapq
import logging
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

from dedup import VocabularyError
from service.sharing.entry import BATCH_ROWS, Version
from service.sharing.hub import Cursor, Hub, News
from service.sharing.link import ServerAwayError, ServerRefusalError
from service.sharing.replica import Replica
from service.sharing.tables import urgency

__all__ = ["Mirror"]

POLL_SECONDS = 0.1
_RETRY_SECONDS = 0.5
_log = logging.getLogger(__name__)


class Mirror:
    """`with Mirror(url, path):` catches up, and then keeps the file current from a thread. The file may be new.

    Whoever uses the file needs to know nothing of this. While the server is away the file stays as it is, and its own
    changes wait in it. `on_change` is called when the file's chunks or groups may have changed, from that thread,
    with the tenants that were erased since the last call.
    """

    def __init__(
        self, url: str, path: str | os.PathLike[str], on_change: Callable[[list[str]], None] | None = None
    ) -> None:
        self._hub = Hub(url)
        self._replica = Replica(Path(path))
        self._on_change = on_change
        self._cursor: Cursor | None = None
        self._wanted: dict[str, int] = {}  # The urgency of each row of which the server has a newer version.
        self._revision, self._erasures = self._replica.revision(), self._replica.erasures()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="dedup-mirror", daemon=True)
        self.was_blank = self._replica.is_blank()
        self.failure: str | None = None  # Why the last step failed, if it did.
        self.in_step_at: float | None = None  # When nothing was last left to send or fetch, as a Unix time.
        self.unsent = 0

    def catch_up(self) -> None:
        """Before `start`. A server that is away is no error, but one that refuses this client is."""
        try:
            while self.step():
                pass
        except ServerRefusalError:
            raise
        except ServerAwayError as error:
            self._note_failure(error)

    def start(self) -> None:
        self._thread.start()

    def step(self) -> bool:
        """Send one batch and fetch one. Returns whether more may be waiting."""
        # Until a step succeeds, nothing is assumed of the server. And a file that may be stale listens before it sends.
        cursor, self._cursor = self._cursor, None
        self.unsent = self._replica.count_unsent()
        outgoing = self._replica.unsent() if cursor and self.unsent else []
        news = self._hub.exchange(cursor, outgoing)
        self._replica.mark({entry.name: entry.version for entry in outgoing}, sent=True)
        self._compare(news)
        self._fetch()
        self._cursor = news.cursor
        if self.failure:
            _log.warning("the shared state at %s is in use again", self._hub.link.name)
            self.failure = None
        is_busy = bool(news.is_complete or self._wanted or self.unsent > len(outgoing))
        if not is_busy:
            self.in_step_at, self.unsent = time.time(), 0
        return is_busy

    def close(self) -> None:
        """Sends what is left first, if the server is there."""
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()
        self._replica.close()
        self._hub.link.close()

    def __enter__(self) -> Self:
        try:
            self.catch_up()
        except BaseException:
            self.close()
            raise
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _follow(self) -> None:
        try:
            while not self._stopping.is_set():
                if not self._try_step():
                    self._stopping.wait(_RETRY_SECONDS if self.failure else POLL_SECONDS)
            while not self.failure and self._try_step() and self.unsent:
                pass
        finally:
            self.failure = "the mirror has stopped"  # So that no fault of ours can pass for being in step.

    def _try_step(self) -> bool:
        try:
            try:
                return self.step()
            finally:
                self._announce()  # Even without the server, since another process may have changed the file.
        except (ServerAwayError, VocabularyError) as error:
            self._note_failure(error)
            return False

    def _compare(self, news: News) -> None:
        held_version: Callable[[str], Version | None] = self._replica.version
        if news.is_complete:
            held = self._replica.versions()
            held_version = held.get
            lost = {name: own for name, own in held.items() if name not in news.versions or news.versions[name] < own}
            self._replica.mark(lost, sent=False)
            self._wanted.clear()
        for name, theirs in news.versions.items():
            if (own := held_version(name)) is None or own < theirs:
                self._wanted[name] = urgency(name)

    def _fetch(self) -> None:
        if names := heapq.nsmallest(BATCH_ROWS, self._wanted, key=self._wanted.__getitem__):
            entries = self._hub.fetch(names)
            self._replica.take(filter(None, entries))
            for name in names[: len(entries)]:
                del self._wanted[name]

    def _announce(self) -> None:
        if self._on_change and (revision := self._replica.revision()) != self._revision:
            erasures = self._replica.erasures()
            self._on_change(sorted(tenant for tenant, _ in erasures - self._erasures))
            self._revision, self._erasures = revision, erasures

    def _note_failure(self, error: Exception) -> None:
        if self.failure is None:
            _log.warning("going on from this sidecar's own file, because %s", error)
        self.failure = str(error)
