"""Real agents' first requests as made-up users would send them, with each version of an agent on a day of its own."""

import json
import random
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.common import read_rows

Row = dict[str, Any]

_FOLDER = re.compile(r"phistory-(home|work)-\w+")
_PLATFORM = re.compile(r"(?<=Platform: )linux")


def days(data: Path) -> list[list[Row]]:
    """For each day, one capture of each agent."""
    versions = defaultdict(list)
    for row in read_rows(data / "agents/captures.jsonl.xz"):
        versions[row["agent"]].append(row)
    return [list(day) for day in zip(*versions.values(), strict=True)]


def as_sent_by(capture: Row, tenant: str, is_plain: bool = False) -> Row:
    """Each user has its own folders. Unless `is_plain`, a third are on another platform, and half add tools."""
    chance = random.Random(tenant)
    text = _FOLDER.sub(rf"{tenant}-\1", json.dumps(capture["body"]))
    body = json.loads(text if is_plain else _PLATFORM.sub(chance.choice(["linux", "linux", "darwin"]), text))
    for number in range(0 if is_plain or "tools" not in body else chance.choice([0, 0, 2, 4])):
        body["tools"].insert(chance.randint(0, len(body["tools"])), _own_tool(capture["path"], f"{tenant}_{number}"))
    return {"tenant": tenant, "agent": capture["agent"], "path": capture["path"], "body": body}


def new_users(day: list[Row], label: str, count: int) -> Iterator[Row]:
    """The agents' users take turns."""
    return (as_sent_by(capture, f"{capture['agent']}-{label}-{user}") for user in range(count) for capture in day)


def _own_tool(path: str, name: str) -> Row:
    described = {"name": f"mcp__{name}", "description": f"Looks a record up in the system {name}. " * 4}
    schema = {"type": "object", "properties": {"query": {"type": "string"}}}
    if path == "/v1/messages":
        return described | {"input_schema": schema}
    function = described | {"parameters": schema}
    return {"type": "function", **(function if path == "/v1/responses" else {"function": function})}
