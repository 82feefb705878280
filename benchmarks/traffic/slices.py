"""A part of each log that repeats as the whole does."""

from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from benchmarks.common import read_rows
from dedup import Planner, Vocabulary
from dedup.tokens import Tokens

LONGEST = 4096
TENANTS = {"coding-agent": 5, "web-agent": 3, "support-agent": 4}
LOGS = (*TENANTS, "tool-calls")
ONE_TOOL_IN = 60


class Request(NamedTuple):
    tenant: str
    tokens: Tokens


def slice_of(log: Path, model: str) -> list[Request]:
    """Conversations are sampled by tenant. Tool calls repeat across tenants, so by their first tool."""
    name, rows = log.name.partition(".")[0], read_rows(log)
    if name in TENANTS:
        tenants = sorted({row["tenant"] for row in rows})[-TENANTS[name] :]
        rows = [row for row in rows if row["tenant"] in tenants]
    else:
        rows = [row for row in rows if row["tools"] and _is_sampled(row["tools"][0])]
    requests = requests_of(rows, model)
    # A verbatim repeat is one pass of one token everywhere, which would time decoding and not prefill.
    return list({(r.tenant, r.tokens.tobytes()): r for r in requests if len(r.tokens) <= LONGEST}.values())


def requests_of(rows: list[dict[str, Any]], model: str) -> list[Request]:
    planner = Planner(Vocabulary(), tokenizer=model)
    return [
        Request(row["tenant"], planner.plan(prompt, tenant=row["tenant"], tools=row.get("tools")).tokens)
        for row in sorted(rows, key=lambda row: row["timestamp"])
        if (prompt := row.get("messages") or row["prompt"])
    ]


def _is_sampled(tool: dict[str, Any]) -> bool:
    return xxhash.xxh64_intdigest(tool["function"]["name"].encode()) % ONE_TOOL_IN == 0
