"""A part of a vocabulary's file that is kept in memory, so that its readers need not wait for a writer."""

import threading
import time
from collections.abc import Callable, Set
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from dedup.vocabulary.changes import ChangeLog, Position
from dedup.vocabulary.connections import BusyError, Stamp
from dedup.vocabulary.database import COMMIT_SECONDS, Database

SETTLED_SECONDS = 3  # Longer than a tick of any file system's clock.

T = TypeVar("T")


class _Held(NamedTuple, Generic[T]):
    value: T
    stamp: Stamp
    position: Position


class Snapshot(Generic[T]):
    """The result of `load`, which is run again only after a change whose subject `follows` accepts. Thread-safe.

    `update`, if given, makes the next value from the last one and those subjects, in place of `load`. Both run in a
    transaction. A change that the log doesn't explain, such as a restore, always leads to `load`.
    """

    def __init__(
        self,
        database: Database,
        load: Callable[[], T],
        follows: Callable[[str], bool],
        update: Callable[[T, Set[str]], T] | None = None,
    ) -> None:
        self._database, self._load, self._follows, self._update = database, load, follows, update
        self._log = ChangeLog(partial(database.run, patience=0))
        self._loading = threading.Lock()
        self._settled: _Held[T] | None = None  # Found current when its stamp was so old that any commit must change it.
        with database.transaction(writes=False):
            self._held = _Held(load(), database.transaction_stamp, self._log.position())

    @property
    def last(self) -> T:
        """The value as it was last read. It touches no file and no lock."""
        return self._held.value

    def is_current(self) -> bool:
        """Whether `last` is the last committed state. It never waits or loads, and can tell under a lock."""
        held, database = self._held, self._database
        if held is self._settled and not database.in_transaction and database.connections.stamp() == held.stamp:
            return True
        is_old = time.time_ns() - held.stamp.changed > SETTLED_SECONDS * 10**9
        if database.connections.committed_stamp() != held.stamp:
            return False
        try:
            if not self._log.is_at(held.position):  # Two commits within one tick of the clock leave the same stamp.
                return False
            if is_old and database.run("PRAGMA journal_mode", patience=0) == [("delete",)]:  # WAL commits elsewhere.
                self._settled = held
        except BusyError:
            pass
        return True

    def get(self, patience: float = COMMIT_SECONDS) -> T:
        """The current value. Raises `BusyError` only if the file has changed and then stays locked."""
        if self.is_current():
            return self.last
        if self._database.in_transaction:  # Other threads must not see what may yet be rolled back.
            return self._read(self._held).value
        with self._database.transaction(writes=False, patience=patience), self._loading:
            self._held = held = self._read(self._held)
        return held.value

    def get_or_last(self, patience: float = COMMIT_SECONDS) -> T:
        try:
            return self.get(patience)
        except BusyError:
            return self.last

    def _read(self, held: _Held[T]) -> _Held[T]:
        stamp, position = self._database.transaction_stamp, self._log.position()
        if position == held.position:
            return held if stamp == held.stamp else _Held(self._load(), stamp, position)
        if (subjects := self._log.subjects_since(held.position)) is None:
            return _Held(self._load(), stamp, position)
        if changed := set(filter(self._follows, subjects)):
            return _Held(self._update(held.value, changed) if self._update else self._load(), stamp, position)
        return _Held(held.value, stamp, position)
