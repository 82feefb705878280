"""The part of nominating that a request waits for: telling whether its preamble is new for its tenant."""

import time
from collections import OrderedDict
from typing import NamedTuple

import orjson
import xxhash

from dedup.arranging.body import FORMATS, EditableBody
from dedup.per_tenant import TenantRegistry
from dedup.requests.reader import Api
from service.config.settings import Settings
from service.protocol.request import Json
from service.tenancy.accounts import ADMIN
from service.tenancy.caller import Caller

MAX_BYTES, MAX_LINES = 2**20, 8192  # Of a preamble. A tool counts as a line.
AGAIN_SECONDS = 3600  # Before the same preamble is passed on again, which keeps its sighting alive.
MAX_PER_MINUTE = 30  # New preambles of one tenant, whose prompt might hold the time of day.
_LEAST_BYTES = 256
_REMEMBERED = 64


class Preamble(NamedTuple):
    """A request without its conversation. Plain data, since a worker sends it to its supervisor."""

    tenant: str
    body: Json
    api: Api
    size: int


class Intake:
    """Passes each tenant's new preambles on, at a bounded rate. For the event loop's thread only."""

    def __init__(self, settings: Settings, registry: TenantRegistry) -> None:
        self._references = frozenset(settings.reference_tenants)
        self._passed: dict[str, OrderedDict[int, float]] = {}  # When each was, the oldest first.
        registry.on_forget(
            lambda name: self._passed.pop(name, None), lambda name: 150 * len(self._passed.get(name, ()))
        )

    def take(self, caller: Caller, body: Json, api: Api | None) -> Preamble | None:
        tenant, retention = caller.tenant, caller.policy.retention_seconds
        is_willing = (caller.policy.nominate or tenant in self._references) and tenant != ADMIN
        if not is_willing or api not in FORMATS or retention == 0 or body.get("reuse") == "off":
            return None
        editable = EditableBody(body, api)
        texts, options = editable.texts, editable.preamble_options()
        written = orjson.dumps([api, texts, editable.tool_lists, options])
        if not _LEAST_BYTES <= len(written) <= MAX_BYTES:
            return None
        passed, key, now = (
            self._passed.setdefault(tenant, OrderedDict()),
            xxhash.xxh3_64_intdigest(written),
            time.monotonic(),
        )
        if key in passed and now - passed[key] < min(AGAIN_SECONDS, (retention or AGAIN_SECONDS) / 2):
            return None
        if tenant not in self._references and sum(now - at < 60 for at in passed.values()) >= MAX_PER_MINUTE:
            return None
        passed[key] = now
        passed.move_to_end(key)
        if len(passed) > _REMEMBERED:
            passed.popitem(last=False)
        lines = sum(text.count("\n") + 1 for text in texts) + sum(map(len, editable.tool_lists))
        return Preamble(tenant, editable.preamble(), api, len(written)) if lines <= MAX_LINES else None
