"""Finds the families among tenants' system prompts and tools: an agent at a version, and what is fixed in it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import count, groupby
from typing import NamedTuple

from dedup.arranging.units import ends_list, units
from dedup.outline import END, MAX_LINES, Outline, pointer, tool_fingerprint
from dedup.requests.chat import Json, content_of

MAX_VARIANTS = 2000  # Those with the most tenants are compared.
LEAST_CHARACTERS = 256  # That a family's prompts have in common.
_COMPARED_PROMPTS = 12  # Of a family, line by line.
_POINTER = "\n\n"  # No line can equal it.
# A line that all tenants share today, and none tomorrow.
_DATE = re.compile(
    r"\b\d{4}[-/]\d\d[-/]\d\d|\b\d\d?[/.]\d\d?[/.]\d{4}\b|\b\d\d?(?:st|nd|rd|th)?,?(?: [A-Z]\w+,?)? 20\d\d\b"
)
_PRESENT = re.compile(r"\b(?:today|current|now|started|date ?:|time ?:)", re.IGNORECASE)

Items = frozenset[str]  # Lines, and tools' fingerprints.


class SystemPrompt(NamedTuple):
    """The leading system messages and the tools of a request, in chat form."""

    tenant: str
    messages: Sequence[Json]
    tools: Sequence[Json]


@dataclass(frozen=True)
class Family:
    """What is fixed in some samples, as the messages and tools of an opening. `members` are the samples' numbers."""

    messages: list[Json]
    tools: list[Json]
    members: list[int]
    places: list[str]  # Where the members differ, each named by the fixed line that introduces it.


def find_families(samples: Sequence[SystemPrompt], min_tenants: int) -> list[Family]:
    """The families that at least `min_tenants` tenants send. Each line and tool of one is in all of its members."""
    sizes: dict[str, int] = {}
    items = [_items(sample, sizes) for sample in samples]
    senders: defaultdict[str, set[str]] = defaultdict(set)
    for sample, own in zip(samples, items, strict=True):
        for item in own:
            senders[item].add(sample.tenant)
    variants: defaultdict[Items, list[int]] = defaultdict(list)
    for number, own in enumerate(items):
        variants[frozenset(item for item in own if len(senders[item]) >= min_tenants)].append(number)
    tenants = {variant: {samples[number].tenant for number in numbers} for variant, numbers in variants.items()}
    families = []
    for group, common, relatives in _Grouping(tenants, sizes, min_tenants).groups():
        members = sorted(number for variant in group for number in variants[variant])
        # A tool that some relatives lack goes last, so that they still share the others.
        absences = Counter(item for variant in relatives for item in common - variant)
        families.append(_family(samples, members, common, absences, sum(map(sizes.__getitem__, common))))
    return [family for family in families if family.messages or family.tools]


class _Grouping:
    """Groups variants, which are the sets of shareable items that samples have. A group starts from its commonest."""

    def __init__(self, tenants: dict[Items, set[str]], sizes: dict[str, int], min_tenants: int) -> None:
        self._tenants, self._sizes, self._min_tenants = tenants, sizes, min_tenants
        large = [variant for variant in tenants if self._size(variant) >= LEAST_CHARACTERS]
        self._variants = sorted(large, key=lambda variant: -len(tenants[variant]))[:MAX_VARIANTS]
        self._totals = list(map(self._size, self._variants))
        self._holders: defaultdict[str, list[int]] = defaultdict(list)
        for number, variant in enumerate(self._variants):
            for item in variant:
                self._holders[item].append(number)

    def groups(self) -> Iterator[tuple[list[Items], Items, list[Items]]]:
        """Each group, the items that it has in common, and all variants that are like it."""
        taken: set[Items] = set()
        for number, seed in enumerate(self._variants):
            if seed not in taken:
                relatives = self._relatives(number)
                group, common = self._grow(seed, [other for other in relatives if other not in taken])
                if group:
                    taken.update(group)
                    yield group, common, relatives

    def _relatives(self, seed: int) -> list[Items]:
        """The other variants that have half of a variant's text or more, closest first."""
        shared: Counter[int] = Counter()
        for item in self._variants[seed]:
            shared.update(dict.fromkeys(self._holders[item], self._sizes[item]))
        close = [number for number, size in shared.items() if number != seed and 2 * size >= self._totals[seed]]
        return [self._variants[n] for n in sorted(close, key=lambda n: (self._totals[n] - 2 * shared[n], n))]

    def _grow(self, seed: Items, relatives: list[Items]) -> tuple[list[Items], Items]:
        """Add relatives until there are enough tenants, and then those that cost the group, and themselves, little."""
        group, common, tenants = [seed], seed, set(self._tenants[seed])
        full = self._size(seed)
        for other in relatives:
            both = common & other
            if len(tenants) < self._min_tenants:
                full = self._size(both)
            elif max(full, self._size(other)) - self._size(both) > max(1000, full // 50):
                continue
            group.append(other)
            common, tenants = both, tenants | self._tenants[other]
        is_enough = len(tenants) >= self._min_tenants and self._size(common) >= LEAST_CHARACTERS
        return group if is_enough else [], common

    def _size(self, items: Iterable[str]) -> int:
        return sum(map(self._sizes.__getitem__, items))


def _items(sample: SystemPrompt, sizes: dict[str, int]) -> Items:
    lines = Outline.of(sample.messages, None).lines
    if len(lines) > MAX_LINES:
        return frozenset()
    own = {line: len(line) for line in lines if line.strip() and not (_DATE.search(line) and _PRESENT.search(line))}
    own |= {_tool_item(tool): tool_fingerprint(tool).characters for tool in sample.tools}
    sizes |= own
    return frozenset(own)


def _tool_item(tool: Json) -> str:
    return END + tool_fingerprint(tool).digest


class _Line(NamedTuple):
    """A line that stays, with the numbers of its message and of its text in that."""

    message: int
    part: int
    text: str


def _family(
    samples: Sequence[SystemPrompt], members: list[int], common: Items, absences: Counter[str], size: int
) -> Family:
    by_tenant = {samples[number].tenant: samples[number] for number in reversed(members)}
    first, *others = list(by_tenant.values())[::-1][:_COMPARED_PROMPTS]
    max_fixed, places = min(max(size // 25, 300), 1500), list[str]()
    staying = list(_staying(first, common, max_fixed, places))
    for other in others:
        staying = _agreed(staying, [line.text for line in _staying(other, common, max_fixed, places)])
    tools = {item: tool for tool in first.tools if (item := _tool_item(tool)) in common}
    ordered = [tools[item] for item in sorted(tools, key=absences.__getitem__)]
    return Family(_messages(staying), ordered, members, list(dict.fromkeys(places)))


def _agreed(ours: list[_Line], theirs: list[str]) -> list[_Line]:
    """The lines that both have. A pointer that only one has stays too, unless its list already has one."""
    if (texts := [line.text for line in ours]) == theirs:
        return ours
    agreed, has_pointer = list[_Line](), False
    for change, start, stop, their_start, their_stop in SequenceMatcher(None, texts, theirs).get_opcodes():
        if change == "equal":
            for line in ours[start:stop]:
                has_pointer = line.text == _POINTER or (has_pointer and not ends_list(line.text))
                agreed.append(line)
        elif agreed and not has_pointer:
            differing = {*texts[start:stop], *theirs[their_start:their_stop]}
            if has_pointer := differing - {"", "\r"} == {_POINTER}:
                agreed.append(agreed[-1]._replace(text=_POINTER))
    return agreed


def _staying(sample: SystemPrompt, common: Items, max_fixed: int, places: list[str]) -> Iterator[_Line]:
    """A sample's lines without the units that vary, whose names are added to `places`."""
    for number, message in enumerate(sample.messages):
        for part, text in enumerate(Outline.of([message], None).system):
            lines, done, kept = text.split("\n"), 0, list[str]()
            varies = [bool(line.strip()) and line not in common for line in lines]
            for unit in units(lines, varies, max_fixed):
                kept += lines[done : unit.lines.start] + [_POINTER] * unit.needs_pointer
                done = unit.lines.stop
                names = [lines[unit.lines.start], *reversed(kept[-4:])]
                places.append(next((name.strip() for name in names if name in common), "the start"))
            yield from (_Line(number, part, line) for line in (*kept, *lines[done:], END))


def _messages(lines: list[_Line]) -> list[Json]:
    messages, numbers = [], count(1)
    for _, of_message in groupby(lines, lambda line: line.message):
        texts = []
        for _, of_part in groupby(of_message, lambda line: line.part):
            own = [line.text for line in of_part if line.text != END]
            if any(map(str.strip, own)):  # Pointers are blank here, so a text of nothing else goes too.
                texts.append("\n".join(pointer(next(numbers)) if line == _POINTER else line for line in own))
        if texts:
            messages.append({"role": "system", "content": content_of(texts)})
    return messages
