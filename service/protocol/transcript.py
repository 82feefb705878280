"""A reply while it is generated, in a form that is the same for every API, and the interface that writes it out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from pydantic import BaseModel, Field

from dedup.requests.options import MissReason, Reuse
from service.protocol.parsing.pieces import Piece, Reasoning, ToolCall
from service.protocol.parsing.reply import ReplyParser, ReplySyntax
from service.protocol.request import GenerationRequest, Json


class TokenUsage(Protocol):
    """A prompt's token counts, from the embedded engine or from a backend."""

    @property
    def prompt_tokens(self) -> int: ...
    @property
    def cached_tokens(self) -> int: ...
    @property
    def moved_tokens(self) -> int: ...
    @property
    def computed_tokens(self) -> int: ...


class ArrangingReport(BaseModel):
    """How much of the prompt was moved behind its shared text."""

    moved_lines: int
    moved_characters: int
    reordered_tools: bool


class ReuseReport(BaseModel):
    """How much of the prompt was reused, and how."""

    reuse: Reuse
    moved_tokens: int = Field(description="The part of the cached tokens that is approximate.")
    computed_tokens: int = Field(description="Prompt tokens put through the model.")
    miss_reason: MissReason | None = Field(description="Why the cache hit ended where it did.")
    replayed: bool = Field(description="The reply came from the reply cache.")
    estimated_kl: float | None = Field(
        None, description="From a full prefill, per token. Absent unless reuse is blend."
    )
    ignored: list[str] = Field([], description="The request's fields and tools that had no effect. Absent if none.")
    arranged: ArrangingReport | None = Field(None, description="Absent unless arranging is on.")


class ReplyBody(BaseModel):
    """The API's own reply, with this field added."""

    dedup: ReuseReport


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    """A token with its log-probability, and the likeliest alternatives to it."""

    token: str
    logprob: float
    alternatives: tuple["TokenLogprob", ...] = ()


@dataclass(frozen=True, slots=True)
class TextDelta:
    """The text that one token adds to a choice, with its log-probability if the request asks for that."""

    text: str
    logprob: TokenLogprob | None = None


@dataclass(frozen=True)
class Finish:
    """Why a choice ended, and its token counts."""

    finish_reason: Literal["stop", "length"]
    stop_string: str | None
    generated_tokens: int
    usage: TokenUsage
    miss_reason: MissReason | None
    replayed: bool = False  # It came from the reply cache.
    estimated_kl: float | None = None  # Under blend.


@dataclass
class Choice:
    """One of a request's replies, as far as it has come."""

    index: int
    prompt_tokens: int
    parser: ReplyParser
    pieces: list[Piece] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    finish: Finish | None = None

    @property
    def text(self) -> str:
        return "".join(piece for piece in self.pieces if isinstance(piece, str))

    @property
    def reasoning(self) -> str:
        return "".join(piece.text for piece in self.pieces if isinstance(piece, Reasoning))

    @property
    def calls(self) -> list[ToolCall]:
        return [piece for piece in self.pieces if isinstance(piece, ToolCall)]


@dataclass(frozen=True)
class ChoiceUpdate:
    """What has just been added to a choice."""

    choice: Choice
    pieces: list[Piece]
    logprobs: list[TokenLogprob]


@dataclass(frozen=True)
class Totals:
    """A request's usage over all its choices. As in both APIs, a prompt counts once, however many choices it has."""

    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    reuse_report: Json
    reasoning_tokens: int = 0  # The part of the generated tokens that is thinking.


class Transcript:
    """All of a request's choices, which grow as tokens arrive.

    Without `parsers`, one for each choice, nothing is known of the model or of how the prompt ends.
    """

    def __init__(
        self, request: GenerationRequest, reuse: str, prompt_tokens: list[int], parsers: Sequence[ReplyParser] = ()
    ) -> None:
        parsers = parsers or [ReplyParser(request, ReplySyntax()) for _ in prompt_tokens]
        self.choices = [Choice(index, count, parsers[index]) for index, count in enumerate(prompt_tokens)]
        self._reuse, self._request = reuse, request

    @property
    def complete(self) -> bool:
        return all(choice.finish for choice in self.choices)

    def add(self, index: int, event: TextDelta | Reasoning | Finish) -> ChoiceUpdate:
        choice = self.choices[index]
        if isinstance(event, Finish):
            choice.finish = event
            update = ChoiceUpdate(choice, choice.parser.finish(is_cut_off=event.finish_reason == "length"), [])
        elif isinstance(event, Reasoning):  # A backend has told it from the text already.
            update = ChoiceUpdate(choice, [event], [])
        else:
            update = ChoiceUpdate(choice, choice.parser.feed(event.text), [event.logprob] if event.logprob else [])
        choice.pieces += update.pieces
        choice.logprobs += update.logprobs
        return update

    def totals(self) -> Totals:
        """The request's usage, once the transcript is complete."""
        finishes = [choice.finish for choice in self.choices if choice.finish]
        firsts = finishes[:: self._request.choices_per_prompt]
        report = {
            "reuse": self._reuse,
            "moved_tokens": sum(finish.usage.moved_tokens for finish in firsts),
            "computed_tokens": sum(finish.usage.computed_tokens for finish in finishes),
            "miss_reason": next((finish.miss_reason for finish in firsts if finish.miss_reason), None),
            "replayed": all(finish.replayed for finish in finishes),
            "estimated_kl": max((f.estimated_kl for f in finishes if f.estimated_kl is not None), default=None),
            "ignored": self._request.ignored,
            "arranged": self._request.arranged,
        }
        prompt = sum(finish.usage.prompt_tokens for finish in firsts)
        cached = sum(finish.usage.cached_tokens for finish in firsts)
        generated = sum(finish.generated_tokens for finish in finishes)
        written = ReuseReport.model_validate(report).model_dump(exclude_defaults=True)
        thinking = sum(choice.parser.thinking_deltas for choice in self.choices)
        return Totals(prompt, cached, generated, written, thinking)


class WireFormat(Protocol):
    """Writes one reply in one API's format, either whole or as server-sent events."""

    def whole(self, transcript: Transcript) -> Json: ...

    def events(self, update: ChoiceUpdate, transcript: Transcript) -> Iterator[bytes]: ...
