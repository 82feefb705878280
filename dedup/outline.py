"""An opening's outline: the system prompt and tools that it was rendered from, by which requests are arranged."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import orjson
import xxhash

from dedup.errors import DedupError

FORMAT_VERSION = 1
MAX_LINES = 20_000  # Of a system prompt that is arranged.
SYSTEM_ROLES = ("system", "developer")
END = "\n"  # Follows the lines of each text. No line can equal it.


def lines_of(texts: Iterable[str]) -> list[str]:
    return [line for text in texts for line in (*text.split("\n"), END)]


def pointer(number: int) -> str:
    """The fixed line that stands where a piece was, if its heading stays behind."""
    return f"(See note {number} in the system notes.)"


def is_pointer(line: str) -> bool:
    number = line.removeprefix("(See note ").partition(" ")[0]
    return number.isdecimal() and len(number) < 10 and line == pointer(int(number))


class ToolFingerprint(NamedTuple):
    """What tells a tool from its other versions, and the length of its JSON."""

    digest: str
    characters: int


def tool_fingerprint(tool: Mapping[str, Any]) -> ToolFingerprint:
    """It need not resist forgery: a false match only changes the order of the sender's own tools."""
    function = inner if isinstance(inner := tool.get("function"), Mapping) else tool
    described = [function.get(key) or None for key in ("name", "description", "parameters", "input_schema")]
    try:
        written = orjson.dumps(described, default=str, option=orjson.OPT_SORT_KEYS | orjson.OPT_NON_STR_KEYS)
    except orjson.JSONEncodeError:  # An integer past 64 bits, or half a surrogate pair.
        written = ascii(described[:2]).encode()
    return ToolFingerprint(xxhash.xxh3_64_hexdigest(written), len(written))


@dataclass(frozen=True)
class Outline:
    """The texts of the leading system messages, and the tools' fingerprints, both in order."""

    system: tuple[str, ...]
    tools: tuple[str, ...]

    @classmethod
    def of(cls, messages: Sequence[Mapping[str, Any]], tools: Sequence[Mapping[str, Any]] | None) -> Self:
        texts: list[str] = []
        for message in messages:
            if message["role"] not in SYSTEM_ROLES:
                break
            content = message.get("content") or ""
            texts += [content] if isinstance(content, str) else [part["text"] for part in content]
        return cls(tuple(filter(None, texts)), tuple(tool_fingerprint(tool).digest for tool in tools or ()))

    @classmethod
    def of_opening(
        cls, messages: Sequence[Mapping[str, Any]], tools: Sequence[Mapping[str, Any]] | None
    ) -> Self | None:
        """None if the opening has turns: moved lines would stand before them, and end the shared prefix."""
        return cls.of(messages, tools) if all(message["role"] in SYSTEM_ROLES for message in messages) else None

    @classmethod
    def from_dict(cls, fields: Any) -> Self:
        if not isinstance(fields, dict) or fields.get("version") != FORMAT_VERSION:
            raise DedupError(f'an outline must be an object with "version": {FORMAT_VERSION}')
        lists = [fields.get("system"), fields.get("tools")]
        if not all(isinstance(items, list) and all(isinstance(item, str) for item in items) for items in lists):
            raise DedupError('an outline\'s "system" and "tools" must be lists of strings')
        return cls(tuple(fields["system"]), tuple(fields["tools"]))

    @classmethod
    def from_json(cls, text: str) -> Self:
        try:
            return cls.from_dict(orjson.loads(text))
        except orjson.JSONDecodeError as error:
            raise DedupError(f"an outline is not valid JSON: {error}") from None

    def to_dict(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, "system": list(self.system), "tools": list(self.tools)}

    def to_json(self) -> str:
        return orjson.dumps(self.to_dict()).decode()

    @cached_property
    def lines(self) -> list[str]:
        return lines_of(self.system)

    def starts(self) -> list[str]:
        """Its first line of text and its first tool. A request that has neither shares no prefix with it."""
        first_lines = (line for line in self.lines if line.strip() and line != pointer(1))
        return [*filter(None, [next(first_lines, None)]), *self.tools[:1]]

    def describes(self, opening: str) -> bool:
        """Whether an opening has all its lines, in order. If so, the outline keeps no text that is not published."""
        if not len(self.lines) + len(self.tools) > 0 or max(len(self.lines), len(self.tools)) > MAX_LINES:
            return False
        if len(self.tools) + sum(map(len, self.system)) > 2 * len(opening):
            return False
        position = 0
        for line in filter(None, map(str.strip, self.lines)):  # Templates trim white space.
            if (position := opening.find(line, position)) < 0:
                return False
            position += len(line)
        return all(len(digest) == 16 for digest in self.tools)
