"""Reads a time as epoch seconds. A time without a zone is in UTC."""

import math
import re
from datetime import UTC, datetime
from types import MappingProxyType
from typing import Any

from dateutil import parser  # type: ignore[import-untyped, unused-ignore]

from dedup.corpus.reading.records import RecordError

_UNREADABLE = "the time is neither a date nor a number: name another field with --time-field"
_MAX_CHARACTERS = 80
_SPREADSHEET_EPOCH_DAY = 25_569
_NUMBER = re.compile(r"[+-]?\d+(?:[.,]\d+)?(?:[eE][+-]?\d+)?")
_GROUPED = re.compile(r"\d{1,3}([,.' \u2019\u00a0\u202f])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_AMBIGUOUS_NUMBER = re.compile(r"[1-9]\d{0,2},\d{3}")
_COMPACT_DATE = re.compile(r"20\d\d(?:0[1-9]|1[0-2])[0-3]\d(?:\d{6})?")
_YEAR_LAST = re.compile(r"(?<![\d:./-])(\d\d?)([./-]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?![\d:])")
# Abbreviations with one meaning, in hours east of UTC. CST, IST and BST have several.
_ZONES = MappingProxyType(
    {"EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7, "CET": 1, "CEST": 2, "JST": 9}
)


def epoch_seconds(value: Any, date_order: str | None) -> float:
    try:
        if type(value) in (int, float):
            return _from_number(value)
        if isinstance(value, str) and len(value) <= _MAX_CHARACTERS:
            return _from_text(value.strip().removeprefix("'"), date_order)
    except RecordError:
        raise
    except (ValueError, ArithmeticError):  # The parsers' messages quote the value, which could be a prompt.
        raise RecordError(_UNREADABLE) from None
    raise RecordError(_UNREADABLE)


def from_spreadsheet_day(text: str) -> float | None:
    """The time that a spreadsheet's day number stands for, if it falls in this century."""
    if not re.fullmatch(r"\d{5}(?:[.,]\d+)?", text := text.strip()):
        return None
    seconds = round((float(text.replace(",", ".")) - _SPREADSHEET_EPOCH_DAY) * 86_400, 3)
    return seconds if 2000 <= datetime.fromtimestamp(max(seconds, 0), UTC).year < 2100 else None


def _from_number(number: float) -> float:
    """The unit is the first of s, ms, µs and ns that gives a year before 5138."""
    for per_second in (1, 10**3, 10**6, 10**9):
        if math.fabs(number) < 1e11 * per_second:
            return number / per_second
    raise RecordError(_UNREADABLE)


def _from_text(text: str, date_order: str | None) -> float:
    if _AMBIGUOUS_NUMBER.fullmatch(text):
        raise RecordError(f"the time {text} is ambiguous: write it without a comma")
    if _NUMBER.fullmatch(text) and not _COMPACT_DATE.fullmatch(text):
        return _from_number(int(text) if text.isdecimal() else float(text.replace(",", ".")))
    if grouped := _GROUPED.fullmatch(text):
        return _from_number(float(text.replace(grouped[1], "").replace(",", ".")))
    try:
        moment = parser.parse(text) if text.isdecimal() else datetime.fromisoformat(text)
    except ValueError:
        moment = _spelled(_YEAR_LAST.sub(lambda date: _year_first(date, date_order), text))
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _year_first(date: re.Match[str], date_order: str | None) -> str:
    first, second, year = int(date[1]), int(date[3]), int(date[4])
    if date_order is None and first != second and max(first, second) <= 12:
        raise RecordError(f"the date {date[0]} is ambiguous: pass --date-order dmy or --date-order mdy")
    day, month = (first, second) if date_order == "dmy" or (date_order is None and first > 12) else (second, first)
    if month > 12 and date_order:
        raise RecordError(f"the date {date[0]} does not fit --date-order {date_order}")
    return datetime(year + 2000 if year < 100 else year, month, day).date().isoformat()


def _spelled(text: str) -> datetime:
    # dateutil reads GMT+2 as POSIX does, west of Greenwich; JavaScript and people mean east.
    text = re.sub(r"(?:GMT|UTC)(?=[+-]\d)| \([\w ]+\)$", "", text)
    text = re.sub(r"(?<=/\d{4}):", " ", text)  # A web server's 10/Oct/2025:13:55:36.
    # Two defaults show whether the text left out a part of the date.
    one: datetime
    one, other = (parser.parse(text, default=datetime(2000 + n, n, n), tzinfos=_zone) for n in (1, 3))
    if one != other:
        raise RecordError("the time lacks a day, month or year: name another field with --time-field")
    return one


def _zone(name: str | None, offset: int | None) -> int | None:
    if offset is not None or name is None:
        return offset
    if name not in _ZONES:
        raise RecordError("the time has an unknown or ambiguous zone: write it as an offset, such as +02:00")
    return _ZONES[name] * 3600
