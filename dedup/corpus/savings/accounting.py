"""Turns a replay into tokens computed and stored under each policy, for each request and for each size of cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dedup.blend.movable import HEAD, MovableRecipe
from dedup.corpus import tally
from dedup.corpus.savings import lru
from dedup.corpus.savings.replay import MODES, Replay, repaired
from dedup.corpus.work.workspace import Workspace
from dedup.hashing import BLOCK, prefix_keys

POLICIES = ("isolated_prefix", "pooled_prefix", "exact", "blend")
AFTER_REPAIR = "blend_after_repair"


@dataclass(frozen=True)
class Builds:
    """What building the published chunks costs."""

    built: np.ndarray  # For each request, the published tokens that it was the first to need.
    stored: np.ndarray  # The slots that those take. A movable copy's head is computed more than once.
    used: np.ndarray  # For each request, the published slots that it used.
    touches: np.ndarray

    def __add__(self, other: "Builds") -> "Builds":
        touches = np.concatenate([self.touches, other.touches])
        return Builds(self.built + other.built, self.stored + other.stored, self.used + other.used, touches)


class TokenCounts:
    """The tokens that each policy computes and stores for the requests from `first` on.

    A chunk's build is counted once for each model, at the first request that needs it.
    """

    def __init__(self, space: Workspace, replay: Replay, first: int = 0) -> None:
        self._space, self._replay, self.first = space, replay, first
        lengths = space.log.requests["length"].astype(np.int64)
        self._outcomes = np.zeros(len(lengths), dtype=replay.outcomes.dtype)
        self._outcomes[replay.outcomes["request"]] = replay.outcomes
        self.uses = uses = replay.uses[replay.uses["request"] >= first]
        self.builds = {"exact": self.pay_for(uses[uses["is_prefix"]]), "blend": self.pay_for(uses)}
        encoder = space.planner.encoder
        recipe = MovableRecipe(encoder.tokenizer, encoder.template.header, encoder.tokenizer.id_count)
        self.builds[AFTER_REPAIR] = self.builds["exact"] + self.pay_for(uses[~uses["is_prefix"]], recipe)

        exact, moved = lengths - self._outcomes["prefix"], self._outcomes["moved"]
        share = space.settings["repair"]
        self.own = {  # For each request, without builds.
            "isolated_prefix": lengths - space.load("isolated-reused"),
            "pooled_prefix": lengths - space.load("pooled-reused"),
            "exact": exact,
            "blend": exact - self._outcomes["matched"],
            AFTER_REPAIR: exact - moved + repaired(moved, share),
        }
        self.blend_slots = exact - moved + np.ceil(moved * share)

    def built(self, policy: str) -> int:
        builds = self.builds.get(policy)
        return int(builds.built.sum()) if builds else 0

    def computed(self, policy: str) -> int:
        return int(self.own[policy][self.first :].sum()) + self.built(policy)

    def stored(self, policy: str) -> int:
        """The slots that it takes to keep everything."""
        if policy == "blend":
            return int(self.blend_slots.sum() + self.builds[AFTER_REPAIR].stored.sum())
        return self.computed(policy)

    def curve(self, policy: str, sizes: Sequence[int]) -> list[int]:
        """Tokens computed, after repair, with a cache of each size."""
        touches, used = self._traffic(policy)
        unlimited = self.computed(AFTER_REPAIR if policy == "blend" else policy)
        return [unlimited + round(lost) for lost in lru.lost_tokens(touches, used, sizes)]

    def _traffic(self, policy: str) -> tuple[np.ndarray, np.ndarray]:
        requests = self._space.log.requests
        hits = self._space.load("pooled-hits" if policy == "pooled_prefix" else "isolated-hits")
        if policy not in MODES:
            slots = (hits["stop"] - hits["start"]) * BLOCK
            return lru.touches(hits["request"], hits["earlier"], slots, slots), requests["length"] // BLOCK * BLOCK
        slots, builds = self._replay.own_slots[policy], self.builds[AFTER_REPAIR if policy == "blend" else policy]
        parts = [lru.touches(hits["request"], hits["earlier"], slots, slots), builds.touches]
        if policy == "blend":  # History is taken to last as long as the tenant's previous request does.
            previous = tally.earlier_rows(requests["owner"].astype(np.uint64))
            saved = self._outcomes["from_history"] * (1 - self._space.settings["repair"])
            moving = np.flatnonzero((saved > 0) & (previous >= 0))
            parts.append(lru.touches(moving, previous[moving], 0, saved[moving]))
        return np.concatenate(parts), self._outcomes[policy] + builds.used

    def pay_for(self, uses: np.ndarray, recipe: MovableRecipe | None = None) -> Builds:
        """Count the builds that `uses` need: of movable copies if there is a `recipe`, and else of exact ones.

        Chunks that start alike share slots, as in the engine's radix tree.
        """
        scenario, count = self._replay.scenario, len(self._space.log)
        chunks = {scenario.numbers[chunk.id]: chunk for chunk in scenario.published(self._space)}
        pairs = list(
            zip(self._space.log.requests["model"][uses["request"]].tolist(), uses["chunk"].tolist(), strict=True)
        )
        keys = {pair: prefix_keys(chunks[pair[1]].built_tokens(), pair[0]) for pair in dict.fromkeys(pairs)}
        distinct = np.unique(np.concatenate([np.empty(0, dtype=np.uint64), *keys.values()]))
        slots_of = {pair: np.searchsorted(distinct, prefixes) for pair, prefixes in keys.items()}

        last_use, built, used = np.full(len(distinct), -1), np.zeros(count, dtype=np.int64), np.zeros(count)
        rows, surplus = [], np.zeros_like(built)
        for pair, (request, _, length, _) in zip(pairs, uses.tolist(), strict=True):
            slots = slots_of[pair][: max(length, 0)]
            before = last_use[slots]
            last_use[slots] = request
            if recipe and (new := int((before[:HEAD] < 0).sum())):  # The whole head is built behind each lead.
                surplus[request] += recipe.scratch(len(slots)) - new
            starts = np.flatnonzero(np.diff(before, prepend=-2))
            for earlier, size in zip(before[starts].tolist(), np.diff(starts, append=len(slots)).tolist(), strict=True):
                used[request] += size * (earlier != request)
                if earlier < 0:
                    built[request] += size
                elif earlier != request:
                    rows.append((request, earlier, size, size))
        return Builds(built + surplus, built, used, np.array(rows, dtype=lru.TOUCH))
