"""What can keep a server from saving, and the remedy for each. The admin page and `dedup doctor` show them."""

from typing import Literal, Self

from pydantic import BaseModel

ProblemKind = Literal[
    "backend_down",
    "not_isolated",
    "no_tokenizer",
    "nothing_published",
    "no_connector",
    "warm_up_failed",
    "template_differs",
    "tokenizer_differs",
    "chunks_too_short",
    "chunks_no_room",
    "family_stopped_matching",
]

REMEDIES: dict[ProblemKind, str] = {
    "backend_down": "Start it, or correct its URL or backend_key. The gateway uses it once it answers and has "
    "been probed.",
    "not_isolated": "Start vLLM with --enable-prompt-tokens-details, or SGLang with --enable-cache-report. "
    "For an engine without salts, set the backend's trust_group.",
    "no_tokenizer": "Start the gateway with --tokenizer, and the model's name on the hub or its folder.",
    "nothing_published": "Approve a nominee, which takes tenants whose policy has nominate = true. Or import the "
    "candidates that `dedup analyze` finds in a log.",
    "no_connector": "Start vLLM with the connector in --kv-transfer-config, and give it this gateway's vocabulary or "
    "shared state, as docs/vllm.md shows.",
    "warm_up_failed": "See that replica's log. Its connector needs this gateway's vocabulary, tokenizer and template.",
    "template_differs": "Give the gateway's --tokenizer the chat template that vLLM uses, and publish the openings "
    "again.",
    "tokenizer_differs": "Give the gateway's --tokenizer the model and the revision that vLLM has loaded.",
    "chunks_too_short": "Remove them. For a hybrid model, whose blocks are large, set vLLM's --prefix-match-unit.",
    "chunks_no_room": "Remove unused chunks, raise the connector's pinned_share, or lower vLLM's --max-model-len.",
    "family_stopped_matching": "If the agent has a new version, approve its nominee or analyse a fresh log. If its "
    "users' own lines stand inside the opening, set arrange = true.",
}


class Problem(BaseModel):
    """Something that is wrong now. `message` goes on from `subject`, which is a replica, a model or a chunk."""

    kind: ProblemKind
    subject: str
    message: str
    remedy: str

    @classmethod
    def of(cls, kind: ProblemKind, subject: str, message: str) -> Self:
        return cls(kind=kind, subject=subject, message=message, remedy=REMEDIES[kind])
