"""A running planner beside restores, locks and a full disk."""

import os
import shutil
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress
from pathlib import Path

import pytest

from dedup import Planner, Vocabulary, VocabularyError
from dedup.vocabulary import BusyError, Snapshot, changes, connections, database, follow_listing
from dedup.vocabulary.exchange import import_file
from tests.files import back_up, being_read, each_restore, locked, unable_to_grow
from tests.support import ids, numerals, shared_parts, text

PROMPT = ids(1, 100) + ids(2, 100) + ids(3, 100)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "v.db"


@pytest.fixture
def vocabulary(path):
    with Vocabulary(path) as opened:
        yield opened


@pytest.fixture
def matched(vocabulary):
    planner = Planner(vocabulary, numerals(), history_tokens=0)

    def plan():
        cord = planner.plan(PROMPT, tenant="a")
        planner.predict(cord, tenant="a")
        return [chunk for _, _, chunk, _ in shared_parts(cord)]

    return plan


@pytest.fixture
def no_waiting(monkeypatch):
    """From its call on, any wait for a lock fails the test."""
    return lambda: monkeypatch.setattr(database, "_RETRY_SECONDS", None)


def publish(path, seed, **details):
    with Vocabulary(path) as operator:
        return operator.publish(text(ids(seed, 100)), **details)


@each_restore
def test_a_restored_backup_is_read_and_written(path, vocabulary, matched, restore):
    first = publish(path, 1)
    backup = back_up(path)
    second = publish(path, 2)
    assert matched() == [first, second]
    restore(backup, path)
    assert matched() == [first]
    Vocabulary(path).remove(first)
    assert matched() == []
    third = vocabulary.publish(text(ids(3, 100)))
    assert [chunk.id for chunk in Vocabulary(path).chunks()] == matched() == [third]


@each_restore
def test_a_backup_that_repeats_every_counter_is_told_apart(path, matched, restore):
    first = publish(path, 1)
    backup = Path(shutil.copy(path, path.with_name("backup")))
    second, third = publish(path, 2), publish(backup, 3)
    assert path.read_bytes()[24:40] == backup.read_bytes()[24:40]  # All that SQLite checks its cache by.
    assert matched() == [first, second]
    restore(backup, path)
    assert matched() == [first, third]


@pytest.mark.parametrize("content", [None, b"", b"my notes " * 1000, "half"], ids=["gone", "empty", "text", "half"])
def test_an_unusable_file_fails_plans_and_changes_and_is_left_alone(path, vocabulary, matched, content):
    first = publish(path, 1)
    whole = path.read_bytes()
    assert matched() == [first]
    content = whole[: len(whole) // 2] if content == "half" else content
    path.unlink() if content is None else path.write_bytes(content)
    for call in (matched, lambda: vocabulary.remove(first)):
        with pytest.raises(VocabularyError, match=path.name):
            call()
    assert (path.read_bytes() if path.exists() else None) == content
    path.write_bytes(whole)
    assert matched() == [first]


@each_restore
def test_a_change_that_a_restore_overtakes_fails_and_spares_the_backup(path, vocabulary, restore):
    first = publish(path, 1)
    backup = back_up(path)
    saved = backup.read_bytes()
    with pytest.raises(VocabularyError, match="replaced during the change"), vocabulary.transaction():  # noqa: PT012
        vocabulary.remove(first)
        restore(backup, path)
    assert first in vocabulary
    assert path.read_bytes() == saved


@pytest.mark.parametrize("suffix", ["-journal", "-wal"])
def test_what_the_old_file_left_beside_it_is_not_replayed_into_a_backup(path, matched, suffix):
    first = publish(path, 1)
    backup, leftover = back_up(path), Path(f"{path}{suffix}")
    os.utime(backup, (0, 0))
    saved, second = backup.read_bytes(), publish(path, 2)
    assert matched() == [first, second]
    with closing(sqlite3.connect(path, isolation_level=None)) as crashing:
        crashing.execute("PRAGMA journal_mode = WAL" if suffix == "-wal" else "PRAGMA synchronous = OFF")
        crashing.execute("BEGIN")
        crashing.execute("DELETE FROM chunks")
        if suffix == "-wal":
            crashing.execute("COMMIT")
        left = leftover.read_bytes()
    leftover.write_bytes(left)
    backup.replace(path)
    with pytest.raises(VocabularyError, match=f"{suffix} is beside it"):
        matched()
    assert path.read_bytes() == saved
    leftover.unlink()
    assert matched() == [first]


def test_a_file_that_an_earlier_release_writes_is_followed(path, vocabulary, matched):
    first, second = publish(path, 1), publish(path, 2)
    assert matched() == [first, second]
    with closing(sqlite3.connect(path)) as earlier, earlier:
        earlier.execute("DELETE FROM chunks WHERE id = ?", [first])
        earlier.execute("UPDATE revision SET value = random()")
    assert matched() == [second]


def test_the_log_is_bounded_and_a_reader_that_falls_off_its_end_misses_nothing(path, vocabulary, matched, monkeypatch):
    monkeypatch.setattr(changes, "KEPT_CHANGES", 4)
    first = publish(path, 1)
    assert matched() == [first]
    second = publish(path, 2, scope="tenant:a")
    for seed in range(10, 14):
        publish(path, seed, scope="tenant:b")
    assert vocabulary.database.run("SELECT count(*) FROM changes") == [(4,)]
    assert matched() == [first, second]


@pytest.mark.parametrize("kind", ["IMMEDIATE", "EXCLUSIVE"])
def test_plans_do_not_wait_for_a_lock_nor_for_a_thread_that_does(path, vocabulary, matched, kind):
    first = publish(path, 1)
    assert matched() == [first]
    with ThreadPoolExecutor() as pool:
        with locked(path, kind):
            waiting = pool.submit(vocabulary.publish, text(ids(2, 100)))
            assert [matched() for _ in range(50)] == [[first]] * 50
            assert not waiting.done()
        second = waiting.result()
    assert matched() == [first, second]


@pytest.mark.parametrize("statement", ["SELECT 1", "DELETE FROM members", "CREATE TABLE IF NOT EXISTS members (x)"])
def test_a_change_that_finds_nothing_to_do_needs_no_reader_to_finish(path, vocabulary, statement):
    vocabulary.database.patience, before = 0, path.read_bytes()
    with being_read(path), vocabulary.database.transaction():
        vocabulary.database.run(statement)
    assert path.read_bytes() == before


@pytest.mark.parametrize("statement", ["INSERT INTO members VALUES ('a', 'b')", "CREATE TABLE notes (text)"])
def test_a_change_to_rows_or_to_tables_waits_for_a_reader_to_finish(path, vocabulary, statement):
    def change():
        with vocabulary.database.transaction():
            vocabulary.database.run(statement)

    with ThreadPoolExecutor() as pool:
        with being_read(path):
            waiting = pool.submit(change)
            assert not wait([waiting], timeout=0.2).done
        waiting.result()
    assert vocabulary.database.run("SELECT tenant FROM members UNION SELECT 1 FROM sqlite_master WHERE name = 'notes'")


def test_a_writer_that_was_seen_to_begin_delays_nobody_while_it_overwrites_the_file(path, vocabulary, no_waiting):
    publish(path, 1)
    snapshot, size = follow_listing(vocabulary.database), path.stat().st_size
    no_waiting()
    with locked(path, "IMMEDIATE") as writer:
        writer.execute("DELETE FROM chunks")
        before = snapshot.get()
        writer.execute("PRAGMA cache_size = 1")
        writer.execute("INSERT INTO gateway VALUES ('filler', zeroblob(1000000))")
        assert path.stat().st_size > size
        assert snapshot.get() is before
        writer.execute("COMMIT")
        writer.execute("BEGIN EXCLUSIVE")
        writer.execute("DELETE FROM gateway")
        with pytest.raises(BusyError):
            snapshot.get(0)
    assert snapshot.get().chunks == {}


def test_a_lock_after_an_unseen_change_delays_one_plan_and_fails_none(path, matched, no_waiting):
    first = publish(path, 1)
    assert matched() == [first]
    second = publish(path, 2)
    with locked(path):
        assert matched() == [first]
        no_waiting()
        assert matched() == [first]
    assert matched() == [first, second]


def test_a_full_disk_fails_a_change_whole_and_plans_go_on(path, vocabulary, matched, tmp_path):
    first = publish(path, 1)
    (tmp_path / "in.jsonl").write_text(f'{{"version": 1, "text": "{"7 " * 100_000}"}}')
    before = path.read_bytes()
    with unable_to_grow(path):
        with pytest.raises(VocabularyError, match="the disk, a quota or the limit"):
            import_file(vocabulary, tmp_path / "in.jsonl")
        assert matched() == [first]
    assert path.read_bytes() == before
    assert publish(path, 2) in matched()


def test_nothing_is_committed_piecemeal_after_sqlite_has_rolled_back(path, vocabulary):
    first = publish(path, 1)
    with pytest.raises(VocabularyError, match="undone the whole transaction"), vocabulary.transaction():  # noqa: PT012
        with suppress(VocabularyError):  # As a full disk can.
            vocabulary.database.run("INSERT OR ROLLBACK INTO gateway VALUES ('broken', NULL)")
        vocabulary.remove(first)
    assert first in vocabulary


def test_a_tenants_change_costs_the_same_beside_few_chunks_or_many(tmp_path, monkeypatch):
    steps, connect = [], connections._open

    def counting(*arguments):
        connection = connect(*arguments)
        connection.set_progress_handler(lambda: steps.append(1), 1)
        return connection

    def cost(others):
        vocabulary = Vocabulary(tmp_path / f"{others}.db")
        with vocabulary.transaction():
            for number in range(others):
                chunk = vocabulary.publish(text(ids(number, 70)))
                vocabulary.publish(text(ids(number, 70)), scope=f"tenant:{number}")
                vocabulary.add_member("all", str(number))
                vocabulary.database.run("INSERT INTO undo VALUES (1, ?, NULL)", chunk)
                vocabulary.database.run("INSERT INTO predictions VALUES (?, ?)", chunk, '{"version": 1, "share": 1.0}')
        planner = Planner(vocabulary, numerals())
        planner.predict(planner.plan(PROMPT, tenant="a"), tenant="a")
        steps.clear()
        own = vocabulary.publish(text(ids(1, 100)), scope="tenant:b")
        assert [chunk.id for chunk in vocabulary.chunks(scope="tenant:b")] == [own]
        planner.predict(planner.plan(PROMPT, tenant="a"), tenant="a")
        vocabulary.remove(own)
        planner.predict(planner.plan(PROMPT, tenant="a"), tenant="a")
        return len(steps)

    monkeypatch.setattr(connections, "_open", counting)
    assert cost(300) < cost(3) + 100


@pytest.mark.parametrize("journal", ["DELETE", "WAL"])
def test_a_snapshot_of_a_file_at_rest_runs_no_statement_and_misses_no_commit(tmp_path, monkeypatch, journal):
    monkeypatch.setattr("dedup.vocabulary.snapshot.SETTLED_SECONDS", 0.05)
    with Vocabulary(path := tmp_path / "v.db") as vocabulary, closing(sqlite3.connect(path)) as other:
        vocabulary.add_member("first", "a")
        other.execute(f"PRAGMA journal_mode = {journal}")
        file, statements = vocabulary.database, []
        members = Snapshot(file, lambda: len(file.run("SELECT 1 FROM members")), lambda _: True)
        time.sleep(0.1)
        assert members.get() == 1
        take = file.connections.take
        monkeypatch.setattr(file.connections, "take", lambda patience: statements.append(1) or take(patience))
        assert (members.get(), bool(statements)) == (1, journal == "WAL")
        with other:
            other.execute("DELETE FROM members")
        assert members.get() == 0
