"""Turns files, folders, globs and standard input into records."""

import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from dedup.corpus.reading.containers.detection import pieces
from dedup.corpus.reading.decoding import embedded, encode
from dedup.corpus.reading.folders import is_log, is_text_tree, visible_files
from dedup.corpus.reading.records import (
    MAX_RECORD_CHARACTERS,
    TEXT_FILE_KEY,
    TOO_LONG,
    Piece,
    ReadOptions,
    Record,
    RecordError,
)
from dedup.corpus.reading.summary import ReadSummary
from dedup.errors import DedupError
from dedup.files import STDIN, NotTextError, as_marked_text, detect_encoding, is_valid_text, open_bytes

_DAMAGED = "the compressed file is damaged or cut short from here on"
_INVALID_BYTES = "invalid bytes: save the file as UTF-8"


def read_records(paths: Sequence[str], options: ReadOptions, summary: ReadSummary) -> Iterator[Record]:
    """Stream the records of each path in order, in memory that does not grow with a file's size.

    Every path is checked before the first record. A file that the paths name twice is read once.
    """
    seen = set()
    for file, file_pieces in _files([match for path in paths for match in _matches(path)], options, summary):
        if (real := os.path.realpath(file)) in seen:
            continue
        seen.add(real)
        for line, text in file_pieces:
            if isinstance(text, RecordError):
                summary.reject(file, line, str(text), options)
            elif len(text) > MAX_RECORD_CHARACTERS + 1:  # A line keeps its ending.
                summary.reject(file, line, TOO_LONG, options)
            elif not is_valid_text(text):
                summary.reject(file, line, _INVALID_BYTES, options)
            else:
                yield Record(file, line, text)


def _matches(path: str) -> list[str]:
    if path == STDIN or os.path.exists(path):  # noqa: PTH110 - Path("") would be the working folder.
        return [path]
    if not glob.has_magic(path):
        raise DedupError(f"can't read {path}: no such file or folder")
    matches = sorted(glob.glob(os.path.expanduser(path), recursive=True))  # noqa: PTH111, PTH207
    if not matches:
        raise DedupError(f"no file matches {path}")
    return matches


def _files(paths: list[str], options: ReadOptions, summary: ReadSummary) -> Iterator[tuple[str, Iterator[Piece]]]:
    for path in paths:
        folder = Path(path)
        if path == STDIN or not folder.is_dir():
            yield path, _log_pieces(path, options)
            continue
        files = visible_files(folder, summary)
        is_text = is_text_tree(folder, files, options.prompt_field)
        for file in files:
            if is_text:
                tenant = None if file.parent == folder else file.relative_to(folder).parts[0]
                yield str(file), _text_pieces(file, tenant, summary)
            elif is_log(file, options.prompt_field):
                yield str(file), _log_pieces(str(file), options)
            else:
                summary.ignored += 1


def _log_pieces(path: str, options: ReadOptions) -> Iterator[Piece]:
    damage: list[Exception] = []
    last: Piece | None = None
    with open_bytes(path, damage.append) as stream:
        for piece in pieces(stream, path, options):
            if last:
                yield last
            last = piece
    if not damage:
        yield from [last] if last else []
    elif last and isinstance(last[1], str) and last[1].endswith("\n") and embedded(last[1]) is not last[1]:
        yield from (last, (last[0] + 1, RecordError(_DAMAGED)))
    else:  # The last record may be cut, even where it looks whole, as a CSV row can.
        yield last[0] if last else 1, RecordError(_DAMAGED)


def _text_pieces(path: Path, tenant: str | None, summary: ReadSummary) -> Iterator[Piece]:
    damage: list[Exception] = []
    try:
        with open_bytes(path, damage.append) as stream:
            encoding = detect_encoding(stream.peek(), path)
            text = as_marked_text(stream, encoding).read(MAX_RECORD_CHARACTERS + 1)
    except NotTextError:
        summary.ignored += 1
        return
    if damage or len(text) > MAX_RECORD_CHARACTERS:
        yield 1, RecordError(_DAMAGED if damage else TOO_LONG)
    else:
        yield 1, encode({TEXT_FILE_KEY: text, "tenant": tenant})
