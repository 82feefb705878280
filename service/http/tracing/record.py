"""What is noted about a request while it is served."""

import secrets
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Protocol

from aiohttp import web

from service.protocol.transcript import TokenUsage


class Spans(Protocol):
    """The spans of one request. The defaults are for a server that exports none."""

    def child(self, name: str, backend: str | None = None) -> AbstractContextManager[Mapping[str, str]]:
        """A span around a step, or around a call to a `backend`, to which the headers that it yields pass it on."""
        return nullcontext({})


class _NoSpans(Spans):
    pass


@dataclass(slots=True)
class RequestRecord:
    """Each field is a number, a fixed word or a name of the operator's. Nothing here is a caller's own text.

    So the ID is always the server's: a caller who could choose it could make requests collide inside an engine.
    """

    method: str
    route: str
    id: str = field(default_factory=lambda: secrets.token_hex(16))
    started_at: float = field(default_factory=time.time)
    trace_id: str | None = None
    status: int | None = None
    error: str | None = None
    tenant: str | None = None
    model: str | None = None
    backend: str | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    generated_tokens: int | None = None
    first_token_seconds: float | None = None
    spans: Spans = field(default_factory=_NoSpans)

    def add_reply(self, usage: TokenUsage, generated_tokens: int, first_token_seconds: float | None) -> None:
        self.prompt_tokens = (self.prompt_tokens or 0) + usage.prompt_tokens
        self.cached_tokens = (self.cached_tokens or 0) + usage.cached_tokens
        self.generated_tokens = (self.generated_tokens or 0) + generated_tokens
        self.first_token_seconds = self.first_token_seconds or first_token_seconds

    @property
    def is_routine(self) -> bool:
        """Whether it is a probe or a scrape that went well. Those would drown the rest."""
        return self.status == 200 and self.route in ("/health", "/ready", "/metrics", "/admin/stats", "/admin/fleet")


RECORD = web.RequestKey("record", RequestRecord)
