"""What a restore takes back, found by comparing the backup with the file that it replaces."""

import math
import shlex
import sqlite3
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from dedup.corpus.report.formatting import counted
from dedup.identity import tenant_scope
from dedup.vocabulary.backup import connect
from dedup.vocabulary.schema import FORMAT_VERSION
from service.tenancy.accounts import ADMIN


@dataclass(frozen=True)
class AccessState:
    """Who may do what according to one file, of any version up to this release's."""

    keys: dict[str, tuple[str, str, float]]  # The valid ones by hash: the account, the key's start, and when it ends.
    chunks: dict[str, str]  # The scope of each.
    members: set[tuple[str, str]]
    erasures: set[tuple[str, float]]
    modes: dict[str, str]  # By tenant. The default's name is empty.
    salt_secret: str | None
    was_shared: bool

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """None if the file is missing, damaged or of a later version."""
        try:
            with connect(path) as file:
                file.execute("BEGIN")
                version = file.execute("PRAGMA user_version").fetchone()[0]
                return cls._of(file, version) if 1 <= version <= FORMAT_VERSION else None
        except (sqlite3.Error, UnicodeDecodeError):
            return None

    @classmethod
    def _of(cls, file: sqlite3.Connection, version: int) -> Self:
        def rows(query: str, *values: object) -> list[Any]:
            return file.execute(query, values).fetchall()

        keys = "SELECT hash, coalesce(tenant, ?), prefix, coalesce(expires_at, 9e999) AS ends FROM keys WHERE ends > ?"
        gateway: dict[str, str] = dict(rows("SELECT name, value FROM gateway")) if version > 1 else {}
        return cls(
            keys={row[0]: row[1:] for row in rows(keys, ADMIN, time.time())},
            chunks=dict(rows("SELECT id, scope FROM chunks")),
            members=set(rows("SELECT group_name, tenant FROM members")),
            erasures=set(rows("SELECT subject, at FROM audit WHERE action = 'erase'")),
            modes={name.removeprefix("mode:"): mode for name, mode in gateway.items() if name.startswith("mode:")},
            salt_secret=gateway.get("salt-secret"),
            was_shared=bool(rows("SELECT 1 FROM sqlite_master WHERE name = 'shared_format'")),
        )


def revived(backup: AccessState, live: AccessState) -> Iterator[str]:
    """The access and the data that had been taken away and that the backup has, each with how to take it again."""
    for hashed, (account, prefix, ends) in sorted(backup.keys.items(), key=lambda item: item[1]):
        if live.keys.get(hashed, ("", "", -math.inf))[2] < ends:
            # An account that had a valid key left was rotated, not revoked.
            action = "rotate" if any(owner == account for owner, _, _ in live.keys.values()) else "revoke"
            command = _command("tenant", action, "--admin" if account == ADMIN else account)
            yield f"the key {prefix}… of {account}, which had been ended: {command}"
    returned = _chunks_only_in(backup, live)
    for tenant in sorted({tenant for tenant, _ in live.erasures - backup.erasures}):
        chunks = counted(returned.pop(tenant_scope(tenant), 0), "chunk")
        call = f"`DELETE /v1/data?tenant={quote(tenant, safe='')}`"
        yield f"the erased tenant {tenant}, with {chunks} and its earlier salt: {call}"
    for group, tenant in sorted(backup.members - live.members):
        yield f"{tenant} as a member of {group}: {_command('vocab', 'group', 'remove', group, tenant)}"
    for scope, number in sorted(returned.items()):
        yield f"{counted(number, 'removed chunk')} of the scope {scope}: {_command('vocab', 'list', '--scope', scope)}"


def lost(backup: AccessState, live: AccessState) -> Iterator[str]:
    """What the live file has and the backup lacks."""
    for account, prefix, _ in sorted(live.keys[hashed] for hashed in live.keys.keys() - backup.keys.keys()):
        yield f"the key {prefix}… of {account}"
    for scope, number in sorted(_chunks_only_in(live, backup).items()):
        yield f"{counted(number, 'chunk')} of the scope {scope}"
    for group, tenant in sorted(live.members - backup.members):
        yield f"{tenant} as a member of {group}"
    for tenant in sorted(backup.modes.keys() | live.modes.keys()):
        if (old := live.modes.get(tenant)) != (new := backup.modes.get(tenant)):
            whose, unset = (f"the mode of {tenant}", "default") if tenant else ("the default mode", "on")
            yield f"{whose}, which goes from {old or unset} to {new or unset}"
    if live.salt_secret not in (None, backup.salt_secret):
        yield "the secret behind the salts, so every tenant's cache on the backends starts cold"


def _chunks_only_in(one: AccessState, other: AccessState) -> Counter[str]:
    return Counter(scope for chunk, scope in one.chunks.items() if chunk not in other.chunks)


def _command(*arguments: str) -> str:
    return f"`dedup {shlex.join(arguments)}`"
