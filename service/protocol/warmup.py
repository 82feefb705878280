"""What the gateway and the vLLM connector agree on about a warm-up: its prompt, and the receipt that answers it.

A warm-up is a request whose prompt is one published chunk or its start, sent so that the connector keeps its KV.
Both sides take the chunks of `ChunkTable.shared_publications`, in that order. A tenant's own chunks are left to vLLM's
salted cache, so nothing that a tenant does decides what is resident.
"""

from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

from pydantic import TypeAdapter, ValidationError

from dedup.tokens import MIN_RUN
from dedup.vocabulary import ChunkTable, Database, Publication

VERSION = 1
_FIELD = "token_dedup"
_MARGIN = 8  # Tokens. The end of a chunk may be tokenised otherwise when more text follows it.

WarmupOutcome = Literal["held", "full", "lost", "unpublished", "bypassed"]


def warmup_text(database: Database, chunk: Publication, header: str) -> str | None:
    """The chunk as it starts a prompt: behind the chat template's header, unless it is an opening. None if removed."""
    text = ChunkTable(database).text(chunk.id)
    return text if text is None or chunk.opening else header + text


def warmup_lengths(tokens: int, checkpoint_tokens: int) -> list[int]:
    """The prefixes of a chunk that are sent as warm-ups, shortest first. Each goes on from the last one's blocks.

    vLLM keeps a sliding window or a recurrent state only where a prompt ends, so each warm-up leaves one checkpoint.
    A cache that needs none has `checkpoint_tokens` 0.
    """
    if not checkpoint_tokens or tokens - _MARGIN < MIN_RUN:
        return [tokens]
    return [*range(checkpoint_tokens + _MARGIN, tokens - _MARGIN, checkpoint_tokens), tokens - _MARGIN, tokens]


@dataclass(frozen=True)
class WarmupReceipt:
    """The connector's answer to a warm-up, in the reply's `kv_transfer_params`. No other request gets one.

    The connector has `held` all the prompt's whole blocks, or its memory is `full`, or they were `lost` before it could
    pin them, or the prompt is `unpublished` in its vocabulary, or it has `bypassed` the request for a `reason`.
    """

    epoch: str  # Changes when the replica loses blocks that it should have, as in a restart.
    outcome: WarmupOutcome
    held_tokens: int = 0
    built_tokens: int = 0  # The held tokens that were computed for this request.
    shares: bool = False  # Whether the replica exchanges public blocks with others, through the remote store.
    checkpoint_tokens: int = 0  # For `warmup_lengths`.
    pinned_blocks: int = 0  # In the whole replica, as are the next two.
    budget_blocks: int = 0
    host_blocks: int = 0
    reason: str | None = None
    token_bytes: int = 0  # The KV that each further token of a prompt takes on one device.

    def to_params(self) -> dict[str, Any]:
        return {_FIELD: {"version": VERSION, **asdict(self)}}

    @classmethod
    def from_params(cls, params: object) -> Self | None:
        """The receipt in a reply's `kv_transfer_params`, or None unless it is valid and of this version."""
        fields = params.get(_FIELD) if isinstance(params, dict) else None
        if not isinstance(fields, dict) or fields.get("version") != VERSION:
            return None
        try:
            return TypeAdapter(cls).validate_python(fields)
        except ValidationError:
            return None
