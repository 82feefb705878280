"""OpenTelemetry spans, exported over OTLP. The SDK's own variables set the sampler, the headers and the resource."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import metadata

from dedup import DedupError
from service.http.tracing.record import RequestRecord, Spans

try:
    from opentelemetry import trace
    from opentelemetry.context import Context
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import SERVICE_NAME, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
except ImportError:
    raise DedupError("otlp_endpoint needs the OpenTelemetry SDK: pip install 'token-dedup[otel]'") from None

_ATTRIBUTES = {
    "method": "http.request.method",
    "route": "http.route",
    "status": "http.response.status_code",
    "error": "error.type",
    "model": "gen_ai.request.model",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "generated_tokens": "gen_ai.usage.output_tokens",
    "id": "dedup.request_id",
    "tenant": "dedup.tenant",
}


class SpanExport:
    """One server's tracer. It is not the process's global one, so a program that embeds the server keeps its own."""

    def __init__(self, endpoint: str) -> None:
        resource = Resource.create({SERVICE_NAME: os.environ.get("OTEL_SERVICE_NAME") or "token-dedup"})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        exporter = OTLPSpanExporter(endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces")
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("token-dedup", metadata.version("token-dedup"))

    def start(self, record: RequestRecord, traceparent: str | None) -> "RequestSpans":
        """Only `traceparent` is read: `tracestate` and baggage are the caller's own text."""
        parent = TraceContextTextMapPropagator().extract({"traceparent": traceparent or ""}, Context())
        span = self._tracer.start_span(f"{record.method} {record.route}", parent, trace.SpanKind.SERVER)
        record.trace_id = trace.format_trace_id(span.get_span_context().trace_id)
        return RequestSpans(self._tracer, span)

    def close(self) -> None:
        self._provider.shutdown()


class RequestSpans(Spans):
    """A request's server span, and those below it. No exception is recorded, since its message may quote a prompt."""

    def __init__(self, tracer: trace.Tracer, span: trace.Span) -> None:
        self._tracer, self._span = tracer, span

    @contextmanager
    def child(self, name: str, backend: str | None = None) -> Iterator[Mapping[str, str]]:
        kind, attributes = (trace.SpanKind.CLIENT, {"url.full": backend}) if backend else (trace.SpanKind.INTERNAL, {})
        span = self._tracer.start_span(name, trace.set_span_in_context(self._span), kind, attributes)
        headers: dict[str, str] = {}
        TraceContextTextMapPropagator().inject(headers, trace.set_span_in_context(span))
        has_failed = True
        try:
            yield headers
            has_failed = False
        finally:
            _end(span, has_failed)

    def end(self, record: RequestRecord) -> None:
        if not record.is_routine:  # A span that never ends is never exported.
            values = ((key, getattr(record, name)) for name, key in _ATTRIBUTES.items())
            self._span.set_attributes({key: value for key, value in values if value is not None})
            is_callers_fault = record.error == "disconnect" or 400 <= (record.status or 0) < 500
            _end(self._span, record.error is not None and not is_callers_fault)


def _end(span: trace.Span, has_failed: bool) -> None:
    if has_failed:
        span.set_status(trace.StatusCode.ERROR)
    span.end()
