"""Finds the families among a log's preambles, and renders each one's arranged opening as each engine would."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dedup.arranging.arranger import writes_tools_first
from dedup.arranging.families import Family, SystemPrompt, find_families
from dedup.corpus import tally
from dedup.corpus.mining.naming import family_name, product_of
from dedup.corpus.mining.openings import family_opening, with_fixed_texts
from dedup.corpus.reading.cuts import cut_marker
from dedup.corpus.work.runners import Runner
from dedup.corpus.work.workspace import Workspace
from dedup.hashing import mix
from dedup.outline import Outline, tool_fingerprint
from dedup.requests.chat import ENGINE_NAMES, Json
from dedup.requests.reader import read_chat

_MOST_PREAMBLES = 8192
_BYTES_PER_TOKEN = 24  # Of a preamble that is held parsed, with its lines indexed.
_MOST_EXTRAS = 8  # Sets of further tools, for one family.
_ENGINE_LABELS = {"embedded": " (embedded)", "vllm": " (vLLM)"}
_RENDERED_TENANTS = 12  # Of a family, unless --min-tenants needs more.


@dataclass
class MinedFamily:
    """A family of the log, as plain data."""

    name: str
    outline: Json
    tools: list[Json]
    places: list[str]
    tenants: int
    first_request: int
    cut: str | None  # A logger's marker, if too few tenants' prompts are free of one. Its own line may well vary.
    openings: dict[str, dict[str, Any]]  # By text: its `outline`, its `tenants`, and a `label` that tells it apart.


def mine_families(runner: Runner) -> list[list[MinedFamily]]:
    """The families of the whole log, and those of its earlier half."""
    log = runner.space.log
    found = runner.map("finding families", find_in_log, [{"stop": len(log)}, {"stop": log.split}])
    return [[MinedFamily(**fields) for fields in families] for families in found]


def find_in_log(space: Workspace, stop: int) -> list[Json]:
    """A task: find the families of the requests before `stop`."""
    log, requests, least = space.log, _sample(space, stop), space.settings["min_tenants"]
    prompts, tools_first = [], writes_tools_first(space.planner.encoder.template)
    for request in requests:
        chat = read_chat(*log.body(request))
        prompts.append(SystemPrompt(str(log.requests[request]["tenant"]), chat.system_messages(), chat.tools))
    mined: list[MinedFamily] = []
    for family in find_families(prompts, least):
        own = {requests[member]: prompts[member] for member in family.members}
        members, tenants = _one_for_each_tenant(own, least)
        outline, openings = Outline.of(family.messages, family.tools), _openings(space, family, [], own)
        if openings and tools_first:
            for extra, senders in _popular_extras(family, own, least):
                openings |= _openings(space, family, extra, senders)
        if openings:
            name, cut = _name(space, family, outline, members), _cut([own[member] for member in members], least)
            mined.append(
                MinedFamily(name, outline.to_dict(), family.tools, family.places, tenants, members[0], cut, openings)
            )
    mined.sort(key=lambda family: -(family.tenants - 1) * len(next(iter(family.openings))))
    namesakes: Counter[str] = Counter()
    for each in mined:  # Such as an agent's versions.
        namesakes[name := each.name] += 1
        each.name += f" #{namesakes[name]}" * (namesakes[name] > 1)
    return list(map(vars, mined))


def _sample(space: Workspace, stop: int) -> list[int]:
    """A request for each tenant and preamble, as far as memory allows. Each tenant's latest are taken first."""
    rows = space.log.requests[:stop]
    requests = np.flatnonzero(rows["body_size"])
    requests = requests[tally.earlier_rows(rows["preamble"][requests] ^ mix(rows["tenant"][requests])) < 0]
    requests = requests[np.argsort(rows["tenant"][requests], kind="stable")]
    tenants = rows["tenant"][requests]
    age = np.searchsorted(tenants, tenants, side="right") - np.arange(len(requests))
    requests = requests[np.lexsort((mix(tenants), age))][:_MOST_PREAMBLES]
    sizes = np.cumsum(rows["operator_length"][requests], dtype=np.int64) * _BYTES_PER_TOKEN
    return sorted(requests[sizes <= space.settings["sample_bytes"]].tolist())


def _one_for_each_tenant(prompts: Mapping[int, SystemPrompt], least: int) -> tuple[list[int], int]:
    """The first request of each of the first tenants, and the number of all tenants."""
    by_tenant: dict[str, int] = {}
    for request, prompt in prompts.items():
        by_tenant.setdefault(prompt.tenant, request)
    return list(by_tenant.values())[: max(_RENDERED_TENANTS, 3 * least)], len(by_tenant)


def _popular_extras(
    family: Family, prompts: Mapping[int, SystemPrompt], least: int
) -> Iterator[tuple[list[Json], dict[int, SystemPrompt]]]:
    """The sets of further tools that enough of a family's tenants add, each with those who do.

    Where tools are written first, any further tool stands before the system prompt, so each set needs its own opening.
    """
    shared = {tool_fingerprint(tool) for tool in family.tools}
    groups: defaultdict[frozenset[Any], dict[int, SystemPrompt]] = defaultdict(dict)
    for request, prompt in prompts.items():
        if extra := frozenset(map(tool_fingerprint, prompt.tools)) - shared:
            groups[extra][request] = prompt
    counted = [(_one_for_each_tenant(group, least)[1], group) for group in groups.values()]
    for tenants, group in sorted(counted, key=lambda pair: -pair[0])[:_MOST_EXTRAS]:
        if tenants >= least:
            yield [tool for tool in group[min(group)].tools if tool_fingerprint(tool) not in shared], group


def _openings(space: Workspace, family: Family, extra: list[Json], prompts: Mapping[int, SystemPrompt]) -> Json:
    """The openings on which enough tenants agree to the byte, so that nothing of any one's own is in them."""
    least, tools = space.settings["min_tenants"], [*family.tools, *extra]
    outline, (members, tenants) = Outline.of(family.messages, tools), _one_for_each_tenant(prompts, least)
    senders: defaultdict[str, set[int]] = defaultdict(set)
    engines: defaultdict[str, set[str]] = defaultdict(set)
    for member in members:
        if fixed := with_fixed_texts(space.log.body(member), outline):
            for engine in ENGINE_NAMES:
                text = family_opening(read_chat(*fixed, engine=engine), tools, space.planner.encoder.template)
                senders[text].add(member)
                engines[text].add(engine)
    label = f" +{len(extra)} tools" if extra else ""
    return {
        text: {
            "outline": outline.to_json(),
            "tenants": tenants if len(agreed) == len(members) else len(agreed),
            "label": label + ("" if len(engines[text]) > 1 else _ENGINE_LABELS[min(engines[text])]),
        }
        for text, agreed in senders.items()
        if len(agreed) >= least and outline.describes(text)
    }


def _cut(prompts: Sequence[SystemPrompt], least: int) -> str | None:
    texts = ("\n".join(Outline.of(prompt.messages, None).system) for prompt in prompts)
    markers = [text[slice(*span)] for text in texts if (span := cut_marker(text))]
    return markers[0] if len(prompts) - len(markers) < least else None


def _name(space: Workspace, family: Family, outline: Outline, members: list[int]) -> str:
    words = family_name(outline, family.tools)
    client = product_of([space.log.details(member)["client"] for member in members], space.settings["min_tenants"])
    return f"{client}: {words}" if client else words
