"""`dedup backup` makes a whole, private copy, and harms no other file."""

import errno
import os
import stat
from pathlib import Path

import pytest

from service.cli import main
from tests.files import locked, unable_to_grow
from tests.released.scenario import restore_database
from tests.released.test_vocabulary_file import STORED
from tests.service.backup.support import crash, dump, folder_of, rows


def test_it_holds_every_row_and_is_private(dedup, db, filled, tmp_path):
    before, mask = db.read_bytes(), os.umask(0)
    try:
        said = dedup("backup", "backup.db")
    finally:
        os.umask(mask)
    assert "2 tenants, 3 keys, 2 chunks and 4 audit entries" in said
    assert dump(tmp_path / "backup.db") == dump(db)
    assert stat.S_IMODE((tmp_path / "backup.db").stat().st_mode) == 0o600
    assert (sorted(folder_of(db)), db.read_bytes()) == (["backup.db", "dedup.db"], before)


@pytest.mark.parametrize("version", [1, 2])
def test_an_earlier_version_is_not_migrated(dedup, db, version):
    before = restore_database(STORED / f"vocabulary-{version}.sql", db).read_bytes()
    assert f"format version {version}" in dedup("backup", "backup.db")
    assert (db.read_bytes(), rows("backup.db", "PRAGMA user_version")) == (before, [(version,)])


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("dedup.db", "the vocabulary itself"),
        ("link", "the vocabulary itself"),
        ("hard-link", "the vocabulary itself"),
        ("dedup.db-journal", "its journal"),
        (".", "is a folder"),
        ("nowhere/backup.db", "the folder nowhere does not exist"),
        ("pipe", "not a plain file"),
        ("crashed.db", "would replay crashed.db-journal"),
    ],
)
def test_even_force_refuses_these_targets(dedup, db, filled, target, cause):
    Path("link").symlink_to(db)
    Path("hard-link").hardlink_to(db)
    Path("crashed.db-journal").write_text("old")
    os.mkfifo("pipe")
    before = folder_of(db)
    assert cause in dedup("backup", target, "--force", fails=True)
    assert folder_of(db) == before


@pytest.mark.parametrize("has_links", [True, False])
def test_another_file_is_replaced_only_by_force(dedup, db, filled, monkeypatch, has_links):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    if not has_links:
        monkeypatch.setattr(Path, "hardlink_to", refuse)
    Path("notes").write_text("mine")
    assert "--force" in dedup("backup", "notes", fails=True)
    with monkeypatch.context() as late:  # As if the file had appeared during the copy.
        late.setattr("dedup.vocabulary.backup.making._require_room", lambda *_: None)
        assert "can't back up" in dedup("backup", "notes", fails=True)
    assert Path("notes").read_text() == "mine"
    dedup("backup", "notes", "--force")
    dedup("backup", "new")
    assert dump("notes") == dump("new") == dump(db)


def test_a_missing_vocabulary_is_not_created(dedup, db):
    assert "dedup.db does not exist" in dedup("backup", "backup.db", fails=True)
    assert folder_of(db) == {}


def test_a_damaged_vocabulary_does_not_replace_a_good_backup(dedup, db, backup):
    rows(db, "UPDATE chunks SET text = 'other'")
    before = folder_of(db)
    assert "no backup was made, since dedup.db is damaged" in dedup("backup", backup, "--force", fails=True)
    assert folder_of(db) == before


def test_a_full_disk_leaves_nothing(dedup, db, filled):
    Path("small").write_bytes(bytes(8192))
    with unable_to_grow(Path("small")):
        assert "can't back up" in dedup("backup", "backup.db", fails=True)
    assert sorted(folder_of(db)) == ["dedup.db", "small"]


def test_it_holds_nothing_uncommitted_and_gives_up_on_a_long_lock(dedup, db, filled, monkeypatch):
    monkeypatch.setattr("dedup.vocabulary.backup.files.BUSY_SECONDS", 0.01)
    with locked(db, "IMMEDIATE") as writer:
        writer.execute("DELETE FROM keys")
        assert "3 keys" in dedup("backup", "backup.db")
    with locked(db):
        assert "locked" in dedup("backup", "second.db", fails=True)
    assert not Path("second.db").exists()


def test_after_a_crash_it_holds_the_last_commit(dedup, db, filled):
    before = dump(db)
    crash(db)
    dedup("backup", "backup.db")
    assert dump("backup.db") == before


def test_a_file_in_wal_mode_gives_a_backup_that_is_whole_alone(dedup, db, filled):
    rows(db, "PRAGMA journal_mode = WAL")
    with locked(db, "DEFERRED") as other:
        other.executescript("DELETE FROM tenants")
        assert "0 tenants" in dedup("backup", "backup.db")
    assert rows("backup.db", "PRAGMA journal_mode") == [("delete",)]


def test_it_can_go_to_standard_output(db, filled, capsysbinary, tmp_path):
    assert main(["backup", "-", "--db", str(db)]) == 0
    (tmp_path / "piped.db").write_bytes(capsysbinary.readouterr().out)
    assert dump(tmp_path / "piped.db") == dump(db)
