"""Copying a database page by page, and giving a finished file its name."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from dedup.errors import VocabularyError
from dedup.vocabulary.connections import BUSY_SECONDS, is_busy

# The files that SQLite keeps beside a database. It replays them into whichever file has that name.
COMPANIONS = "-journal", "-wal", "-shm"
# The statements here are fixed, so a plain error comes from the file too, as with "unsupported file format".
_DAMAGE = sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR
_LOCKED = f"another process has kept the vocabulary locked for {BUSY_SECONDS} seconds"


def connect(path: Path) -> closing[sqlite3.Connection]:
    """A connection that neither creates nor migrates the file. Like any, it rolls back what a crash left half done."""
    uri = f"{path.absolute().as_uri()}?mode=rw"
    return closing(sqlite3.connect(uri, BUSY_SECONDS, isolation_level=None, uri=True))


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Turn the errors of SQLite and of the system into `VocabularyError`. `what` could not be done."""
    try:
        yield
    except sqlite3.Error as error:
        raise VocabularyError(f"can't {what}: {_LOCKED if is_busy(error) else error}") from error
    except OSError as error:
        raise VocabularyError(f"can't {what}: {error.strerror or error}") from error


def is_damage(error: sqlite3.Error | UnicodeDecodeError) -> bool:
    if isinstance(error, UnicodeDecodeError):  # SQLite's message has quoted bytes of a damaged schema.
        return True
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGE


@contextmanager
def draft_in(folder: Path | None) -> Iterator[Path]:
    """An empty, private file, which is deleted unless it is given another name. None is the temporary folder."""
    with TemporaryDirectory(prefix=".dedup-draft-", dir=folder) as private:
        (draft := Path(private, "draft")).touch(0o600)
        yield draft


def copy_out(source: sqlite3.Connection, draft: Path) -> None:
    """Copy one committed state of a database. Writers can't commit meanwhile, so it is not flushed here."""
    with connect(draft) as target:
        target.execute("PRAGMA synchronous = OFF")
        copy_pages(source, target)


def copy_pages(source: sqlite3.Connection, target: sqlite3.Connection) -> None:
    """SQLite's backup in a single step. In several, each commit to the source would start it over."""

    def give_up_if_locked(status: int, *_: int) -> None:  # Python would try again for ever.
        if status in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
            raise sqlite3.OperationalError(_LOCKED)

    source.backup(target, progress=give_up_if_locked)


def put_in_place(draft: Path, path: Path, *, replace: bool = False) -> None:
    """Give a file its name once it is whole on the disk. Raises `FileExistsError` unless it may `replace` another."""
    _flush(draft)
    if replace:
        draft.replace(path)
    else:
        try:
            path.hardlink_to(draft)  # Unlike a rename, this refuses a file that has appeared meanwhile.
        except OSError:
            if os.path.lexists(path):
                raise
            draft.rename(path)  # The file system has no hard links.
    _flush(path.parent)


def companions_of(path: Path) -> dict[str, Path]:
    """Those that exist, by their suffix."""
    return {suffix: beside for suffix in COMPANIONS if (beside := Path(f"{path}{suffix}")).exists()}


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
