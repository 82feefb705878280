"""A nominee as the operator is shown it, by the routes, the command line and the admin page alike."""

import difflib
import time
from contextlib import suppress
from functools import cached_property

from pydantic import BaseModel, Field

from dedup import DedupError, Vocabulary
from dedup.identity import PUBLIC
from dedup.outline import Outline
from dedup.vocabulary import Chunk, ChunkTable
from service.nominations.table import Nominee, NomineeStatus, NomineeTable, SensitiveText


class Nomination(BaseModel):
    """An opening that was found in traffic. Only a pending or a retired one has its text here."""

    id: str
    status: NomineeStatus
    name: str | None
    found_at: float
    changed_at: float
    tenants: int | None = Field(description="How many have sent it. They are counted while it is pending.")
    tokens: int
    saved_tokens: int = Field(description="For each new tenant's arranged request, beyond what was published before.")
    unarranged_tokens: int = Field(description="How many of its tokens a request starts with if it is not arranged.")
    sensitive: list[SensitiveText]
    follows: str | None = Field(description="The published opening that is most like it.")
    difference: str | None = Field(description="From that opening, as a unified diff.")
    text: str | None


class Review:
    """One reading of the nominees in a vocabulary. Its calls block."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._table, self._chunks = NomineeTable(vocabulary.database), ChunkTable(vocabulary.database)

    def listed(self, status: str) -> list[Nomination]:
        """Those of a status, or "all": the pending ones first, by what they would save, and then the latest."""
        now = time.time()
        nominees = [each for each in self._table.all().values() if each.is_visible(now)]
        nominees.sort(key=lambda each: (-each.tenants(now) * each.record.gained_tokens, -each.record.changed_at))
        return [self.describe(nominee) for nominee in nominees if status in ("all", nominee.status)]

    def describe(self, nominee: Nominee) -> Nomination:
        record, is_pending = nominee.record, nominee.status == "pending"
        stored = self._table.text(nominee.id) if nominee.status in ("pending", "retired") else None
        named = stored or self._chunks.get(nominee.id)
        outline = stored.outline if stored and is_pending else None
        followed = self._most_alike(Outline.from_json(outline)) if outline else None
        return Nomination(
            id=nominee.id,
            status=nominee.status,
            name=named.name if named else None,
            tenants=nominee.tenants(time.time()) if is_pending else None,
            saved_tokens=record.gained_tokens,
            sensitive=stored.sensitive if stored else [],
            follows=followed.id if followed else None,
            difference=_difference(followed, stored.text) if followed and stored else None,
            text=stored.text if stored else None,
            **record.model_dump(include={"found_at", "changed_at", "tokens", "unarranged_tokens"}),
        )

    def _most_alike(self, outline: Outline) -> Chunk | None:
        """The public opening that has the most of its lines and tools, and at least half."""
        own = _parts(outline)
        counts = {id_: (len(own & parts), -len(parts)) for id_, parts in self._published.items()}
        best = max(counts, key=counts.__getitem__, default=None)
        return self._chunks.get(best) if best and 2 * counts[best][0] >= len(own) else None

    @cached_property
    def _published(self) -> dict[str, set[str]]:
        parts = {}
        for id_, outline in self._chunks.outlines(PUBLIC):
            with suppress(DedupError):  # A later release's outline.
                parts[id_] = _parts(Outline.from_json(outline))
        return parts


def _parts(outline: Outline) -> set[str]:
    return {*filter(str.strip, outline.lines), *outline.tools}


def _difference(followed: Chunk, text: str) -> str:
    lines = difflib.unified_diff(
        followed.text.split("\n"), text.split("\n"), followed.id[:12], "nominee", n=1, lineterm=""
    )
    return "\n".join(lines)
