"""The files of each released format still open, and mean what they did."""

import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from dedup import DedupError, Planner, Vocabulary, VocabularyError, database
from dedup.exchange import export_lines, import_file
from dedup.prediction.store import stored
from dedup.undo import undo_import
from service.gateway.modes import Modes
from tests.dedup.prediction.support import ask
from tests.support import numerals

STORED = Path(__file__).parent / "stored"
WITHOUT_PREDICTIONS, WITH_PREDICTIONS = STORED / "export-1.jsonl", STORED / "export-1-predictions.jsonl"


@pytest.fixture
def sample(tmp_path):
    def restore(version):
        with closing(sqlite3.connect(path := tmp_path / f"{version}.db")) as connection:
            connection.executescript((STORED / f"vocabulary-{version}.sql").read_text(encoding="utf-8"))
        return path

    return restore


def dump(path):
    """The statements that would make the file again, and its version."""
    with closing(sqlite3.connect(path)) as connection:
        return {*connection.iterdump(), connection.execute("PRAGMA user_version").fetchone()[0]}


def layout(path):
    return {line for line in dump(path) if not str(line).startswith("INSERT")}


def exports(vocabulary, path):
    return list(export_lines(vocabulary)) == path.read_text().splitlines()


def test_a_new_file_is_laid_out_as_the_sample_of_its_version(sample, tmp_path):
    Vocabulary(tmp_path / "new.db").close()
    assert layout(tmp_path / "new.db") == layout(sample(database.FORMAT_VERSION))


def test_version_2_opens_whole_and_unchanged(sample):
    before = (path := sample(2)).read_bytes()
    vocabulary = Vocabulary(path)
    assert exports(vocabulary, WITH_PREDICTIONS)
    assert Modes(vocabulary).own() == {"acme": "shadow"}
    assert path.read_bytes() == before
    assert undo_import(vocabulary) == (0, 2)
    assert exports(vocabulary, WITHOUT_PREDICTIONS)


@pytest.mark.filterwarnings("ignore:the chunk a9b2")  # Its text is not numerals.
def test_stored_predictions_keep_their_meaning(sample):
    vocabulary = Vocabulary(sample(2))
    planner, named = Planner(vocabulary, numerals()), {chunk.name: chunk.id for chunk in vocabulary.chunks()}
    assert ask(planner, [7] * 64).to_dict() == {
        "predictions": [
            {"chunk": named["eights"], "probability": 0.75, "when": "next", "source": "pairs"},
            {"chunk": named["sevens"], "probability": 0.1, "when": "next", "source": "popularity"},
            {"chunk": named["eights"], "probability": 0.4, "when": "together", "source": "pairs"},
        ],
        "text_kinds": [{"kind": "c", "probability": 0.9}],
    }
    # The logistic function of -1 + 2 * (0.25 + 0.5 + 0.25).
    assert ask(planner, [20, 21]).together == [(named["eights"], pytest.approx(0.7311, abs=1e-4), "text")]


def test_version_1_becomes_version_2_with_every_row_and_can_then_learn(sample):
    before = dump(path := sample(1))
    vocabulary = Vocabulary(path)
    assert before - dump(path) == {1}
    assert layout(path) == layout(sample(2))
    import_file(vocabulary, WITH_PREDICTIONS)
    assert exports(Vocabulary(path), WITH_PREDICTIONS)


def test_connections_that_open_version_1_at_once_all_succeed(sample):
    path, ready = sample(1), threading.Barrier(4)

    def opens_whole(_):
        ready.wait(30)
        with Vocabulary(path) as vocabulary:
            return exports(vocabulary, WITHOUT_PREDICTIONS)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(opens_whole, range(4))) == [True] * 4


def test_a_migration_that_fails_half_way_leaves_version_1(sample, monkeypatch):
    before = dump(path := sample(1))
    monkeypatch.setattr(database, "_TABLES_OF_VERSION_2", (database._TABLES_OF_VERSION_2[0], "broken ("))
    with pytest.raises(VocabularyError, match="not a usable vocabulary"):
        Vocabulary(path)
    assert dump(path) == before


def test_version_1_that_cannot_be_written_is_read_as_it_is(sample, monkeypatch):
    before, connect = (path := sample(1)).read_bytes(), sqlite3.connect
    # A file's mode would not stop root.
    monkeypatch.setattr(sqlite3, "connect", lambda at, *a, **k: connect(f"{at.as_uri()}?mode=ro", *a, **k, uri=True))
    vocabulary = Vocabulary(path)
    assert exports(vocabulary, WITHOUT_PREDICTIONS)
    assert stored(vocabulary) == {}
    with pytest.raises(DedupError, match="readonly"):
        import_file(vocabulary, WITH_PREDICTIONS)
    assert path.read_bytes() == before
