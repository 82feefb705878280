"""Finds the system prompt, the tools and the first user message in each API's body, and rewrites them.

The body is never changed. What is rewritten is a copy, which shares all that stays the same.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dedup.arranging.alignment import ToolEntry
from dedup.outline import SYSTEM_ROLES, tool_fingerprint
from dedup.requests.builder import without_billing_header
from dedup.requests.chat import Json
from dedup.requests.reader import Api, read_chat

NOTES_START, NOTES_END = "<system_notes>\n", "\n</system_notes>"

_TEXT_TYPES = ("text", "input_text")
_PREAMBLE_OPTIONS = (
    *("model", "tool_choice", "chat_template_kwargs"),
    *("reasoning", "reasoning_effort", "thinking", "output_config"),
)


class _BodyFormat(NamedTuple):
    """How an API names the list of turns, the system prompt beside it, and a text part."""

    turns: str
    system: str | None
    text_type: str


FORMATS = {
    "chat": _BodyFormat("messages", None, "text"),
    "messages": _BodyFormat("messages", "system", "text"),
    "responses": _BodyFormat("input", "instructions", "input_text"),
}


class _Text(NamedTuple):
    """One text of the system prompt. `turn` is None outside the turns, and `part` is None for a plain string."""

    turn: int | None
    part: int | None
    billing_header: str  # It stays where it is, since the model never sees it.
    text: str
    cache_control: Any


class EditableBody:
    """A request's body, seen as the texts of its leading system messages and the entries of its lists of tools."""

    def __init__(self, body: Json, api: Api) -> None:
        self._body, self._api, self._format = body, api, FORMATS[api]
        turns = body.get(self._format.turns)
        if isinstance(turns, str) and api == "responses":
            turns = [{"role": "user", "content": turns}]
        self._turns: list[Any] = turns if isinstance(turns, list) else []
        self._lead = next((n for n, turn in enumerate(self._turns) if not _is_leading(turn)), len(self._turns))
        self._texts = list(self._find_texts())
        self._tool_lists = list(self._find_tool_lists())

    @property
    def texts(self) -> list[str]:
        return [found.text for found in self._texts]

    @property
    def tools(self) -> list[ToolEntry]:
        return [self._entry(tool) for _, tools in self._tool_lists for tool in tools]

    @property
    def tool_lists(self) -> list[list[Any]]:
        return [tools for _, tools in self._tool_lists]

    @property
    def has_turns(self) -> bool:
        return bool(self._turns)

    @property
    def is_arranged(self) -> bool:
        user = self._first_user()
        return user is not None and next(_texts_of(user["content"]), (None, ""))[1].startswith(NOTES_START)

    def preamble_options(self) -> Json:
        return {name: self._body[name] for name in _PREAMBLE_OPTIONS if name in self._body}

    def preamble(self) -> Json:
        """A body with only what decides the start of the prompt, and one fixed turn in place of the conversation."""
        own = {name: self._body[name] for name in ("tools", self._format.system) if name and name in self._body}
        turns = [*self._turns[: self._lead], {"role": "user", "content": "."}]
        return self.preamble_options() | own | {self._format.turns: turns}

    def rewritten(self, texts: Sequence[str | None], notes: str, first_tools: Sequence[int]) -> Json:
        """A body with new `texts`, of which None is one that has moved whole, and with `notes` behind them."""
        body, turns = dict(self._body), list(self._turns)
        changed = [(old, new) for old, new in zip(self._texts, texts, strict=True) if new != old.text]
        markers: Json = {}  # Such as `cache_control`, from the parts that have moved whole.
        for turn in dict.fromkeys(old.turn for old, _ in changed):
            owner, key = (body, str(self._format.system)) if turn is None else (dict(turns[turn]), "content")
            owner[key] = _with_texts(owner[key], [(old, new) for old, new in changed if old.turn == turn], markers)
            if turn is not None:
                turns[turn] = owner if owner[key] is not None else _GONE
            elif owner[key] is None:
                del owner[key]
        if markers.get("cache_control"):  # Anthropic refuses a marker that outlives one before it.
            markers["cache_control"] = [old.cache_control for old in self._texts if old.cache_control][-1]
        if first_tools:
            self._reorder_tools(body, turns, first_tools)
        if notes:
            self._insert(turns, NOTES_START + notes + NOTES_END, markers)
        turns = [turn for turn in turns if turn is not _GONE]
        if isinstance(body[self._format.turns], list):
            body[self._format.turns] = turns
        else:
            body[self._format.turns] = turns[0]["content"] if len(turns) == 1 else turns
        return body

    def _find_texts(self) -> Iterator[_Text]:
        contents = [(None, self._body.get(self._format.system))] if self._format.system else []
        leading = enumerate(self._turns[: self._lead])
        content: Any
        for turn, content in (*contents, *((number, turn.get("content")) for number, turn in leading)):
            for part, whole in _texts_of(content):
                if text := without_billing_header(whole):
                    marker = None if part is None else content[part].get("cache_control")
                    yield _Text(turn, part, whole.removesuffix(text), text, marker)

    def _find_tool_lists(self) -> Iterator[tuple[int | None, list[Any]]]:
        owners = [(None, self._body), *enumerate(self._turns[: self._lead] if self._api == "responses" else ())]
        return ((turn, owner["tools"]) for turn, owner in owners if isinstance(owner.get("tools"), list))

    def _entry(self, tool: Any) -> ToolEntry:
        measured = [tool_fingerprint(read) for read in read_chat({"tools": [tool]}, self._api).tools]
        return ToolEntry(tuple(found.digest for found in measured), sum(found.characters for found in measured))

    def _reorder_tools(self, body: Json, turns: list[Any], first_tools: Sequence[int]) -> None:
        """Each list is sorted by itself, so no tool leaves the place where it was declared."""
        ranks, start = {entry: rank for rank, entry in enumerate(first_tools)}, 0
        for turn, tools in self._tool_lists:
            order = sorted(range(start, start + len(tools)), key=lambda entry: ranks.get(entry, len(ranks)))
            ordered = [tools[entry - start] for entry in order]
            if turn is None:
                body["tools"] = ordered
            else:
                turns[turn] = self._turns[turn] | {"tools": ordered}
            start += len(tools)

    def _insert(self, turns: list[Any], notes: str, markers: Json) -> None:
        part = {"type": self._format.text_type, "text": notes, **markers}
        if (user := self._first_user()) is None:
            turns.insert(self._lead, {"role": "user", "content": [part] if markers else notes})
        elif isinstance(content := user["content"], list):
            turns[self._lead] = user | {"content": [part, *content]}
        elif markers:
            turns[self._lead] = user | {"content": [part, {"type": self._format.text_type, "text": content}]}
        else:
            turns[self._lead] = user | {"content": f"{notes}\n\n{content}"}

    def _first_user(self) -> Json | None:
        """The turn behind the system prompt, if it is a user's."""
        turn = self._turns[self._lead] if self._lead < len(self._turns) else None
        is_user = isinstance(turn, dict) and turn.get("role") == "user" and isinstance(turn.get("content"), str | list)
        return turn if is_user else None


_GONE = object()


def _is_leading(turn: Any) -> bool:
    return isinstance(turn, dict) and (turn.get("role") in SYSTEM_ROLES or turn.get("type") == "additional_tools")


def _texts_of(content: Any) -> Iterator[tuple[int | None, str]]:
    if isinstance(content, str):
        yield None, content
    for number, part in enumerate(content if isinstance(content, list) else ()):
        if isinstance(part, dict) and part.get("type") in _TEXT_TYPES and isinstance(part.get("text"), str):
            yield number, part["text"]


def _with_texts(content: Any, changes: list[tuple[_Text, str | None]], markers: Json) -> Any:
    """One message's content with some texts replaced, or None if nothing is left of it."""
    texts = {old.part: old.billing_header + (new or "") for old, new in changes}
    if isinstance(content, str):
        return texts[None] or None
    parts = []
    for number, part in enumerate(content):
        if number not in texts:
            parts.append(part)
        elif texts[number]:
            parts.append(part | {"text": texts[number]})
        else:
            markers |= {key: value for key, value in part.items() if key not in ("type", "text")}
    return parts or None
