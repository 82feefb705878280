"""Nominees as they are stored: rows of JSON in the vocabulary's key-value table, which shared state replicates.

What changes at different times has rows of its own, so that one sidecar's count can't overwrite another's decision.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, TypeVar

from pydantic import BaseModel, ValidationError, field_validator

from dedup.nominations.sketch import Sketch
from dedup.vocabulary import ChunkTable, Database
from service.tenancy.gateway_table import GatewayTable

# A nominee is `approved` by a person, or `published` because a reference tenant has sent it.
NomineeStatus = Literal["pending", "approved", "published", "retired", "rejected"]

_RECORD, _TEXT, _SENDERS, _USE = "nominee:", "nominee-text:", "nominee-senders:", "nominee-use:"


class _Row(BaseModel, frozen=True):
    version: Literal[1] = 1


class NomineeRecord(_Row, frozen=True):
    """What is known of a nominee, without any of its text."""

    status: NomineeStatus = "pending"
    sketch: str
    min_tenants: int
    tokens: int
    gained_tokens: int
    unarranged_tokens: int
    found_at: float
    changed_at: float
    voucher: str | None = None  # The ID of the reference tenant's sketch that has published it.

    @field_validator("sketch")
    @classmethod
    def _is_a_sketch(cls, sketch: str) -> str:
        Sketch.decode(sketch)
        return sketch


class SensitiveText(BaseModel):
    """A part of a nominee that looks like a secret or like personal data, between the text around it."""

    kind: str
    before: str
    offending: str
    after: str


class NomineeText(_Row, frozen=True):
    """What publishing takes. It is kept only while a nominee is pending or retired."""

    name: str | None
    text: str
    outline: str | None
    template: str | None
    sensitive: list[SensitiveText] = []


class _Senders(_Row, frozen=True):
    until: dict[str, float]


class _LastUse(_Row, frozen=True):
    at: float


_RowT = TypeVar("_RowT", bound=_Row)


@dataclass(frozen=True)
class Nominee:
    """`id` is that of its chunk, were it public. `senders` has the time until which each tenant counts."""

    id: str
    record: NomineeRecord
    status: NomineeStatus
    senders: dict[str, float]
    used_at: float

    @cached_property
    def sketch(self) -> Sketch:
        return Sketch.decode(self.record.sketch)

    def tenants(self, now: float) -> int:
        return sum(until > now for until in self.senders.values())

    def is_waiting(self, now: float) -> bool:
        return self.status == "pending" and self.tenants(now) >= self.record.min_tenants

    def is_visible(self, now: float) -> bool:
        """A pending nominee is neither shown nor decided while too few tenants count for it."""
        return self.status != "pending" or self.is_waiting(now)


class NomineeTable:
    """Call the methods that write within a transaction. A row of another version, or a damaged one, is left alone."""

    def __init__(self, database: Database) -> None:
        self._rows, self._chunks = GatewayTable(database), ChunkTable(database)

    def all(self) -> dict[str, Nominee]:
        senders, uses = self.senders(), self._read_all(_USE, _LastUse)
        nominees = {}
        for id_, record in self._read_all(_RECORD, NomineeRecord).items():
            used_at = max(uses[id_].at if id_ in uses else 0, record.changed_at)
            nominees[id_] = self._as_it_stands(Nominee(id_, record, record.status, senders.get(id_, {}), used_at))
        return nominees

    def senders(self) -> dict[str, dict[str, float]]:
        return {id_: row.until for id_, row in self._read_all(_SENDERS, _Senders).items()}

    def text(self, id_: str) -> NomineeText | None:
        return _parsed(self._rows.get(_TEXT + id_) or "", NomineeText)

    def put(self, id_: str, record: NomineeRecord, text: NomineeText | None = None) -> None:
        """Who has sent it is kept only while that decides anything."""
        self._write(_TEXT + id_, text)
        if record.status != "pending":
            self.set_senders(id_, {})
        self._write(_USE + id_, None)
        self._write(_RECORD + id_, record)

    def set_senders(self, id_: str, senders: dict[str, float]) -> None:
        self._write(_SENDERS + id_, _Senders(until=senders) if senders else None)

    def set_used(self, id_: str, at: float) -> None:
        self._write(_USE + id_, _LastUse(at=at))

    def delete(self, id_: str) -> None:
        for prefix in (_RECORD, _TEXT, _SENDERS, _USE):
            self._write(prefix + id_, None)

    def _as_it_stands(self, nominee: Nominee) -> Nominee:
        """The operator may have published or removed its chunk in another way, which counts as a decision."""
        is_live = self._chunks.scope_of(nominee.id) is not None
        if is_live == (nominee.status in ("approved", "published")):
            return nominee
        return replace(nominee, status="approved" if is_live else "rejected")

    def _read_all(self, prefix: str, kind: type[_RowT]) -> dict[str, _RowT]:
        return {id_: row for id_, value in self._rows.under(prefix).items() if (row := _parsed(value, kind))}

    def _write(self, name: str, row: _Row | None) -> None:
        self._rows.set(name, row.model_dump_json() if row else None)


def _parsed(value: str, kind: type[_RowT]) -> _RowT | None:
    with suppress(ValidationError):
        return kind.model_validate_json(value)
    return None
