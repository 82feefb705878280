"""`dedup backup` and `dedup restore`: the whole vocabulary's file, with its keys, salts, modes and audit log."""

import argparse
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from dedup import DedupError
from dedup.corpus.report.formatting import counted
from dedup.files import STDIN
from dedup.vocabulary.backup import Contents, back_up, checked_backup, restore, stream_backup
from dedup.vocabulary.schema import FORMAT_VERSION
from service.commands.options import DEFAULT_DB, Subcommands, add_command, add_db
from service.commands.output.terminal import visible
from service.commands.support.restore_effects import AccessState, lost, revived
from service.tenancy.audit_log import command_line_actor


def register(commands: Subcommands) -> None:
    parser = add_command(commands, "backup", "copy the vocabulary with its keys and salts, even while servers use it")
    parser.add_argument("file", metavar="FILE", help="the backup to write, or - for standard output")
    parser.add_argument("--force", action="store_true", help="replace FILE if it exists")
    add_db(parser)
    parser.set_defaults(run=run_backup)

    parser = add_command(commands, "restore", "replace the vocabulary with a backup, even while servers use it")
    parser.add_argument("file", metavar="FILE", help="the backup, which may be compressed, or - for standard input")
    parser.add_argument("--dry-run", action="store_true", help="check the backup, show what would change, and stop")
    add_db(parser)
    parser.set_defaults(run=run_restore)


def run_backup(options: argparse.Namespace) -> None:
    live = Path(options.db or DEFAULT_DB)
    if options.file != STDIN:
        contents = back_up(live, Path(options.file), replace=options.force)
        print(visible(f"Backed up {live} to {options.file}: {_summary(contents)}."))
    elif sys.stdout.isatty():
        raise DedupError("a backup is binary and holds secrets: name a file, or redirect the output")
    else:
        print(visible(f"Backed up {live}: {_summary(stream_backup(live, sys.stdout.buffer))}."), file=sys.stderr)


def run_restore(options: argparse.Namespace) -> None:
    live = Path(options.db or DEFAULT_DB)
    if options.file == STDIN and sys.stdin.isatty():
        raise DedupError("name a backup, or redirect the input")
    with checked_backup(options.file, live) as backup:
        if (after := AccessState.read(backup.copy)) is None:
            raise DedupError(f"{backup.name} is damaged: its keys, groups or modes can't be read")
        if options.dry_run:
            before = AccessState.read(live)
            lines = [f"{backup.name} is whole: {_summary(backup.contents)}.", f"{live} is unchanged. With a restore:"]
        else:
            kept = restore(backup, live, command_line_actor())
            before = AccessState.read(kept) if kept else None  # The live file could have changed after a reading.
            lines = [f"Restored {live} from {backup.name}: {_summary(backup.contents)}."]
            if kept:
                lines.append(f"The replaced file is kept as {kept}. It holds secrets, so delete it once you are sure.")
    print(visible("\n".join([*lines, *_effects(after, before), *_cautions(backup.contents, after, before)])))


def _summary(contents: Contents) -> str:
    counts = counted(contents.tenants, "tenant"), counted(contents.keys, "key"), counted(contents.chunks, "chunk")
    entries = counted(contents.audit_entries, "audit entry", "audit entries")
    return f"{', '.join(counts)} and {entries}, in format version {contents.version}"


def _effects(after: AccessState, before: AccessState | None) -> list[str]:
    if before is None:
        return [
            "\nRevocations and erasures since the backup are undone. There is no readable file to compare it with, "
            "so repeat them from your own records."
        ]
    lines = _listed("These come back, so take them away again:", revived(after, before))
    lines += _listed("These are lost:", lost(after, before))
    return lines or ["\nNo key, chunk, group, mode or erasure differs."]


def _listed(heading: str, items: Iterable[str]) -> list[str]:
    lines = [f"  {item}" for item in items]
    return [f"\n{heading}", *lines] if lines else []


def _cautions(contents: Contents, after: AccessState, before: AccessState | None) -> Iterator[str]:
    if after.was_shared or (before and before.was_shared) or os.environ.get("DEDUP_SHARED_STATE"):
        yield (
            "\nWith shared state, a server on this file takes in the fleet's later changes at its next sync, including "
            "revocations and erasures. Until then, revoked keys work here. A restore does not roll a fleet back."
        )
    elif not (contents.tenants or contents.keys):
        yield "\nThe backup has no keys. A server that starts on it checks none, and listens only on loopback."
    if contents.version < FORMAT_VERSION:
        yield (
            f"\nThis release migrates the file to version {FORMAT_VERSION} when it next opens it. "
            "To roll back, start the earlier release first."
        )
