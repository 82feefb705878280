"""Reads a vocabulary's file without the code under test, and leaves one as a crash would."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path


def rows(path, query):
    with closing(sqlite3.connect(path, 60, isolation_level=None)) as connection:
        return connection.execute(query).fetchall()


def dump(path):
    """The statements that would make the file again, without the entries of restores."""
    with closing(sqlite3.connect(path)) as connection:
        return [line for line in connection.iterdump() if "'restore'" not in line]


def folder_of(path):
    return {file.name: file.is_file() and file.read_bytes() for file in path.parent.iterdir()}


def kept_beside(db):
    return sorted(file for file in db.parent.glob(f"{db.name}.replaced-*") if not file.name.endswith("-journal"))


def crash(db):
    """Leave the file half written, beside the journal that undoes that."""
    journal = Path(f"{db}-journal")
    with closing(sqlite3.connect(db, isolation_level=None)) as writer:
        writer.executescript("PRAGMA cache_size = 1; BEGIN; DELETE FROM keys; UPDATE chunks SET text = zeroblob(1e6)")
        for file in (db, journal):
            shutil.copy(file, f"{file}.crashed")
    for file in (db, journal):
        Path(f"{file}.crashed").replace(file)
