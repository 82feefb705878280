"""A request to generate, in a form that is the same for every API."""

from dataclasses import dataclass, field

from dedup.requests.chat import Json as Json
from dedup.requests.chat import ToolOrigin
from dedup.requests.options import Reuse

Prompt = str | list[int] | list[Json]


@dataclass(frozen=True)
class Tools:
    """The tools that a request offers, and its tool choice."""

    offered: list[Json] = field(default_factory=list)  # In the form that chat templates take, which is OpenAI's.
    required: bool = False
    only: tuple[str, ...] | None = None  # The names of those that may be called, if not all may.
    parallel: bool = True
    origins: dict[str, ToolOrigin] = field(default_factory=dict)

    def callable_schemas(self) -> dict[str, Json]:
        """The schema of the arguments of each tool that the reply may call."""
        functions = (tool["function"] for tool in self.offered)
        return {f["name"]: f.get("parameters") or {} for f in functions if self.only is None or f["name"] in self.only}

    def origin(self, name: str) -> ToolOrigin:
        return self.origins.get(name) or ToolOrigin(name)


@dataclass(frozen=True)
class GenerationRequest:
    """A parsed request of any API. Each prompt gets `choices_per_prompt` replies."""

    prompts: list[Prompt]
    sampling: Json  # Those fields of `SamplingParams` that the request sets. The rest are the model's to choose.
    tools: Tools = field(default_factory=Tools)
    reply_schema: Json | None = None
    reuse: Reuse | None = None
    tolerance: float | None = None
    choices_per_prompt: int = 1
    logprobs: bool = False
    stream: bool = False
    stream_usage: bool = False
    chat_template_kwargs: Json = field(default_factory=dict)
    ignored: tuple[str, ...] = ()  # The fields, and the providers' own tools, that have no effect.
    arranged: Json | None = None  # How much arranging has moved, if it is on.

    @property
    def is_conversation(self) -> bool:
        """Whether the prompt is messages, and not the text or tokens of a text completion."""
        return isinstance(prompt := self.prompts[0], list) and any(isinstance(first, dict) for first in prompt[:1])

    @property
    def is_constrained(self) -> bool:
        """Whether the whole reply must be JSON: a tool call, or a match of `reply_schema`."""
        return self.tools.required or self.reply_schema is not None

    @property
    def choice_count(self) -> int:
        return len(self.prompts) * self.choices_per_prompt
