"""The keyword arguments of a request."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from dedup.requests.options import Reuse, SamplingParams
from dedup.text.messages import TemplateKwargs, Tool


class PromptOptions(TypedDict, total=False):
    """The keyword arguments that say how a prompt is prefilled and cached."""

    tools: Sequence[Tool] | None
    chat_template_kwargs: TemplateKwargs | None
    reuse: Reuse
    tolerance: float | None
    salt: str | None
    keep: bool
    profile: bool


class ReplyOptions(PromptOptions, total=False):
    """Those of `PromptOptions`, and those that say how a reply is generated."""

    max_tokens: int | None
    min_tokens: int
    truncate_reply: bool
    temperature: float
    top_p: float
    top_k: int | None
    min_p: float
    seed: int | None
    stop: str | Sequence[str] | None
    top_logprobs: int
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: Mapping[int, float] | None
    ignore_eos: bool
    json_schema: Mapping[str, Any] | None
    keep_special: Collection[str]


@dataclass(frozen=True, kw_only=True)
class RequestOptions(SamplingParams):
    """`ReplyOptions` with their defaults."""

    tools: Sequence[Tool] | None = None
    chat_template_kwargs: TemplateKwargs | None = None
    reuse: Reuse = "exact"
    tolerance: float | None = None
    salt: str | None = None
    keep: bool = True
    profile: bool = False
    truncate_reply: bool = False
    json_schema: Mapping[str, Any] | None = None
    keep_special: Collection[str] = ()
