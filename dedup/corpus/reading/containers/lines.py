"""JSON Lines, and the bounded line reading that CSV shares."""

from collections.abc import Iterator
from typing import IO

from dedup.corpus.reading.records import MAX_RECORD_CHARACTERS, TOO_LONG, Piece, RecordError

_SKIP_CHARACTERS = 1 << 20


def bounded_lines(text: IO[str]) -> Iterator[Piece]:
    """Every line with its ending. One past the limit is refused at the limit, and its rest is not kept."""
    number = 0
    while line := text.readline(MAX_RECORD_CHARACTERS + 1):
        number += 1
        if len(line) <= MAX_RECORD_CHARACTERS or line.endswith("\n"):
            yield number, line
            continue
        yield number, RecordError(TOO_LONG)
        while line and not line.endswith("\n"):
            line = text.readline(_SKIP_CHARACTERS)


def json_lines(text: IO[str]) -> Iterator[Piece]:
    # A lone Ctrl-Z ends files that `copy` joined on Windows.
    return (piece for piece in bounded_lines(text) if not _is_blank(piece[1]))


def _is_blank(line: str | RecordError) -> bool:
    return isinstance(line, str) and line[0] != "{" and not line.strip("\ufeff\x1a").strip()
