"""Remembers what the last imports changed, in the vocabulary's own file, so that they can be taken back."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from dedup.errors import VocabularyError
from dedup.vocabulary import COLUMNS, Vocabulary

KEPT_IMPORTS = 10


@contextmanager
def recorded(vocabulary: Vocabulary) -> Iterator[None]:
    """Within a transaction. A change that changes nothing is not recorded, so it hides no earlier one."""
    chunks, members = _state(vocabulary)
    yield
    chunks_after, members_after = _state(vocabulary)
    entries = [
        (id_, chunks.get(id_))
        for id_ in chunks.keys() | chunks_after.keys()
        if chunks.get(id_) != chunks_after.get(id_)
    ]
    joined = members_after - members
    if entries or joined:
        [(number,)] = vocabulary._run("SELECT coalesce(max(import), 0) + 1 FROM undo")
        vocabulary._run("DELETE FROM undo WHERE import <= ?", number - KEPT_IMPORTS)
        for chunk_id, before in entries:
            vocabulary._run("INSERT INTO undo VALUES (?, ?, ?)", number, chunk_id, before and json.dumps(before))
        for member in joined:
            vocabulary._run("INSERT INTO undo VALUES (?, NULL, ?)", number, json.dumps(member))


def undo_import(vocabulary: Vocabulary) -> tuple[int, int]:
    """Take the last import back, and return how many chunks that restored and removed. Other changes stay."""
    restored = removed = 0
    with vocabulary.transaction():
        last = "import = (SELECT max(import) FROM undo)"
        entries = vocabulary._run(f"SELECT chunk, before FROM undo WHERE {last}")
        if not entries:
            raise VocabularyError("there is no import to undo")
        for chunk_id, before in entries:
            if chunk_id is None:
                vocabulary._run("DELETE FROM members WHERE group_name = ? AND tenant = ?", *json.loads(before))
            elif before is None:
                removed += chunk_id in vocabulary
                vocabulary._run("DELETE FROM chunks WHERE id = ?", chunk_id)
            else:
                restored += 1
                vocabulary._run(f"REPLACE INTO chunks ({COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?)", *json.loads(before))
        vocabulary._run(f"DELETE FROM undo WHERE {last}")
    return restored, removed


def _state(vocabulary: Vocabulary) -> tuple[dict[str, tuple[object, ...]], set[tuple[str, str]]]:
    chunks = {row[0]: row for row in vocabulary._run(f"SELECT {COLUMNS} FROM chunks")}
    return chunks, set(vocabulary._run("SELECT group_name, tenant FROM members"))
