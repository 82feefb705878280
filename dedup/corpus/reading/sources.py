"""Turns paths into records."""

from collections.abc import Iterator, Sequence

from dedup.corpus.reading.records import ReadOptions, Record
from dedup.corpus.reading.summary import ReadSummary
from dedup.files import open_text


def read_records(paths: Sequence[str], options: ReadOptions, summary: ReadSummary) -> Iterator[Record]:
    for path in paths:
        with open_text(path) as lines:
            yield from (Record(path, number, line) for number, line in enumerate(lines, 1) if line.strip())
