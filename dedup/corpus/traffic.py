"""Reads a log of JSON lines that each have a tenant, and a prompt or messages with tools."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dedup.errors import DedupError
from dedup.files import open_text


@dataclass(frozen=True)
class LoggedRequest:
    line: int
    timestamp: float
    tenant: str
    prompt: Any
    tools: Any


def read_traffic(path: str | Path) -> list[LoggedRequest]:
    """The requests in order of time."""
    requests = []
    with open_text(path) as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                try:
                    requests.append(_request(number, json.loads(line)))
                except (ValueError, RecursionError) as error:
                    raise DedupError(f"{path}, line {number}: {error}") from error
    return sorted(requests, key=lambda request: request.timestamp)


def _request(line: int, record: Any) -> LoggedRequest:
    if not isinstance(record, dict) or "tenant" not in record or not {"prompt", "messages"} & record.keys():
        raise DedupError('expected an object with "tenant", and "prompt" or "messages"')
    timestamp = record.get("timestamp", 0)
    if not isinstance(timestamp, int | float):
        raise DedupError('"timestamp" must be a number of seconds')
    prompt = record.get("messages") or record.get("prompt")
    return LoggedRequest(line, timestamp, str(record["tenant"]), prompt, record.get("tools"))
