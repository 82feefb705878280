"""A vocabulary as JSON Lines: one chunk or one group on each line, and a format version on all."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dedup.errors import DedupError
from dedup.files import open_text
from dedup.identity import PUBLIC
from dedup.vocabulary import Vocabulary

FORMAT_VERSION = 1


def export_lines(vocabulary: Vocabulary) -> Iterator[str]:
    for chunk in vocabulary.chunks():
        fields = {name: getattr(chunk, name) for name in ("id", "name", "scope", "opening", "template", "text")}
        yield json.dumps({"version": FORMAT_VERSION, **fields})
    for group, tenants in vocabulary.groups().items():
        yield json.dumps({"version": FORMAT_VERSION, "group": group, "tenants": tenants})


def import_file(vocabulary: Vocabulary, path: str | Path) -> list[str]:
    """Apply every line or none, and return the IDs of the chunks."""
    published = []
    with open_text(path) as lines, vocabulary.transaction():
        for number, line in enumerate(lines, 1):
            if line.strip():
                try:
                    published += _apply(vocabulary, json.loads(line))
                except (ValueError, RecursionError) as error:
                    raise DedupError(f"{path}, line {number}: {error}") from error
    return published


def _apply(vocabulary: Vocabulary, entry: Any) -> list[str]:
    if not isinstance(entry, dict) or entry.get("version") != FORMAT_VERSION:
        raise DedupError(f'expected an object with "version": {FORMAT_VERSION}')
    if isinstance(entry.get("tenants"), list) and "group" in entry:
        for tenant in entry["tenants"]:
            vocabulary.add_member(entry["group"], tenant)
        return []
    if "text" not in entry:
        raise DedupError('expected "text", or "group" and "tenants"')
    details = {"scope": entry.get("scope", PUBLIC), "opening": entry.get("opening") is True}
    return [vocabulary.publish(entry["text"], entry.get("name"), template=entry.get("template"), **details)]
