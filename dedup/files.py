"""Reads text files as people save them: compressed, with a byte-order mark, in UTF-16, with any line ending."""

import codecs
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from dedup.errors import DedupError

STDIN = "-"
_SNIFF_BYTES = 1 << 16
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


@contextmanager
def open_bytes(path: str | Path) -> Iterator[io.BufferedReader]:
    """A file's content, decompressed if its first bytes say so. "-" is standard input."""
    try:
        with ExitStack() as stack:
            raw: Any = sys.stdin.buffer if str(path) == STDIN else stack.enter_context(Path(path).open("rb"))
            stream: Any = io.BufferedReader(_Filled(raw), _SNIFF_BYTES)
            start = stream.peek(6)
            if start.startswith(b"\x1f\x8b"):
                stream = io.BufferedReader(_Filled(gzip.GzipFile(fileobj=stream)), _SNIFF_BYTES)
            elif start.startswith(b"\xfd7zXZ\x00"):
                stream = io.BufferedReader(_Filled(lzma.LZMAFile(stream)), _SNIFF_BYTES)  # noqa: SIM115
            yield stream
    except (EOFError, lzma.LZMAError, zlib.error, gzip.BadGzipFile) as error:
        raise DedupError(f"{path} is damaged or cut short: {error}") from error
    except OSError as error:
        raise DedupError(f"can't read {path}: {error.strerror or error}") from error


def as_text(stream: io.BufferedReader, path: str | Path, newline: str | None = None) -> IO[str]:
    """Text in the encoding that the stream's start shows. By default every line ending reads as "\\n"."""
    return io.TextIOWrapper(stream, _encoding(stream.peek(_SNIFF_BYTES), path), newline=newline)


@contextmanager
def open_text(path: str | Path) -> Iterator[IO[str]]:
    with open_bytes(path) as stream:
        try:
            yield as_text(stream, path)
        except UnicodeDecodeError as error:
            raise DedupError(f"{path} is not valid {error.encoding} text throughout: save it as UTF-8") from error


def read_text(path: str | Path, max_characters: int) -> str:
    with open_text(path) as stream:
        text = stream.read(max_characters + 1)
    if len(text) > max_characters:
        raise DedupError(f"{path} is past the limit of {max_characters:,} characters")
    return text


def _encoding(start: bytes, path: str | Path) -> str:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    if b"\0" in start:
        even, odd = start[::2].count(0), start[1::2].count(0)
        if max(even, odd) > len(start) / 4 > 10 * min(even, odd):
            return "utf-16-be" if even > odd else "utf-16-le"
        if even + odd > len(start) / 1000:
            raise DedupError(f"{path} is not a text file")
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        # Windows' own encoding, unless valid multi-byte characters show this to be damaged UTF-8.
        if start.decode("utf-8", "ignore").isascii():
            return "cp1252"
    return "utf-8"


class _Filled(io.RawIOBase):
    """Fills each read, so that `peek` sees a whole buffer even from a pipe or a decompressor."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._source.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
