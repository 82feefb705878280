"""What the workloads have in common."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dedup import ShortChunkWarning, Vocabulary

PROMPTS = 100


@dataclass(frozen=True)
class Case:
    tenant: str
    group: str  # Cases that are alike, and so are drawn together for an interval.
    prompt: list[int]
    recorded: Sequence[int] = ()  # Without a recorded reply, that of a full prefill is scored.
    answer: str | None = None  # Without one, a reply is right if it is that of a full prefill.
    turn: int = 0
    earlier: Sequence[int] = ()  # A prompt that the tenant sends first, which is neither scored nor counted.


@dataclass(frozen=True)
class Workload:
    cases: list[Case]
    vocabulary: Vocabulary
    task: str | None = None  # The name of `score`.
    score: Callable[[str, str], float] = lambda reply, answer: float(reply.strip() == answer.strip())
    stop: Sequence[str] = ()
    name: str = "cases"


@dataclass(frozen=True)
class Source:
    data: Path
    tokenizer: Any
    is_tuning: bool  # The repair rule was chosen on this split. Figures are reported from the other.

    def chat(self, user: str, reply_start: str = "") -> list[int]:
        messages = [{"role": "user", "content": user}]
        text = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return self.tokenizer.encode(text + reply_start, add_special_tokens=False)


def published(texts: Iterable[str]) -> Vocabulary:
    vocabulary = Vocabulary()
    with warnings.catch_warnings(action="ignore", category=ShortChunkWarning):
        vocabulary.publish_many(texts)
    return vocabulary


def starts_right(reply: str, answer: str) -> float:
    return float(reply.strip(' "`$').startswith(answer))
