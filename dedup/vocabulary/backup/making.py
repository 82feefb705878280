"""Makes a backup, without changing its source."""

import os
import shutil
from pathlib import Path
from typing import BinaryIO

from dedup.errors import VocabularyError
from dedup.vocabulary.backup.checking import Contents, check
from dedup.vocabulary.backup.files import (
    COMPANIONS,
    companions_of,
    connect,
    copy_out,
    draft_in,
    explained,
    put_in_place,
)


def back_up(source: Path, target: Path, *, replace: bool = False) -> Contents:
    """Write a checked, private copy of `source`. `target` appears whole or not at all."""
    with explained(f"back up {source} to {target}"):
        _require_room(source, target, replace)
        with draft_in(target.parent) as draft:
            contents = _copy(source, draft)
            put_in_place(draft, target, replace=replace)
    return contents


def stream_backup(source: Path, stream: BinaryIO) -> Contents:
    """The same through a temporary file, so that a slow reader holds no lock."""
    with explained(f"back up {source}"), draft_in(None) as draft:
        contents = _copy(source, draft)
        with draft.open("rb") as file:
            shutil.copyfileobj(file, stream)
        stream.flush()
    return contents


def _copy(source: Path, draft: Path) -> Contents:
    if not source.is_file():
        raise VocabularyError(f"the vocabulary {source} {'is not a file' if source.exists() else 'does not exist'}")
    with connect(source) as live:
        copy_out(live, draft)
    return check(draft, f"no backup was made, since {source}")


def _require_room(source: Path, target: Path, replace: bool) -> None:
    own = {os.path.realpath(source) + suffix for suffix in ("", *COMPANIONS)}
    if os.path.realpath(target) in own or (target.exists() and source.exists() and target.samefile(source)):
        raise VocabularyError(f"{target} is the vocabulary itself, or its journal: name another file for the backup")
    if not target.parent.is_dir():
        raise VocabularyError(f"the folder {target.parent} does not exist")
    if target.is_dir():
        raise VocabularyError(f"{target} is a folder: name a file in it")
    if target.is_symlink() or (target.exists() and not target.is_file()):
        raise VocabularyError(f"{target} is not a plain file: name one, or give - for standard output")
    if target.exists() and not replace:
        raise VocabularyError(f"{target} exists already: name another file, or give --force to replace it")
    for beside in companions_of(target).values():
        raise VocabularyError(f"SQLite would replay {beside} into the backup: delete that, or name another file")
