"""What operators and other processes do to a vocabulary's file."""

import resource
import shutil
import sqlite3
from contextlib import closing, contextmanager

import pytest


def back_up(path):
    backup = path.with_name("backup")
    with closing(sqlite3.connect(path)) as source, closing(sqlite3.connect(backup)) as target:
        source.backup(target)
    return backup


def move_over(backup, path):
    backup.replace(path)


def copy_in_place(backup, path):
    shutil.copy2(backup, path)


each_restore = pytest.mark.parametrize("restore", [move_over, copy_in_place])


@contextmanager
def locked(path, kind="EXCLUSIVE"):
    """Another connection holds a write lock, and in the end commits nothing."""
    with closing(sqlite3.connect(path, 60, isolation_level=None)) as writer:
        writer.execute(f"BEGIN {kind}")
        yield writer


@contextmanager
def being_read(path):
    """Another connection is in the middle of a read, as a server or a backup is."""
    with locked(path, "DEFERRED") as reader:
        reader.execute("SELECT * FROM revision").fetchall()
        yield


@contextmanager
def unable_to_grow(path):
    """No file of this process can grow past the present size of `path`."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
