"""The keyword arguments of a request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from dedup.text.messages import Tool

Reuse = Literal["off", "exact", "blend"]


class PromptOptions(TypedDict, total=False):
    tools: Sequence[Tool] | None
    reuse: Reuse
    salt: str | None
    keep: bool
    profile: bool


class ReplyOptions(PromptOptions, total=False):
    max_tokens: int | None
    truncate_reply: bool
    temperature: float
    top_p: float
    top_k: int | None
    seed: int | None
    stop: str | Sequence[str] | None
    top_logprobs: int
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | None
    ignore_eos: bool
    json_schema: Mapping[str, Any] | None


@dataclass(frozen=True)
class Options:
    """`ReplyOptions` with their defaults."""

    tools: Sequence[Tool] | None = None
    reuse: Reuse = "exact"
    salt: str | None = None
    keep: bool = True
    profile: bool = False
    max_tokens: int | None = None
    truncate_reply: bool = False
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    top_logprobs: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    ignore_eos: bool = False
    json_schema: Mapping[str, Any] | None = None
