"""Checks proposed runs against the log, token by token.

Each window of a stretch may be popular while the whole is one tenant's arrangement, so a run is cut until enough
tenants have sent each part of it whole.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dedup.corpus.mining.proposals import MIN_NOVELTY, Piece
from dedup.corpus.work.log import ranges
from dedup.corpus.work.runners import Runner
from dedup.corpus.work.workspace import Workspace
from dedup.matching.automaton import Automaton
from dedup.matching.scan import Scanner
from dedup.tokens import MIN_RUN, TokenChunk, TokenRun, common_prefix, common_suffix


class Sighting(NamedTuple):
    """A tenant sent the run's tokens `low:high`, first in `request` at `start`."""

    tenant: int
    low: int
    high: int
    request: int
    start: int


def supported(runner: Runner, runs: Sequence[Piece], stop: int) -> list[Piece]:
    """The parts of `runs` that enough tenants sent in the requests before `stop`."""
    if not runs:
        return []
    space, name = runner.space, f"runs-{stop}"
    space.save(name, np.concatenate([run.tokens for run in runs]))
    space.save(f"{name}-kinds", np.array([(len(run.tokens), run.is_operators) for run in runs]))
    lengths = space.log.requests["length"][:stop]
    spans = ranges(lengths, int(lengths.sum(dtype=np.int64)) // (4 * runner.workers) + 1)
    seen: defaultdict[int, list[Sighting]] = defaultdict(list)
    for rows in runner.map("checking runs", sight_runs, [{"name": name, "start": a, "stop": b} for a, b in spans]):
        for number, *sighting in rows:
            seen[number].append(Sighting(*sighting))
    least = space.settings["min_tenants"]
    return [part for number, run in enumerate(runs) for part in _parts(run, seen[number], least)]


def sight_runs(space: Workspace, name: str, start: int, stop: int) -> list[tuple[int, ...]]:
    log, reused, kinds = space.log, space.load("isolated-reused"), space.load(f"{name}-kinds")
    runs = np.split(space.load(name), np.cumsum(kinds[:-1, 0]))
    index = Automaton(TokenChunk(str(number), tokens) for number, tokens in enumerate(runs))
    seen: dict[tuple[int, int, int, int], tuple[int, int]] = {}
    for request in range(start, stop):
        prompt, row = TokenRun(log.tokens(request)), log.requests[request]
        for match in Scanner(index, prompt).matches(0, len(prompt)):
            number = int(match.chunk.id)
            # The operator's text counts only where an operator wrote it.
            tokens = prompt.tokens[: row["operator_length"]] if kinds[number, 1] else prompt.tokens
            if match.stop > reused[request] and match.start < len(tokens):
                before = common_suffix(tokens[: match.start], match.chunk.tokens[: match.offset])
                after = common_prefix(tokens[match.start :], match.chunk.tokens[match.offset :])
                key = (number, int(row["tenant"]), match.offset - before, match.offset + after)
                seen.setdefault(key, (request, match.start - before))
    return [(*key, *where) for key, where in seen.items()]


def _parts(run: Piece, seen: list[Sighting], least: int) -> Iterator[Piece]:
    """From left to right, each as long as `least` tenants allow."""
    reach: dict[int, int] = {}
    waiting = sorted(seen, key=lambda sighting: -sighting.low)
    low = covered = 0
    while True:
        while waiting and waiting[-1].low <= low:
            sighting = waiting.pop()
            reach[sighting.tenant] = max(reach.get(sighting.tenant, 0), sighting.high)
        high = sorted(reach.values())[-least] if len(reach) >= least else 0
        if high - low >= MIN_RUN and high - covered >= MIN_NOVELTY:
            yield _part(run, seen, low, high)
            low = covered = high
        elif waiting:
            low = waiting[-1].low
        else:
            return


def _part(run: Piece, seen: list[Sighting], low: int, high: int) -> Piece:
    whole = [sighting for sighting in seen if sighting.low <= low and high <= sighting.high]
    first = min(whole, key=lambda sighting: sighting.request)
    sent: dict[int, int] = {}
    for sighting in seen:
        sent[sighting.tenant] = max(sent.get(sighting.tenant, 0), min(sighting.high, high) - max(sighting.low, low))
    return replace(
        run.cut(low, high),
        request=first.request,
        start=first.start + low - first.low,
        tenants=len({sighting.tenant for sighting in whole}),
        saved=sum(count for count in sent.values() if count >= MIN_RUN) - (high - low),
    )
