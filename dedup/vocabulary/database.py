"""Statements and transactions on a vocabulary's file."""

import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from dedup.vocabulary.changes import ChangeLog
from dedup.vocabulary.connections import (
    BUSY_SECONDS,
    BusyError,
    Connection,
    FileConnections,
    MemoryConnection,
    Stamp,
    busy,
    failure,
)

COMMIT_SECONDS = 0.5  # The longest that requests wait for a commit that they could not see coming.
_RETRY_SECONDS = 0.002

_Rows = list[Any]


class _ThreadState(threading.local):
    connection: Connection | None = None  # While the thread is in a transaction.


class Database:
    """A vocabulary's file, or one in memory, for the classes that own its tables. Thread-safe.

    It follows the path: after a backup is moved or copied there, the next statement reads that. While the file is gone
    or unreadable, statements raise `UnavailableError`. `patience` is how long they wait for a lock, before they raise
    `BusyError`. It owns the table `revision` itself.
    """

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.patience: float = BUSY_SECONDS
        self.connections = MemoryConnection() if path is None else FileConnections(path)
        self._thread = _ThreadState()
        self._writing = threading.Lock()  # So that only one thread at a time polls for the file's write lock.
        self._locked_since: tuple[Stamp, float] | None = None  # The file's stamp, and when it was first found locked.

    @property
    def in_transaction(self) -> bool:
        """Whether the calling thread is in one."""
        return self._thread.connection is not None

    @property
    def transaction_stamp(self) -> Stamp:
        """The stamp that the file had when the calling thread's transaction began."""
        return self._thread.connection.stamp if self._thread.connection else self.connections.stamp()

    def run(self, statement: str, *values: object, patience: float | None = None) -> _Rows:
        """Execute one statement, and return its rows."""
        if self._thread.connection is not None:
            return self._execute(self._thread.connection, statement, values)
        connection, rows = self._start(statement, values, patience)
        self.connections.give_back(connection)
        return rows

    @contextmanager
    def transaction(self, *, writes: bool = True, patience: float | None = None) -> Iterator[None]:
        """Run the statements inside as one, which an exception undoes. Transactions can nest."""
        with self._savepoint() if self.in_transaction else self._outermost(writes, patience):
            yield

    @contextmanager
    def change(self) -> Iterator[None]:
        """A transaction that alters what planners see, and so ends with a new revision."""
        with self.transaction():
            yield
            self.renew_revision()

    def revision(self) -> int:
        """A number that changes whenever the chunks, the groups or the predictions do."""
        return int(self.run("SELECT value FROM revision")[0][0])

    def renew_revision(self) -> None:
        self.run("UPDATE revision SET value = random()")

    def close(self) -> None:
        self.connections.close()

    @contextmanager
    def _outermost(self, writes: bool, patience: float | None) -> Iterator[None]:
        with ExitStack() as cleanup:
            if writes:
                if not self._writing.acquire(timeout=self.patience if patience is None else patience):
                    raise busy(self.path)
                cleanup.callback(self._writing.release)
            connection, _ = self._start("BEGIN IMMEDIATE" if writes else "BEGIN", (), patience)
            cleanup.callback(self._leave, connection)
            self._thread.connection = connection
            before = self._count_writes(connection)
            yield
            # With nothing written, `_leave` rolls back. Even an empty commit would need every reader to finish.
            if self._count_writes(connection) != before:
                self._commit(connection)

    @contextmanager
    def _savepoint(self) -> Iterator[None]:
        self.run("SAVEPOINT change")
        try:
            yield
            self.run("RELEASE change")
        except BaseException:
            if self._thread.connection and self._thread.connection.sqlite.in_transaction:
                self.run("ROLLBACK TO change")
                self.run("RELEASE change")
            raise

    def _count_writes(self, connection: Connection) -> int:
        """A number that grows with each change to a row or to the schema."""
        return connection.sqlite.total_changes + int(self.run("PRAGMA schema_version")[0][0])

    def _commit(self, connection: Connection) -> None:
        ChangeLog(self.run).end_transaction()
        if self.connections.stamp() != connection.stamp:  # It would be lost with the old file, or damage the new one.
            raise failure(self.path, "its file was replaced during the change, which was not made")
        self.run(f"PRAGMA busy_timeout = {int(self.patience * 1000)}")  # For readers to finish.
        try:
            self.run("COMMIT")
        finally:
            connection.sqlite.execute("PRAGMA busy_timeout = 0")

    def _leave(self, connection: Connection) -> None:
        self._thread.connection = None
        try:
            connection.sqlite.rollback()
        except sqlite3.Error as error:
            raise failure(self.path, error) from error
        finally:
            self.connections.give_back(connection)

    def _start(self, statement: str, values: tuple[object, ...], patience: float | None) -> tuple[Connection, _Rows]:
        """Take a connection and execute a statement, again and again while the file is locked.

        Waiting is done here and not by SQLite, so that each try goes to the file that is at the path by then.
        """
        patience, started = self.patience if patience is None else patience, time.monotonic()
        while True:
            try:
                result = self._try(statement, values, patience)
            except BusyError:
                # Brief waits share one deadline, so that a long lock delays a few requests and not each of them.
                since = self._note_lock() if patience <= COMMIT_SECONDS else started
                if time.monotonic() >= min(since, started) + patience:
                    raise
                time.sleep(_RETRY_SECONDS)
            else:
                self._locked_since = None
                return result

    def _try(self, statement: str, values: tuple[object, ...], patience: float) -> tuple[Connection, _Rows]:
        while True:
            connection = self.connections.take(patience)
            try:
                rows = self._execute(connection, statement, values, is_first=True)
                if not connection.sqlite.in_transaction:
                    return connection, rows
                self._execute(connection, "SELECT value FROM revision", ())  # A plain BEGIN takes no lock.
                if self.connections.stamp() == connection.stamp:  # Else it changed just before the lock was taken.
                    return connection, rows
            except BaseException:
                self._leave(connection)
                raise
            self._leave(connection)

    def _note_lock(self) -> float:
        stamp, noted = self.connections.committed_stamp(), self._locked_since
        if noted is None or noted[0] != stamp:
            self._locked_since = noted = stamp, time.monotonic()
        return noted[1]

    def _execute(
        self, connection: Connection, statement: str, values: tuple[object, ...], *, is_first: bool = False
    ) -> _Rows:
        try:
            # After some errors, such as a full disk, SQLite rolls back. What follows must not be committed piecemeal.
            if not is_first and not connection.sqlite.in_transaction:
                raise failure(self.path, "an earlier error has undone the whole transaction")
            return connection.sqlite.execute(statement, values).fetchall()
        except sqlite3.Error as error:
            raise failure(self.path, error) from error
