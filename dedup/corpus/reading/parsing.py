"""Turns one record into its requests."""

import json

from dedup.corpus.reading.records import LoggedRequest, ReadOptions, Record
from dedup.corpus.reading.summary import ReadSummary


def parse_record(record: Record, options: ReadOptions, summary: ReadSummary) -> list[LoggedRequest]:
    try:
        row = json.loads(record.text)
    except (ValueError, RecursionError):
        summary.reject(record.file, record.line, "broken JSON", options)
        return []
    if not isinstance(row, dict) or not (prompt := row.get("messages") or row.get("prompt")):
        summary.reject(record.file, record.line, "no prompt", options)
        return []
    summary.formats["OpenAI chat" if "messages" in row else "OpenAI completions"] += 1
    tenant, time, model = row.get("tenant"), row.get("timestamp"), row.get("model")
    return [LoggedRequest(record.file, record.line, tenant, time, model, prompt, row.get("tools"))]
