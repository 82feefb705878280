"""Mines a log for candidate chunks, and describes each so that an operator can decide on it."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

import numpy as np

from dedup.corpus.mining.arranged import MinedFamily
from dedup.corpus.mining.naming import first_words
from dedup.corpus.mining.proposals import Passage, propose
from dedup.corpus.mining.sensitive import excerpt, sensitive_spans
from dedup.corpus.mining.support import supported
from dedup.corpus.reading.cuts import cut_marker
from dedup.corpus.scenarios import Scenario
from dedup.corpus.work.runners import Runner
from dedup.corpus.work.workspace import Workspace
from dedup.hashing import prefix_keys
from dedup.identity import PUBLIC, chunk_id
from dedup.tokens import MIN_RUN, TokenRun
from dedup.vocabulary import MAX_CHUNK_CHARACTERS
from dedup.vocabulary.licences import is_standard_name

SYSTEM, UNKNOWN = "system", "unknown"
_ROLE_REASONS = {
    "user": "from a user's turn",
    "tool": "from a tool's result",
    "assistant": "from a model's reply",
    SYSTEM: "from a system message within a conversation",
}
_CUT = "holds a marker of cut text, so it may not be what was sent"
_TEMPLATE_CHARACTERS = 40  # An overlap this short with a neighbouring message is only the template's markers.
_AS_WELL = 0.95  # A licence's copies differ a little in their white space and names.


@dataclass
class Candidate:
    """A text that enough tenants sent, nominated for publishing."""

    id: str
    name: str
    text: str
    opening: bool
    role: str
    tenants: int  # That sent it whole.
    first_seen: str | None
    tokens: int
    stored_tokens: int  # Fewer than `tokens` for an opening that starts as another does.
    saved_tokens: int
    withheld: str | None  # Why an import leaves it out until it is approved.
    status: str = "new"
    supersedes: list[str] = field(default_factory=list)
    held_for: list[dict[str, str]] = field(default_factory=list)  # Each `reason`, with the text that caused it.
    family: str | None = None  # The name of the family whose arranged opening this is.
    outline: str | None = None  # As JSON.


def mine(runner: Runner, early: bool, budget: int | None, families: Sequence[MinedFamily]) -> list[Candidate]:
    """The candidates of the log, or if `early` of its earlier half, within `budget` stored tokens.

    The families' openings come first. Then come those that save the most for each stored token.
    """
    space, chosen = runner.space, _WithinBudget(budget)
    arranged = [
        passage.tokens
        for passage, candidate in _arranged(space, families)
        if chosen.add(passage, candidate) and not candidate.withheld
    ]
    passages = propose(space, early, arranged)
    runs = supported(
        runner, [passage for passage in passages if not passage.opening], space.log.split if early else len(space.log)
    )
    passages = [passage for passage in passages if passage.opening] + runs
    passages.sort(key=lambda passage: (-passage.saved / passage.stored, passage.request, passage.start))
    for passage in passages:
        if described := _describe(space, passage):
            chosen.add(passage, described)
    return list(chosen.candidates.values())


class _WithinBudget:
    def __init__(self, budget: int | None) -> None:
        self.candidates: dict[str, Candidate] = {}
        self._room = math.inf if budget is None else budget
        self._prefixes: set[int] = set()  # Openings that start alike share those slots.

    def add(self, passage: Passage, candidate: Candidate) -> bool:
        counts_slots = passage.opening and self._room < math.inf
        prefixes = set(prefix_keys(passage.tokens, 0).tolist()) if counts_slots else set()
        cost = len(passage.tokens) - len(prefixes & self._prefixes)
        if cost > self._room or candidate.id in self.candidates:
            return False
        self.candidates[candidate.id] = candidate
        self._prefixes |= prefixes
        self._room -= cost
        return True


def tell_names_apart(candidates: Sequence[Candidate]) -> None:
    """Commands find a chunk by its name."""
    counts = Counter(candidate.name for candidate in candidates)
    for candidate in candidates:
        if counts[candidate.name] > 1:
            candidate.name += f"-{candidate.id[:8]}"


def name_known_texts(space: Workspace, candidates: Sequence[Candidate], known: dict[str, str]) -> None:
    """Name each candidate after the known text that makes up most of it. A standard name wins a near tie."""
    standard = {name: text for name, text in known.items() if is_standard_name(name)}
    # Matched apart, since a stretch is credited to only one of the texts that hold it.
    scenarios = [
        (Scenario.publish(space, label, [(text, False) for text in texts.values()]), list(texts))
        for label, texts in (("standard", standard), ("known", known))
    ]
    for candidate in candidates:
        prompt, best = TokenRun(space.planner.encoder.tokenizer.encode(candidate.text)), 0
        for scenario, names in scenarios:
            shares: Counter[int] = Counter()
            for match in scenario.published(space).match(prompt):
                shares[scenario.numbers[match.chunk.id]] += match.stop - match.start
            for number, count in shares.most_common(1):
                if count >= len(prompt) / 2 and count * _AS_WELL > best:
                    candidate.name, best = names[number], count


def _arranged(space: Workspace, families: Sequence[MinedFamily]) -> Iterator[tuple[Passage, Candidate]]:
    for family in families:
        for text, details in family.openings.items():
            tokens, tenants = space.planner.encoder.tokenizer.encode(text), details["tenants"]
            saved = (tenants - 1) * len(tokens)
            passage = Passage(family.first_request, 0, tokens, True, True, tenants, saved, len(tokens))
            if len(tokens) >= MIN_RUN and len(text) <= MAX_CHUNK_CHARACTERS:
                name = family.name + details["label"]
                arranges = {"family": family.name, "outline": details["outline"]}
                yield passage, replace(_candidate(space, passage, text, family.cut), name=name, **arranges)


def _describe(space: Workspace, passage: Passage) -> Candidate | None:
    decode, tokens = space.planner.decode, passage.tokens
    # A character can be several tokens, and a run can start or end inside one.
    low = next((at for at in range(4) if not decode(tokens[at : at + 4].tolist()).startswith("\ufffd")), 0)
    high = next(
        (at for at in range(4) if not decode(tokens[-at - 4 : len(tokens) - at].tolist()).endswith("\ufffd")), 0
    )
    tokens = tokens[low : len(tokens) - high]
    text = decode(tokens.tolist())[:MAX_CHUNK_CHARACTERS]
    if len(tokens) < MIN_RUN or not text:
        return None
    return _candidate(space, replace(passage, tokens=tokens), text)


def _candidate(space: Workspace, passage: Passage, text: str, cut: str | None = None) -> Candidate:
    roles = [SYSTEM] if passage.is_operators else _roles(space, passage, len(text))
    reasons = [] if passage.is_operators else [_ROLE_REASONS.get(role, "of no known role") for role in roles]
    if (
        passage.opening
        and not passage.is_operators
        and space.log.requests[passage.request]["operator_length"] >= MIN_RUN
    ):
        roles = list(dict.fromkeys([SYSTEM, *roles]))
    causes = {f"may hold {kind}": excerpt(text, *span) for kind, span in sensitive_spans(text).items()}
    if marker := cut_marker(text):
        causes[_CUT] = excerpt(text, *marker)
    elif cut:
        causes[_CUT] = excerpt(cut, 0, len(cut))
    identifier, time = chunk_id(PUBLIC, text), space.log.requests[passage.request]["time"]
    return Candidate(
        id=identifier,
        name=first_words(text) or f"{roles[-1]} text {identifier[:8]}",
        text=text,
        opening=passage.opening,
        role="+".join(roles),
        tenants=passage.tenants,
        first_seen=None if np.isnan(time) else datetime.fromtimestamp(time, UTC).isoformat(timespec="seconds"),
        tokens=len(passage.tokens),
        stored_tokens=min(passage.stored, len(passage.tokens)),
        saved_tokens=passage.saved,
        withheld="; ".join([*reasons, *causes]) or None,
        held_for=[{"reason": reason, **shown} for reason, shown in causes.items()],
    )


def _roles(space: Workspace, passage: Passage, characters: int) -> list[str]:
    starts = space.log.details(passage.request)["roles"]
    low = len(space.planner.decode(space.log.tokens(passage.request)[: passage.start].tolist())) if starts else 0
    overlaps: Counter[str] = Counter()
    for (start, role), (stop, _) in zip(starts, [*starts[1:], (low + characters, "")], strict=False):
        overlaps[role] += max(min(stop, low + characters) - max(start, low), 0)
    roles = [role for role, overlap in overlaps.items() if overlap > _TEMPLATE_CHARACTERS]
    return roles or [role for role, _ in overlaps.most_common(1)] or [UNKNOWN]
