"""Tells a file's format from its first bytes. Its name only breaks ties."""

import io
import re
from collections.abc import Iterator
from pathlib import Path

from dedup.corpus.reading import names
from dedup.corpus.reading.containers.delimited import delimited_rows, find_header
from dedup.corpus.reading.containers.documents import ENVELOPE, json_documents
from dedup.corpus.reading.containers.lines import json_lines
from dedup.corpus.reading.containers.parquet import MAGIC, parquet_rows
from dedup.corpus.reading.records import Piece, ReadOptions, RecordError
from dedup.files import NotTextError, as_marked_text, detect_encoding

_LINES_SUFFIXES = (".jsonl", ".ndjson")
_JSON_SUFFIXES = (".json", *_LINES_SUFFIXES)
_TABLE_SUFFIXES = (".csv", ".tsv")
LOG_SUFFIXES = (*_JSON_SUFFIXES, *_TABLE_SUFFIXES, ".parquet")

_JSON_START = re.compile(r'[\s\x1e]*(?:\{\s*["}]|\[\s*(?:[{\["\]]|\Z))')
_RECORD_LINE = re.compile(r'^\{ ?"(?!")', re.MULTILINE)
_PRETTY_START = re.compile(r"^(?:\[\s*\{|\{[ \t]*\n)", re.MULTILINE)
_LOG_KEYS = "|".join((*names.PROMPT[:8], "call_type", "observations", "spans", r"gen_ai\.[\w.]+", r"llm\.[\w.]+"))
_LOG_KEY = re.compile(rf'"(?:{_LOG_KEYS})\\?"\s*:', re.IGNORECASE)
_UNKNOWN = "this is not JSON, Parquet, or a table with a prompt column: name the column with --prompt-field"


def pieces(stream: io.BufferedReader, path: str, options: ReadOptions) -> Iterator[Piece]:
    start = stream.peek()
    if start.startswith(MAGIC):
        return parquet_rows(stream, path)
    try:
        encoding = _encoding(start, path)
    except NotTextError:
        return iter([(1, RecordError("this is a binary file: save the log as JSON Lines, JSON, CSV or Parquet"))])
    head = _head(start, encoding)
    if not _JSON_START.match(head):
        header = find_header(head, options.prompt_field)
        is_json = suffix(path) in _JSON_SUFFIXES or bool(_RECORD_LINE.search(head))
        # A line of JSON, split at its commas, can pass for a header; a header holds no braces.
        if header and not (is_json and any("{" in name or '":' in name for name in header.names)):
            return delimited_rows(as_marked_text(stream, encoding), header, options.time_field)
        if head.strip() and not is_json:
            return iter([(1, RecordError(_UNKNOWN))])
    # JSON is Unicode, so a stray byte is damage and no sign of Windows' own encoding.
    text = as_marked_text(stream, "utf-8" if encoding == "cp1252" else encoding)
    return json_documents(text) if _is_document(head.lstrip()) else json_lines(text)


def looks_like_log(start: bytes, path: str, prompt_field: str | None) -> bool:
    """Whether a file in a folder holds requests. Raises NotTextError for other binary files."""
    if start.startswith(MAGIC) or suffix(path) in _LINES_SUFFIXES:
        return True
    head = _head(start, _encoding(start, path))
    if _JSON_START.match(head):
        return bool(_LOG_KEY.search(head)) or bool(prompt_field and f'{prompt_field.split(".")[-1]}"' in head)
    return suffix(path) in _TABLE_SUFFIXES and find_header(head, prompt_field) is not None


def suffix(path: str) -> str:
    """The suffix under those of compression and log rotation."""
    return Path(re.sub(r"(?:\.(?:gz|xz|zstd?|\d+))+$", "", path.lower())).suffix


def _encoding(start: bytes, path: str) -> str:
    # A crash can leave a run of zero bytes in a log, which spoils one line only.
    is_text = start.startswith(b'{"') or (suffix(path) in LOG_SUFFIXES and start[:16].decode("latin-1").isprintable())
    return detect_encoding(start.replace(b"\0", b"") if is_text else start, path)


def _head(start: bytes, encoding: str) -> str:
    return re.sub(r"\r\n?", "\n", start.decode(encoding, "replace"))


def _is_document(head: str) -> bool:
    if ENVELOPE.match(head) or (head.startswith("[") and _JSON_START.match(head)):
        return True
    first, _, rest = head.partition("\n")
    if not first.startswith("{"):
        return bool(_PRETTY_START.search(head))
    return bool(rest.strip()) and not first.rstrip().endswith("}") and not _RECORD_LINE.match(rest.lstrip("\n"))
