"""Counts what vLLM and the embedded server would compute, with prompts as sent and arranged.

They differ only in a *first request*: one whose system prompt and tools are new to its cache. So only those are
rendered again, as each engine would. A later request finds its start in its own cache, whichever way that is written.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product, takewhile
from typing import NamedTuple

import numpy as np

from dedup.corpus import tally
from dedup.corpus.savings.accounting import AFTER_REPAIR, TokenCounts
from dedup.corpus.savings.replay import USE
from dedup.corpus.scenarios import Scenario
from dedup.corpus.tokenising import encode_chat
from dedup.corpus.work.log import Log
from dedup.corpus.work.runners import Runner
from dedup.corpus.work.workspace import Workspace
from dedup.errors import PromptError
from dedup.hashing import BLOCK, mix, prefix_keys
from dedup.requests.chat import EngineName
from dedup.requests.reader import read_chat
from dedup.tokens import Tokens, common_prefix

ENGINES: tuple[EngineName, ...] = ("vllm", "embedded")
RENDERINGS = tuple(product(ENGINES, ("as_sent", "arranged")))
# A first request in one of the `RENDERINGS`: its tokens, and how many of the first its own cache and a chunk have.
RENDERED = np.dtype([(name, "i4") for name in ("request", "rendering", "length", "own", "published", "chunk")])
_BYTES_PER_KEY = 100


class Deployment(NamedTuple):
    """An engine, and how it is run: "isolated" (its baseline), "as_sent", "arranged" or "blend"."""

    engine: EngineName
    setup: str


@dataclass(frozen=True)
class DeploymentWork:
    """A deployment's tokens for each request: computed for itself, built for all, and newly kept in memory.

    Both engines keep one copy of a published opening. For vLLM that assumes that all fit the connector's budget.
    """

    own: np.ndarray
    built: np.ndarray
    stored: np.ndarray


def first_requests(log: Log) -> np.ndarray:
    """Whether each request is the first with its preamble in its cache."""
    return tally.earlier_rows(log.requests["preamble"] ^ mix(log.requests["owner"])) < 0


def render_first_requests(runner: Runner, scenario: Scenario, first_scored: int = 0) -> np.ndarray:
    """A table of `RENDERED`, in order of request, for the caches that have a first request from `first_scored` on."""
    space, rows = runner.space, runner.space.log.requests
    requests = np.flatnonzero(first_requests(space.log) & (rows["body_size"] > 0))
    requests = requests[np.isin(rows["owner"][requests], rows["owner"][requests[requests >= first_scored]])]
    if not len(requests):
        return np.empty(0, dtype=RENDERED)
    space.save("to-render", requests[np.argsort(rows["owner"][requests], kind="stable")])
    spans = runner.split(np.bincount(rows["owner"][requests], rows["length"][requests]).astype(np.int64))
    runner.map("arranging", render_owners, [{"name": scenario.name, "low": a, "high": b} for a, b in spans])
    table = np.concatenate([space.load(f"rendered-{low}") for low, _ in spans])
    space.discard("rendered-*")
    space.discard("to-render.npy")
    return table[np.argsort(table["request"], kind="stable")]


def render_owners(space: Workspace, name: str, low: int, high: int) -> None:
    """A task: render and match the first requests of a range of cache owners."""
    scenario, requests, rows = Scenario.load(space, name), space.load("to-render"), []
    published, owners = scenario.published(space), space.log.requests["owner"][requests]
    start, stop = np.searchsorted(owners, [low, high]).tolist()
    cached: set[int] = set()
    for index, request in enumerate(requests[start:stop].tolist(), start):
        if owners[index] != owners[index - 1] or len(cached) * _BYTES_PER_KEY > space.settings["sample_bytes"]:
            cached.clear()
        for rendering, tokens in enumerate(_renderings(space, request, name)):
            keys = prefix_keys(tokens, rendering)[BLOCK - 1 :: BLOCK].tolist()
            own = min(BLOCK * sum(1 for _ in takewhile(cached.__contains__, keys)), len(tokens) - 1)
            cached.update(keys)
            chunk, length = published.longest_prefix(tokens[:-1])
            if RENDERINGS[rendering][0] == "vllm":  # It reuses whole blocks.
                length -= length % BLOCK
            rows.append((request, rendering, len(tokens), own, length, scenario.numbers[chunk.id] if chunk else -1))
    space.save(f"rendered-{low}", np.array(rows, dtype=RENDERED))


def _renderings(space: Workspace, request: int, tenant: str) -> Iterator[Tokens]:
    """A request's tokens in each of the `RENDERINGS`. One that the template refuses counts as the log's own."""
    planner, (body, api) = space.planner, space.log.body(request)
    arrangement = planner.arranger.arrange(body, api, tenant)
    for engine in ENGINES:
        as_sent = arranged = space.log.tokens(request)
        with suppress(PromptError):
            if engine == "vllm":
                as_sent = arranged = encode_chat(planner.encoder, read_chat(body, api, engine=engine))
            if arrangement.changed:
                arranged = encode_chat(planner.encoder, read_chat(arrangement.body, api, engine=engine))
        yield from (as_sent, arranged)


def work_of(counts: TokenCounts, rendered: np.ndarray) -> dict[Deployment, DeploymentWork]:
    """The work of every deployment, vLLM's first. `counts` and `rendered` are of one scenario."""
    isolated, work = counts.own["isolated_prefix"], {}
    later_uses = counts.uses[counts.uses["is_prefix"] & ~np.isin(counts.uses["request"], rendered["request"])]
    for number, (engine, setup) in enumerate(RENDERINGS):
        rows = rendered[(rendered["rendering"] == number) & (rendered["request"] >= counts.first)]
        alone, own = isolated.copy(), counts.own["exact"].copy()
        later = later_uses.copy()
        if engine == "vllm":  # Each tenant computes and keeps the part of an opening that fills no block.
            own[later["request"]] += later["built"] % BLOCK
            later["built"] -= later["built"] % BLOCK
        alone[rows["request"]] = rows["length"] - rows["own"]
        own[rows["request"]] = rows["length"] - np.maximum(rows["own"], rows["published"])
        hits = rows[rows["published"] > rows["own"]]
        uses = np.ones(len(hits), dtype=USE)
        uses["request"], uses["chunk"], uses["built"] = hits["request"], hits["chunk"], hits["published"]
        built = counts.pay_for(np.sort(np.concatenate([later, uses]), order="request")).built
        if setup == "as_sent":
            work[Deployment(engine, "isolated")] = DeploymentWork(alone, np.zeros_like(built), alone)
        work[Deployment(engine, setup)] = DeploymentWork(own, built, own + built)
    builds = counts.builds[AFTER_REPAIR]
    return work | {
        Deployment("embedded", "blend"): DeploymentWork(
            counts.own[AFTER_REPAIR], builds.built, counts.blend_slots + builds.stored
        )
    }


def families_of(space: Workspace, rendered: np.ndarray, openings: Sequence[tuple[str, int]]) -> np.ndarray:
    """Each request's family or -1: that of the opening of which its arranged preamble has most, and half or more.

    `openings` are the scenario's chunks, each with its family or -1. Another may have matched, if it goes on further.
    """
    rows = rendered[(rendered["rendering"] == RENDERINGS.index(("embedded", "arranged"))) & (rendered["chunk"] >= 0)]
    encode = space.planner.encoder.tokenizer.encode
    known = [(encode(text), family) for text, family in openings if family >= 0]
    preambles, numbers = np.unique(space.log.requests["preamble"], return_inverse=True)
    families = np.full(len(preambles), -1)
    for chunk in np.unique(rows["chunk"]).tolist() if known else ():
        tokens = encode(openings[chunk][0])
        shared, shortness, family = max((common_prefix(tokens, other), -len(other), n) for other, n in known)
        matched = rows[(rows["chunk"] == chunk) & (2 * np.minimum(rows["published"], shared) >= -shortness)]
        families[numbers[matched["request"]]] = family
    return families[numbers]
