"""`dedup restore` checks the backup, loses nothing, and says what it takes back."""

import gzip
import io
import os
import sqlite3
import stat
from pathlib import Path

import pytest

from dedup import Vocabulary
from dedup.vocabulary.backup import files, restoring
from service.sharing.tables import start_tracking
from tests.files import locked
from tests.released.scenario import restore_database
from tests.released.test_vocabulary_file import STORED, WITH_OUTLINE, WITH_PREDICTIONS, WITHOUT_PREDICTIONS
from tests.service.backup.support import crash, dump, folder_of, kept_beside, rows
from tests.support import ids, text


def edited(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


def altered(statement):
    return lambda path: rows(path, statement)


BAD_BACKUPS = {
    "missing": (Path.unlink, "No such file"),
    "empty": (edited(lambda _: b""), "is empty"),
    "text": (edited(lambda _: b"my notes " * 1000), "no SQLite database"),
    "an export": (edited(lambda _: WITH_OUTLINE.read_bytes()), "`dedup vocab import`"),
    "one byte": (edited(lambda data: data[:1]), "cut short"),
    "half a header": (edited(lambda data: data[:50]), "cut short"),
    "half": (edited(lambda data: data[: len(data) // 2]), "cut short"),
    "a byte short": (edited(lambda data: data[:-1]), "cut short"),
    "half a gzip": (edited(lambda data: gzip.compress(data)[:3000]), "cut short"),
    "a lost page": (edited(lambda data: data[:8192] + bytes(4096) + data[12288:]), "is damaged"),
    "a bad schema": (edited(lambda data: data.replace(b"CREATE TABLE keys", b"CREATE \xff\xfeBLE keys")), "is damaged"),
    "a changed text": (
        edited(lambda data: data.replace(text(ids(2, 9)).encode(), b"\xff" * len(text(ids(2, 9))))),
        "ID",
    ),
    "a lost table": (altered("DROP TABLE gateway"), "lacks the table gateway"),
    "foreign": (altered("PRAGMA application_id = 7"), "not written by token-dedup"),
    "newer": (altered("PRAGMA user_version = 99"), "format version 99"),
}


@pytest.mark.parametrize("kind", BAD_BACKUPS)
def test_a_bad_backup_is_refused_by_its_cause_and_nothing_changes(dedup, db, backup, kind):
    spoil, cause = BAD_BACKUPS[kind]
    spoil(backup)
    before = folder_of(db)
    assert cause in dedup("restore", backup.name, fails=True)
    assert folder_of(db) == before


def test_it_is_logged_leaves_the_backup_alone_and_can_be_taken_back(dedup, db, backup, add_tenant):
    add_tenant("later")
    later, saved, inode = dump(db), backup.read_bytes(), db.stat().st_ino
    said = dedup("restore", backup)
    [kept] = kept_beside(db)
    assert (dump(db), backup.read_bytes(), db.stat().st_ino) == (dump(backup), saved, inode)
    assert rows(db, "SELECT id, action, subject FROM audit WHERE id > 4") == [(6, "restore", "backup.db")]
    assert (str(kept) in said, stat.S_IMODE(kept.stat().st_mode)) == (True, 0o600)
    dedup("restore", kept)
    assert (dump(db), len(kept_beside(db)), len(folder_of(db))) == (later, 2, 4)


def test_it_names_what_comes_back_and_what_is_lost(dedup, db, filled, accounts):
    dedup("vocab", "group", "add", "legal", "bolt")
    dedup("backup", "backup.db")
    assert "No key, chunk, group, mode or erasure differs" in dedup("restore", "backup.db", "--dry-run")
    accounts.revoke("acme", "test")
    new_key = accounts.rotate("admin", "test", grace_seconds=3600)
    dedup("vocab", "group", "remove", "legal", "bolt")
    dedup("vocab", "remove", "shared")
    dedup("tenant", "mode", "on", "bolt")
    before = folder_of(db)
    previewed = dedup("restore", "backup.db", "--dry-run")
    assert folder_of(db) == before
    for said in (previewed, dedup("restore", "backup.db")):
        assert said.partition("\n\n")[2].splitlines() == [
            "These come back, so take them away again:",
            f"  the key {filled['acme'][:12]}… of acme, which had been ended: `dedup tenant revoke acme`",
            f"  the key {filled['admin'][:12]}… of admin, which had been ended: `dedup tenant rotate --admin`",
            "  bolt as a member of legal: `dedup vocab group remove legal bolt`",
            "  1 removed chunk of the scope public: `dedup vocab list --scope public`",
            "",
            "These are lost:",
            f"  the key {new_key[:12]}… of admin",
            "  the mode of bolt, which goes from on to shadow",
        ]


def test_it_warns_of_a_backup_without_keys_and_of_shared_state(dedup, db):
    with Vocabulary(db) as vocabulary:
        dedup("backup", "backup.db")
        assert "has no keys" in dedup("restore", "backup.db")
        start_tracking(vocabulary.database)
    assert "does not roll a fleet back" in dedup("restore", "backup.db")


@pytest.mark.parametrize(("version", "export"), [(1, WITHOUT_PREDICTIONS), (2, WITH_PREDICTIONS), (3, WITH_OUTLINE)])
@pytest.mark.parametrize("is_lost", [False, True])
def test_each_version_is_restored_as_it_is_and_then_opens(dedup, db, filled, tmp_path, version, export, is_lost):
    old = restore_database(STORED / f"vocabulary-{version}.sql", tmp_path / "old.db")
    if is_lost:
        db.unlink()
    assert ("To roll back" in dedup("restore", old)) == (version < 3)
    assert (rows(db, "PRAGMA user_version"), dump(db)) == ([(version,)], dump(old))
    assert dedup("vocab", "export") == export.read_text()


@pytest.mark.parametrize("kind", ["empty", "text", "one byte", "half", "a bad schema"])
def test_a_file_that_sqlite_cannot_open_is_kept_byte_for_byte(dedup, db, backup, kind):
    BAD_BACKUPS[kind][0](db)
    damaged = db.read_bytes()
    assert "from your own records" in dedup("restore", backup)
    assert (dump(db), stat.S_IMODE(db.stat().st_mode)) == (dump(backup), 0o600)
    assert [file.read_bytes() for file in kept_beside(db)] == [damaged]
    assert rows(db, "SELECT count(*) FROM audit WHERE action = 'restore'") == [(1,)]


@pytest.mark.parametrize("kind", ["a lost page", "a lost table", "newer"])
def test_a_file_that_this_release_cannot_use_is_replaced_and_kept(dedup, db, backup, kind):
    BAD_BACKUPS[kind][0](db)
    pages = db.read_bytes()[100:]
    dedup("restore", backup)
    assert (dump(db), [file.read_bytes()[100:] for file in kept_beside(db)]) == (dump(backup), [pages])


@pytest.mark.parametrize("is_lost", [False, True])
def test_a_leftover_journal_is_not_replayed_into_the_backup(dedup, db, backup, add_tenant, is_lost):
    add_tenant("later")
    committed = dump(db)
    crash(db)
    if is_lost:
        db.unlink()
    dedup("restore", backup)
    assert not Path(f"{db}-journal").exists()
    assert (dump(db), list(map(dump, kept_beside(db)))) == (dump(backup), [] if is_lost else [committed])


def test_a_crashed_file_with_its_journal_serves_as_a_backup(dedup, db, backup):
    whole = dump(backup)
    crash(backup)
    saved = backup.read_bytes()
    dedup("restore", backup)
    assert (dump(db), backup.read_bytes(), Path(f"{backup}-journal").exists()) == (whole, saved, True)


def test_a_compressed_backup_can_come_from_standard_input(dedup, backup, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(backup.read_bytes()))))
    dedup("restore", "-", "--db", "new.db")
    assert dump("new.db") == dump(backup)


def test_a_wrong_target_is_refused(dedup, db, backup):
    rows("other.db", "CREATE TABLE mine (value)")
    before = folder_of(db)
    for target, cause in (
        ("other.db", "another program's"),
        (backup, "itself"),
        (".", "not a file"),
        ("a/b", "folder"),
    ):
        assert cause in dedup("restore", backup, "--db", target, fails=True)
    assert folder_of(db) == before


def test_no_change_can_fall_between_the_kept_file_and_the_restore(dedup, db, backup, monkeypatch):
    tried = []

    def after_a_writer_tries(source, target):
        other = sqlite3.connect(db, 0)
        tried.append(other.execute("SELECT count(*) FROM keys").fetchall())
        with pytest.raises(sqlite3.OperationalError, match="locked"):
            other.execute("BEGIN IMMEDIATE")
        other.close()
        files.copy_pages(source, target)

    monkeypatch.setattr(restoring, "copy_pages", after_a_writer_tries)
    dedup("restore", backup)
    assert tried == [[(3,)]]


@pytest.mark.parametrize("kind", ["IMMEDIATE", "DEFERRED"], ids=["a writer", "a reader"])
def test_a_long_lock_changes_nothing(dedup, db, backup, add_tenant, monkeypatch, kind):
    monkeypatch.setattr(files, "BUSY_SECONDS", 0.01)
    add_tenant("later")
    before = folder_of(db)
    with locked(db, kind) as other:
        other.execute("SELECT * FROM keys").fetchall()
        assert "locked" in dedup("restore", backup, fails=True)
    assert folder_of(db) == before


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_root_restores_a_file_that_the_servers_user_can_read(dedup, backup, tmp_path):
    (folder := tmp_path / "data").mkdir()
    os.chown(folder, 1234, 1234)
    for _ in range(2):
        dedup("restore", backup, "--db", folder / "dedup.db")
    assert [file.stat().st_uid for file in folder.iterdir()] == [1234, 1234]
