"""Puts a backup in the place of a vocabulary's file, and keeps the file that it replaces.

The backup is written *into* the live file, as one transaction. So SQLite's locks and journal order it with every other
process, and the file keeps its owner and its mount. Only a file that SQLite can't open is replaced by a rename.
"""

import os
import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from dedup.errors import VocabularyError
from dedup.files import STDIN, open_bytes
from dedup.vocabulary.backup.checking import MAGIC, Contents, check, require_start
from dedup.vocabulary.backup.files import (
    companions_of,
    connect,
    copy_out,
    copy_pages,
    draft_in,
    explained,
    is_damage,
    put_in_place,
)
from dedup.vocabulary.schema import APPLICATION_ID

_SMALLEST_DATABASE_BYTES = 512  # SQLite takes a shorter file for an empty database.


class CheckedBackup(NamedTuple):
    """A private copy of a backup that has passed its checks. The backup itself is never opened as a database."""

    name: str
    copy: Path
    contents: Contents


@contextmanager
def checked_backup(file: str, live: Path) -> Iterator[CheckedBackup]:
    """Copy a backup beside `live`, and check it. It may be compressed, and "-" is standard input."""
    name, live = "standard input" if file == STDIN else file, Path(os.path.realpath(live))
    with ExitStack() as cleanup:
        with explained(f"restore {name} to {live}"):
            _require_place(live, None if file == STDIN else Path(file))
            copy = cleanup.enter_context(draft_in(live.parent))
            with copy.open("wb") as target:
                target.writelines(_pieces(file, name))
            # The copy of a crashed file is whole only with its journal.
            for suffix, beside in companions_of(Path(os.path.realpath(file))).items() if file != STDIN else ():
                shutil.copyfile(beside, f"{copy}{suffix}")
            contents = check(copy, name)
        yield CheckedBackup(name, copy, contents)


def restore(backup: CheckedBackup, live: Path, actor: str) -> Path | None:
    """Make `live` hold the backup and an audit entry for `actor`. Returns where the replaced file is kept, if any."""
    live = Path(os.path.realpath(live))
    with explained(f"restore {backup.name} to {live}"):
        if live.exists() and live.stat().st_size >= _SMALLEST_DATABASE_BYTES:
            try:
                return _write_into(backup, live, actor)
            except (sqlite3.Error, UnicodeDecodeError) as error:
                if not is_damage(error):
                    raise
        return _move_in(backup, live, actor)


def _require_place(live: Path, backup: Path | None) -> None:
    if not live.parent.is_dir():
        raise VocabularyError(f"the folder {live.parent} does not exist")
    if live.exists() and not live.is_file():
        raise VocabularyError(f"the vocabulary {live} is not a file")
    if backup and backup.exists() and live.exists() and backup.samefile(live):
        raise VocabularyError(f"{backup} is the vocabulary itself: name a backup, and the vocabulary with --db")


def _pieces(file: str, name: str) -> Iterator[bytes]:
    """A generator, so that `open_bytes` does not take an error in writing for one in reading."""
    with open_bytes(file) as stream:
        require_start(stream.peek(len(MAGIC)), name)
        while piece := stream.read(2**20):
            yield piece


def _write_into(backup: CheckedBackup, live: Path, actor: str) -> Path:
    with connect(live) as target:
        # Every change must be either in the kept file or after the restore, so the write lock is held across both.
        # SQLite's backup refuses a target that is in a transaction, but this mode keeps the lock past its end. It is
        # set second, since a wait in it would keep the read lock that the other writer is waiting for.
        target.execute("BEGIN IMMEDIATE")
        target.execute("PRAGMA locking_mode = EXCLUSIVE")
        target.execute("ROLLBACK")
        target.execute("SELECT count(*) FROM sqlite_master").fetchone()  # Raises if the schema is damaged.
        if target.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
            raise VocabularyError(f"{live} is another program's database: check --db, or move that file away")
        target.execute("PRAGMA cache_spill = OFF")  # Readers are locked out only during the commit.
        with draft_in(live.parent) as draft:
            copy_out(target, draft)
            _inherit_owner(draft, live)
            put_in_place(draft, kept := _unused_name(live))
        try:
            _record(backup, actor, _last_audit_id(target))
            with connect(backup.copy) as source:
                copy_pages(source, target)
        except sqlite3.Error:
            kept.unlink()  # The transaction is undone, so nothing was replaced.
            raise
    return kept


def _move_in(backup: CheckedBackup, live: Path, actor: str) -> Path | None:
    _record(backup, actor, 0)
    kept = _unused_name(live)
    _inherit_owner(backup.copy, live if (existed := live.exists()) else live.parent)
    if existed:
        live.rename(kept)
    for suffix, beside in companions_of(live).items():
        beside.rename(f"{kept}{suffix}")
    put_in_place(backup.copy, live, replace=True)
    return kept if existed else None


def _record(backup: CheckedBackup, actor: str, last_id: int) -> None:
    """Log the restore under an ID past those of both logs, so that a reader who pages by ID sees it."""
    subject = Path(backup.name).name.encode(errors="replace").decode()
    with connect(backup.copy) as copy:
        entry = max(last_id, _last_audit_id(copy)) + 1, time.time(), actor, subject
        copy.execute("INSERT INTO audit VALUES (?, ?, ?, 'restore', ?, NULL)", entry)


def _last_audit_id(connection: sqlite3.Connection) -> int:
    with suppress(sqlite3.DatabaseError):  # The file that is replaced may be damaged, or of a later version.
        return int(connection.execute("SELECT coalesce(max(id), 0) FROM audit").fetchone()[0])
    return 0


def _inherit_owner(file: Path, model: Path) -> None:
    """The file is private, so a server that does not run as root could not read one that root has restored."""
    status = model.stat()
    with suppress(PermissionError):
        os.chown(file, status.st_uid, status.st_gid)


def _unused_name(live: Path) -> Path:
    stem = f"{live}.replaced-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}"
    names = (Path(stem if number == 1 else f"{stem}-{number}") for number in count(1))
    return next(name for name in names if not os.path.lexists(name) and not companions_of(name))
