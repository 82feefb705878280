"""Parquet, a few rows at a time. A record's line is its row."""

import hashlib
import io
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from dedup.corpus.reading.records import Piece, RecordError
from dedup.errors import DedupError
from dedup.files import STDIN

MAGIC = b"PAR1"
_BATCH_ROWS = 64


def parquet_rows(stream: io.BufferedReader, path: str) -> Iterator[Piece]:
    try:
        import pyarrow  # type: ignore[import-untyped, unused-ignore]
        import pyarrow.parquet  # type: ignore[import-untyped, unused-ignore]
    except ImportError as error:
        raise DedupError(f"{path} is Parquet, which needs pyarrow: pip install 'token-dedup[parquet]'") from error

    with ExitStack() as stack:
        source = _seekable(stream, path, stack)
        try:
            file = pyarrow.parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
        except (pyarrow.ArrowException, OSError):
            yield 1, RecordError("the Parquet file is damaged or cut short")
            return
        # Python's datetime can't hold nanoseconds.
        schema = pyarrow.schema(
            field.with_type(pyarrow.timestamp("us")) if pyarrow.types.is_timestamp(field.type) else field
            for field in file.schema_arrow
        )
        stop = 0
        for group in range(file.num_row_groups):
            row, stop = stop, stop + file.metadata.row_group(group).num_rows
            try:
                for batch in file.iter_batches(_BATCH_ROWS, [group], use_threads=False):
                    for piece in _texts(batch.cast(schema, safe=False)):
                        row += 1
                        yield row, piece
            except (pyarrow.ArrowException, OSError):
                yield row + 1, RecordError(f"the Parquet file is damaged up to row {stop}")


def _seekable(stream: io.BufferedReader, path: str, stack: ExitStack) -> IO[bytes]:
    """Parquet is read from its end, so a pipe or a compressed file is copied to a temporary file."""
    if path != STDIN and Path(path).is_file():
        file = stack.enter_context(Path(path).open("rb"))  # noqa: SIM115
        if file.read(len(MAGIC)) == MAGIC:
            return file
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(stream, copy)
    return copy


def _texts(batch: Any) -> list[str | RecordError]:
    try:
        rows = batch.to_pylist(maps_as_pydicts="strict")
        return [json.dumps(_without_nulls(row), ensure_ascii=False, default=_plain) for row in rows]
    except (ValueError, KeyError, TypeError, OverflowError):
        if len(batch) == 1:
            return [RecordError("the row holds invalid text or a value that JSON can't")]
        return [text for row in range(len(batch)) for text in _texts(batch.slice(row, 1))]


def _without_nulls(value: Any) -> Any:
    """A struct has the keys of every row, so one tool's parameters would show up as nulls in all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _plain(value: Any) -> Any:
    if not isinstance(value, bytes):
        return str(value)
    try:
        return value.decode()
    except UnicodeDecodeError:
        return {"type": "binary", "sha256": hashlib.sha256(value).hexdigest()}
