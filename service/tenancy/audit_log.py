"""The log of who changed what. It lives in the vocabulary's file, and names chunks by ID, never by text or name."""

import getpass
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dedup.identity import group_scope
from dedup.vocabulary import ChunkTable, Database, MemberTable, Vocabulary

_FIELDS = ("id", "at", "actor", "action", "subject", "scope")


class AuditLog:
    """The table `audit`."""

    def __init__(self, database: Database) -> None:
        self._run = database.run

    def record(self, actor: str, action: str, subject: str, scope: str | None) -> None:
        self._run("INSERT INTO audit VALUES (NULL, ?, ?, ?, ?, ?)", time.time(), actor, action, subject, scope)

    def entries(self, after: int, limit: int) -> list[dict[str, Any]]:
        """Up to `limit` entries whose ID is above `after`, oldest first."""
        query = f"SELECT {', '.join(_FIELDS)} FROM audit WHERE id > ? ORDER BY id LIMIT ?"
        return [dict(zip(_FIELDS, row, strict=True)) for row in self._run(query, after, limit)]

    def erase_nominee_id(self, nominee_id: str) -> None:
        self._run("UPDATE audit SET subject = 'erased' WHERE subject = ? AND action = 'nominate'", nominee_id)

    def erase_chunk_ids(self, scope: str) -> None:
        self._run("UPDATE audit SET subject = 'erased' WHERE scope = ? AND action IN ('publish', 'remove')", scope)


@contextmanager
def audited(vocabulary: Vocabulary, actor: str, scope: str | None = None) -> Iterator[None]:
    """A transaction that logs what it changed: among one scope's chunks, or among all chunks and groups.

    The change and its entries commit together.
    """
    chunks = ChunkTable(vocabulary.database)
    memberships = MemberTable(vocabulary.database).pairs if scope is None else list[tuple[str, str]]
    with vocabulary.transaction():
        old_chunks, old_members = set(chunks.labels(scope)), set(memberships())
        yield
        new_chunks, new_members = set(chunks.labels(scope)), set(memberships())
        for action, subjects in (
            ("remove", {label[:2] for label in old_chunks} - {label[:2] for label in new_chunks}),
            ("leave", {(tenant, group_scope(group)) for group, tenant in old_members - new_members}),
            ("publish", {label[:2] for label in new_chunks - old_chunks}),
            ("join", {(tenant, group_scope(group)) for group, tenant in new_members - old_members}),
        ):
            for subject, subject_scope in sorted(subjects):
                AuditLog(vocabulary.database).record(actor, action, subject, subject_scope)


def command_line_actor() -> str:
    """The name under which a command's changes are logged."""
    try:
        return f"cli:{getpass.getuser()}"
    except (KeyError, OSError):  # A container's user may have no name.
        return "cli"
