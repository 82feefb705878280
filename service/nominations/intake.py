"""The part of nominating that a request waits for: cutting its preamble out, and telling whether that is new."""

import time
from collections import OrderedDict
from collections.abc import Mapping
from typing import NamedTuple, Self

import orjson
import xxhash

from dedup.arranging.body import FORMATS, EditableBody
from dedup.per_tenant import TenantRegistry
from dedup.requests.reader import Api, api_of
from service.config.settings import Settings
from service.nominations.table import Nominee
from service.protocol.request import Json
from service.tenancy.accounts import ADMIN
from service.tenancy.caller import Caller

MIN_BYTES, MAX_BYTES, MAX_LINES = 256, 2**20, 8192  # Of a preamble. A tool counts as a line.
AGAIN_SECONDS = 3600  # Before the same preamble is passed on again, which keeps its sighting alive.
MAX_PER_MINUTE = 30  # New preambles of one tenant, whose prompt might hold the time of day.
_REMEMBERED, _ENTRY_BYTES = 64, 150


class Preamble(NamedTuple):
    """A request without its conversation. Plain data, since a worker sends it to its supervisor."""

    tenant: str
    body: Json
    api: Api
    checksum: int

    @classmethod
    def of(cls, tenant: str, body: Json, api: Api | None) -> Self | None:
        """None if the body has none, or one past the limits. Without `api`, that is told from the body."""
        if (api := api or api_of(body)) not in FORMATS:
            return None
        editable = EditableBody(body, api)
        texts, tools = editable.texts, editable.tool_lists  # Without the billing header, which always changes.
        written = orjson.dumps([api, texts, tools, editable.preamble_options()])
        lines = sum(text.count("\n") + 1 for text in texts) + sum(map(len, tools))
        if not MIN_BYTES <= len(written) <= MAX_BYTES or lines > MAX_LINES:
            return None
        return cls(tenant, editable.preamble(), api, xxhash.xxh3_64_intdigest(written))


class Intake:
    """Lets each tenant's new preambles through, at a bounded rate. For the event loop's thread."""

    def __init__(self, settings: Settings, registry: TenantRegistry) -> None:
        self._settings, self._references = settings, frozenset(settings.reference_tenants)
        self._passed: dict[str, OrderedDict[int, float]] = {}  # When each checksum was, the oldest first.
        self._nominees: Mapping[str, Nominee] = {}
        registry.on_forget(lambda tenant: self._passed.pop(tenant, None), self._host_bytes)

    def wants(self, caller: Caller, body: Json) -> bool:
        is_willing = (caller.policy.nominate or caller.tenant in self._references) and caller.tenant != ADMIN
        return is_willing and caller.policy.retention_seconds != 0 and body.get("reuse") != "off"

    def follow(self, nominees: Mapping[str, Nominee]) -> None:
        """After a retirement or an undone rejection, let the same preambles through again. For one other thread."""
        if nominees is not self._nominees and _settled(self._nominees) - _settled(nominees):
            self._passed = {}
        self._nominees = nominees

    def admits(self, preamble: Preamble) -> bool:
        tenant, key, now = preamble.tenant, preamble.checksum, time.monotonic()
        passed, retention = (
            self._passed.setdefault(tenant, OrderedDict()),
            self._settings.policy(tenant).retention_seconds,
        )
        if key in passed and now - passed[key] < (min(AGAIN_SECONDS, retention / 2) if retention else AGAIN_SECONDS):
            return False
        if tenant not in self._references and sum(now - at < 60 for at in passed.values()) >= MAX_PER_MINUTE:
            return False
        passed[key] = now
        passed.move_to_end(key)
        if len(passed) > _REMEMBERED:
            passed.popitem(last=False)
        return True

    def _host_bytes(self, tenant: str) -> int:
        return _ENTRY_BYTES * len(self._passed.get(tenant, ()))


def _settled(nominees: Mapping[str, Nominee]) -> set[str]:
    return {id_ for id_, nominee in nominees.items() if nominee.status not in ("pending", "retired")}
