"""Reads text files as people save them: compressed, with a byte-order mark, in UTF-16, with any line ending."""

import codecs
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, cast

import zstandard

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
_DAMAGE = (EOFError, lzma.LZMAError, zlib.error, gzip.BadGzipFile, zstandard.ZstdError)
# A frame, and the skippable frame with which pzstd starts.
_ZSTD_STARTS = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")
# The built-in "surrogateescape" does this too, but gives up on damaged UTF-16.
_MARK_INVALID = "dedup-mark-invalid"
codecs.register_error(_MARK_INVALID, lambda error: ("\udcff", cast(UnicodeDecodeError, error).end))


class NotTextError(DedupError):
    """A binary file where text was expected."""


@contextmanager
def open_bytes(path: str | Path, on_damage: Callable[[Exception], None] | None = None) -> Iterator[io.BufferedReader]:
    """A file's content, decompressed (gzip, xz, zstd) if its first bytes say so. "-" is standard input.

    Damaged compressed data raises, unless `on_damage` is given: then it is called and the content ends there.
    """
    try:
        with ExitStack() as stack:
            raw: Any = sys.stdin.buffer if str(path) == STDIN else stack.enter_context(Path(path).open("rb"))
            stream: Any = io.BufferedReader(_Filled(raw.read), _SNIFF_BYTES)
            read = _decompressor(stream)
            yield io.BufferedReader(_Filled(read, on_damage), _SNIFF_BYTES) if read else stream
    except _DAMAGE as error:
        raise DedupError(f"{path} is damaged or cut short: {error}") from error
    except OSError as error:
        raise DedupError(f"can't read {path}: {error.strerror or error}") from error


def as_text(stream: io.BufferedReader, path: str | Path, newline: str | None = None) -> IO[str]:
    """Text in the encoding that the stream's start shows. By default every line ending reads as "\\n"."""
    return io.TextIOWrapper(stream, detect_encoding(stream.peek(_SNIFF_BYTES), path), newline=newline)


def as_marked_text(stream: io.BufferedReader, encoding: str) -> IO[str]:
    """Text in which invalid bytes read as lone surrogates, so that reading can go on. See `is_valid_text`."""
    return io.TextIOWrapper(stream, encoding, errors=_MARK_INVALID)


def is_valid_text(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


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


def detect_encoding(start: bytes, path: str | Path) -> str:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    if b"\0" in start:
        even, odd = start[::2].count(0), start[1::2].count(0)
        if max(even, odd) > len(start) / 4 > 10 * min(even, odd):
            return "utf-16-be" if even > odd else "utf-16-le"
        if even + odd > len(start) / 1000:
            raise NotTextError(f"{path} is not a text file")
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        # Windows' own encoding, unless valid multi-byte characters show this to be damaged UTF-8.
        if start.decode("utf-8", "ignore").isascii():
            return "cp1252"
    return "utf-8"


def _decompressor(stream: io.BufferedReader) -> Callable[[int], bytes] | None:
    # `read1`, since `read` drops what it has decompressed when it meets damage.
    start = stream.peek(6)
    if start.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=stream).read1
    if start.startswith(b"\xfd7zXZ\x00"):
        return lzma.LZMAFile(stream).read1
    return _Zstd(stream).read1 if start.startswith(_ZSTD_STARTS) else None


class _Zstd:
    """Raises at a cut-off frame, where the library's stream reader would end in silence."""

    _STEP = 1024  # No step of this size expands to more than 32 MiB.

    def __init__(self, source: io.BufferedReader) -> None:
        self._source = source
        self._frame = zstandard.ZstdDecompressor().decompressobj()
        self._output = io.BytesIO()

    def read1(self, size: int) -> bytes:
        while not (output := self._output.read(size)):
            data = self._frame.unused_data or self._source.read(self._STEP)
            if self._frame.eof:
                if not data:
                    break
                self._frame = zstandard.ZstdDecompressor().decompressobj()
            elif not data:
                raise EOFError("the compressed data ends within a frame")
            self._output = io.BytesIO(self._frame.decompress(data))
        return output


class _Filled(io.RawIOBase):
    """Fills each read, so that `peek` sees a whole buffer even from a pipe or a decompressor."""

    def __init__(self, read: Callable[[int], bytes], on_damage: Callable[[Exception], None] | None = None) -> None:
        self._read = read
        self._on_damage = on_damage
        self._ended = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        filled = 0
        while filled < len(buffer) and not self._ended:
            try:
                data = self._read(len(buffer) - filled)
            except _DAMAGE as error:
                if self._on_damage is None:
                    raise
                self._on_damage(error)
                data = b""
            buffer[filled : filled + len(data)] = data
            filled += len(data)
            self._ended = not data
        return filled
