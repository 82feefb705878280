"""Checks that a file is a whole vocabulary of a version that this release reads."""

import sqlite3
import struct
from pathlib import Path
from typing import NamedTuple

from dedup.errors import VocabularyError
from dedup.identity import chunk_id
from dedup.vocabulary.backup.files import connect, is_damage
from dedup.vocabulary.schema import APPLICATION_ID, FORMAT_VERSION

MAGIC = b"SQLite format 3\0"
_HEADER = struct.Struct(">16xH10xI68x")  # The size of a page, and the number of pages.
_TABLES_SINCE = {
    1: ("chunks", "members", "undo", "tenants", "keys", "audit", "revision"),
    2: ("predictions", "gateway"),
}


class Contents(NamedTuple):
    """A vocabulary's format version, and the rows of its main tables."""

    version: int
    chunks: int
    tenants: int
    keys: int
    audit_entries: int


def require_start(start: bytes, name: str) -> None:
    """Refuse what is no database by its first bytes, before the rest is read."""
    if not start:
        raise VocabularyError(f"{name} is empty")
    if start.lstrip().startswith(b'{"version"'):
        raise VocabularyError(f"{name} is an export, not a backup: `dedup vocab import` reads it")
    if not MAGIC.startswith(start[: len(MAGIC)]):
        raise VocabularyError(f"{name} is not a vocabulary, or its start is damaged: it is no SQLite database")


def check(path: Path, name: str) -> Contents:
    """Read all of a private copy. Raises `VocabularyError`, which calls it `name`."""
    try:
        with connect(path) as copy:
            copy.execute("PRAGMA journal_mode = DELETE")  # Takes in any journal or log, so that it is whole alone.
            _require_length(path, name)
            version = _version(copy, name)
            if (flaw := _first_flaw(copy, version)) is not None:
                raise VocabularyError(f"{name} is damaged: {flaw}")
            counted = ("chunks", "tenants", "keys", "audit")
            return Contents(version, *(copy.execute(f"SELECT count(*) FROM {t}").fetchone()[0] for t in counted))
    except UnicodeDecodeError as error:
        raise VocabularyError(f"{name} is damaged: its list of tables can't be read") from error
    except sqlite3.Error as error:
        if not is_damage(error):
            raise
        _require_length(path, name)
        raise VocabularyError(f"{name} is damaged: {error}") from error


def _version(copy: sqlite3.Connection, name: str) -> int:
    if copy.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
        raise VocabularyError(f"{name} is not a vocabulary: it was not written by token-dedup")
    version: int = copy.execute("PRAGMA user_version").fetchone()[0]
    if not 1 <= version <= FORMAT_VERSION:
        raise VocabularyError(
            f"{name} has format version {version}, and this release reads version {FORMAT_VERSION}: upgrade token-dedup"
        )
    return version


def _require_length(path: Path, name: str) -> None:
    """SQLite reads a last page that is cut short as if it ended in zeros."""
    with path.open("rb") as file:
        header, size = file.read(_HEADER.size), path.stat().st_size
    if len(header) < _HEADER.size:
        raise VocabularyError(f"{name} is cut short: it has only {size} bytes")
    page_size, pages = _HEADER.unpack(header)
    if size < (whole := pages * (65_536 if page_size == 1 else page_size)):
        raise VocabularyError(f"{name} is cut short: it has {size:,} of its {whole:,} bytes")


def _first_flaw(copy: sqlite3.Connection, version: int) -> str | None:
    copy.text_factory = lambda raw: raw.decode(errors="replace")  # Python's error would quote the text.
    if (verdict := copy.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
        return f"SQLite's integrity check says: {verdict.splitlines()[-1]}"
    tables = {table for (table,) in copy.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
    for since, needed in _TABLES_SINCE.items():
        if since <= version and (missing := [table for table in needed if table not in tables]):
            return f"it lacks the table {missing[0]}"
    if not copy.execute("SELECT value FROM revision").fetchone():
        return "it has no revision"
    # SQLite checks the structure, but has no checksums. A chunk's ID is one, and chunks are most of the file.
    for stored_id, scope, text in copy.execute("SELECT id, scope, text FROM chunks"):
        if stored_id != chunk_id(str(scope), str(text)):
            return f"the text of the chunk {stored_id!s:.12} does not match its ID"
    return None
