"""Opens each request's record, and hands it to the access log and the span exporter when the request ends."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from aiohttp import web

from service.config.settings import Settings
from service.http.metrics import Metrics
from service.http.tracing.access_log import AccessLog
from service.http.tracing.record import RECORD, RequestRecord


class RequestTracer:
    """Raises `DedupError` if the settings ask for a log that can't be written, or for spans without the SDK."""

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self._metrics, self._export = metrics, None
        if settings.otlp_endpoint:
            from service.http.tracing.otel import SpanExport  # Needs the `otel` extra.

            self._export = SpanExport(settings.otlp_endpoint)
        self._log = AccessLog(settings.access_log) if settings.access_log else None
        metrics.counter("access_log_dropped_lines", "Lines that came faster than they could be written.")

    @contextmanager
    def tracing(self, request: web.Request, route: str) -> Iterator[RequestRecord]:
        request[RECORD] = record = RequestRecord(request.method, route)
        if spans := self._export and self._export.start(record, request.headers.get("traceparent")):
            record.spans = spans
        try:
            yield record
        except (asyncio.CancelledError, ConnectionError):
            if record.prompt_tokens is None:  # A client may leave as soon as it has the last event.
                record.error = "disconnect"
            raise
        finally:
            if record.status is None and record.error is None:
                record.status, record.error = 500, "internal"
            if spans:
                spans.end(record)
            if self._log and not record.is_routine and not self._log.write(record):
                self._metrics.add("access_log_dropped_lines")

    def close(self) -> None:
        """Blocks until what is waiting has been written."""
        for sink in (self._log, self._export):
            if sink:
                sink.close()


async def add_request_id(request: web.Request, response: web.StreamResponse) -> None:
    """Under the names that OpenAI's clients and Anthropic's read."""
    if record := request.get(RECORD):
        record.status = response.status
        response.headers["X-Request-Id"] = response.headers["Request-Id"] = record.id
