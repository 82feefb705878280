"""The requests that are sent. No two are the same: each ends with a question of its own."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import orjson

from benchmarks.common import read_rows
from benchmarks.gateway.replies import CHAT, MESSAGES, RESPONSES
from benchmarks.plan_route import NUMBER, workloads
from dedup import Planner, Vocabulary
from service.protocol.request import Json

MODEL, AGENTS_MODEL = "instant", "instant-for-agents"
_QUESTION = {"role": "user", "content": f"Ticket {NUMBER.decode()}: may we ship this?"}


@dataclass(frozen=True)
class Case:
    """A body for one route. It is sent `share` times as often as the others."""

    name: str
    path: str
    body: Json
    share: float = 1

    @property
    def template(self) -> bytes:
        return orjson.dumps(self.body)

    def not_streamed(self) -> Self:
        body = {name: value for name, value in self.body.items() if name not in ("stream", "stream_options")}
        return replace(self, name=f"{self.name}, not streamed", body=body)


def questions() -> list[Case]:
    """The smallest request of each API, streamed."""
    asked = {"model": MODEL, "stream": True}
    return [
        Case("a question, chat", CHAT, asked | {"messages": [_QUESTION]}),
        Case("a question, messages", MESSAGES, asked | {"messages": [_QUESTION], "max_tokens": 256}),
        Case("a question, responses", RESPONSES, asked | {"input": [_QUESTION]}),
    ]


def longer_chats(vocabulary: Vocabulary, planner: Planner) -> Iterator[Case]:
    """Chats with a published opening, and with a published document."""
    for name, body in list(workloads(vocabulary, planner).items())[1:]:
        yield Case(name, CHAT, body | {"model": MODEL, "stream": True})


def agents(captures: Path) -> Iterator[Case]:
    """Each agent's second turn, whose first the tenant has sent before. Then the largest again, as if it were new."""
    cases = {}
    for row in read_rows(captures):
        field, body = "input" if row["path"] == RESPONSES else "messages", row["body"]
        turns = [*body[field], {"role": "assistant", "content": "Done."}, _QUESTION]
        name = f"{row['agent']}, {row['path'].split('/')[2]}"
        cases.setdefault(name, Case(name, row["path"], body | {"model": AGENTS_MODEL, field: turns}, 0.5))
    yield from sorted(cases.values(), key=lambda case: len(case.template))
    largest = max(cases.values(), key=lambda case: len(case.template))
    yield largest.not_streamed()
    yield Case(f"{largest.name}, first turn", largest.path, largest.body | {"cache_salt": NUMBER.decode()}, 0.1)
