"""Requests of the tool-calls log, with each tool's schema published. The log has no answers."""

import json
from collections import defaultdict

from benchmarks.blend_quality.workloads.case import PROMPTS, Case, Source, Workload, published
from benchmarks.common import read_rows

TUNING_TENANTS, LONGEST, PUBLISHED_FROM = 10, 700, 2
_REQUEST = """You can call these tools:
{tools}

Request: {request}
Call the one tool that serves this request best."""


def tool_choice(source: Source) -> Workload:
    """The first that fit and offer a choice of tools that other tenants send too. Each comes from a new tenant."""
    rows = read_rows(source.data / "traffic" / "tool-calls.jsonl.xz")
    tuning = sorted({row["tenant"] for row in rows})[:TUNING_TENANTS]
    offers = [[json.dumps(tool["function"], ensure_ascii=False) for tool in row["tools"] or ()] for row in rows]
    senders = defaultdict(set)
    for row, lines in zip(rows, offers, strict=True):
        for line in lines:
            senders[line].add(row["tenant"])
    cases: list[Case] = []
    schemas: dict[str, None] = {}
    for row, lines in zip(rows, offers, strict=True):
        is_shared = len(lines) > 1 and all(len(senders[line]) >= PUBLISHED_FROM for line in lines)
        if len(cases) < PROMPTS and is_shared and (row["tenant"] in tuning) == source.is_tuning:
            text = _REQUEST.format(tools="\n".join(lines), request=row["messages"][-1]["content"])
            if len(prompt := source.chat(text, '{"name": "')) < LONGEST:
                cases.append(Case(str(len(cases)), row["tenant"], prompt))
                schemas |= dict.fromkeys(lines)
    return Workload(cases, published(list(schemas)), "same tool", stop=['"'])
