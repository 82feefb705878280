"""The access log: a line of JSON for each request."""

import logging
import sys
import time
from datetime import UTC, datetime
from logging.handlers import QueueListener, WatchedFileHandler
from pathlib import Path
from queue import Queue

import orjson

from dedup import DedupError
from service.http.tracing.record import RequestRecord

FORMAT_VERSION = 1
_MAX_WAITING = 10_000
_FIELDS = (
    *("trace_id", "method", "route", "status", "error", "tenant", "model", "backend"),
    *("prompt_tokens", "cached_tokens", "generated_tokens", "first_token_seconds"),
)


class AccessLog:
    """Appends to a file, which it opens again after a rotation, or to the standard output for "-".

    A thread writes, so that a slow disk or a full pipe costs lines and never holds up a stream.
    """

    def __init__(self, path: Path) -> None:
        self._handler: logging.Handler
        try:
            self._handler = (
                logging.StreamHandler(sys.stdout) if str(path) == "-" else WatchedFileHandler(path, encoding="utf-8")
            )
        except OSError as error:
            raise DedupError(f"can't write the access log {path}: {error.strerror}") from None
        self._lines: Queue[logging.LogRecord] = Queue()
        self._writer = QueueListener(self._lines, self._handler)
        self._writer.start()

    def write(self, record: RequestRecord) -> bool:
        """Returns False if the line is dropped, because too many are waiting."""
        if self._lines.qsize() >= _MAX_WAITING:
            return False
        line = {
            "version": FORMAT_VERSION,
            "time": datetime.fromtimestamp(record.started_at, UTC),
            "request_id": record.id,
            **{name: value for name in _FIELDS if (value := getattr(record, name)) is not None},
            "seconds": round(time.time() - record.started_at, 6),
        }
        self._lines.put(logging.makeLogRecord({"msg": orjson.dumps(line, option=orjson.OPT_UTC_Z).decode()}))
        return True

    def close(self) -> None:
        self._writer.stop()
        self._handler.close()
