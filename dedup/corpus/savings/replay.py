"""Replays a log through the planner with unlimited memory, one tenant at a time, counting as the engine would."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dedup.blend.rules import MIN_MOVE, TAIL, probe_length
from dedup.corpus.advice import Adviser, Move
from dedup.corpus.scenarios import Scenario
from dedup.corpus.work.runners import Runner
from dedup.corpus.work.workspace import Workspace
from dedup.hashing import BLOCK
from dedup.tokens import MIN_RUN, Tokens

MODES = ("exact", "blend")
# Tokens of one request: reused as an exact prefix; moved, before repair; those that blend moves, after the engine's
# clipping; and the part of those that came from history. Then the slots of its own that its path keeps, by mode.
OUTCOME = np.dtype(
    [(name, "i4") for name in ("request", "prefix", "matched", "moved", "from_history")] + [(m, "f8") for m in MODES]
)
# A request needs the first `built` tokens of a chunk's built form.
USE = np.dtype([("request", "i4"), ("chunk", "i4"), ("built", "i4"), ("is_prefix", "?")])
# For each hit of the isolated prefix cache, the slots in it that are the tenant's own, by mode.
OWN_SLOTS = np.dtype([("hit", "i8"), *((mode, "f8") for mode in MODES)])
_TABLES = {"outcomes": OUTCOME, "uses": USE, "own_slots": OWN_SLOTS}


@dataclass(frozen=True)
class Replay:
    """What replaying a log against one scenario reused, as tables of `OUTCOME`, `USE` and `OWN_SLOTS`."""

    scenario: Scenario
    outcomes: np.ndarray  # In order of request, as are the others.
    uses: np.ndarray
    own_slots: np.ndarray
    advice: list[Any]


def replay(runner: Runner, scenario: Scenario, first_scored: int = 0, advise: bool = False) -> Replay:
    """Replay the log against a scenario.

    Only tenants with a request from `first_scored` on are replayed. Their earlier requests warm their caches.
    """
    space, requests = runner.space, runner.space.log.requests
    unseen = np.bincount(requests["owner"], requests["length"] - space.load("isolated-reused") + 500).astype(np.int64)
    spans = runner.split(unseen, tasks_per_worker=8)
    calls = [
        {"name": scenario.name, "low": a, "high": b, "first_scored": first_scored, "advise": advise} for a, b in spans
    ]
    advice = runner.map("replaying", replay_owners, calls)
    tables = {}
    for name, dtype in _TABLES.items():
        rows = np.concatenate([space.load(f"replay-{name}-{low}") for low, _ in spans])
        tables[name] = rows[np.argsort(rows[(dtype.names or ())[0]], kind="stable")]
    space.discard("replay-*")
    return Replay(scenario, advice=[finding for findings in advice for finding in findings], **tables)


def replay_owners(space: Workspace, name: str, low: int, high: int, first_scored: int, advise: bool) -> list[Any]:
    """A task: replay the requests of a range of cache owners, and return the adviser's findings."""
    owners = space.log.requests["owner"]
    mine = np.flatnonzero((owners >= low) & (owners < high))
    mine = mine[np.argsort(owners[mine], kind="stable")]
    replayer = _Replayer(space, Scenario.load(space, name), Adviser(space) if advise else None)
    for requests in np.split(mine, np.flatnonzero(np.diff(owners[mine])) + 1):
        if requests[-1] >= first_scored:
            replayer.replay_tenant(requests.tolist())
    for table, dtype in _TABLES.items():
        space.save(f"replay-{table}-{low}", np.array(replayer.rows[table], dtype=dtype))
    return replayer.adviser.findings() if replayer.adviser else []


@dataclass
class _Replayer:
    space: Workspace
    scenario: Scenario
    adviser: Adviser | None
    rows: dict[str, list[tuple[Any, ...]]] = field(default_factory=lambda: {name: [] for name in _TABLES})

    def __post_init__(self) -> None:
        self._published = self.scenario.published(self.space)
        self._reused, self._hits = self.space.load("isolated-reused"), self.space.load("isolated-hits")
        self._hit_bounds = np.searchsorted(self._hits["request"], np.arange(len(self.space.log) + 1))

    def replay_tenant(self, requests: list[int]) -> None:
        self.space.planner.forget(self.scenario.name)
        paths: dict[int, np.ndarray] = {}  # For each request and mode, the tenant's own slots in each block.
        for request in requests:
            tokens, own = self.space.log.tokens(request), int(self._reused[request])
            opening, opening_length = self._published.longest_prefix(tokens[:-1])
            prefix = max(own, opening_length)
            private = np.ones((len(MODES), len(tokens)), dtype=np.float32)
            if opening and opening_length > own:
                self.rows["uses"].append((request, self.scenario.numbers[opening.id], opening_length, True))
                private[:, :prefix] = 0
            moves = self._moves(request, tokens, prefix)
            clipped = [(move, min(move.stop, len(tokens) - TAIL) - move.start) for move in moves]
            clipped = [(move, count) for move, count in clipped if count >= MIN_MOVE]
            for move, count in clipped:
                if move.chunk is not None:
                    private[1, move.start : move.start + count] = self.space.settings["repair"]
            earlier, paths[request] = self._inherit(request, private, paths)
            counts = (
                sum(move.stop - move.start for move in moves),
                sum(count for _, count in clipped),
                sum(count for move, count in clipped if move.chunk is None),
            )
            self.rows["outcomes"].append((request, prefix, *counts, *paths[request].sum(1, dtype=np.float64)))
            if self.adviser:
                self.adviser.consider(request, tokens, prefix, earlier, moves)

    def _moves(self, request: int, tokens: Tokens, prefix: int) -> list[Move]:
        """Plan what follows the reused prefix, starting early enough to complete a match that spans its end."""
        start, moves = max(prefix - (MIN_RUN - MIN_MOVE), 0), []
        for segment in self.space.planner.plan(tokens[start:], tenant=self.scenario.name).segments:
            low, high = max(start + segment.start, prefix), min(start + segment.stop, len(tokens) - 1)
            if segment.chunk and high > low:
                offset = segment.offset + low - start - segment.start
                moves.append(Move(low, high, self.scenario.numbers.get(segment.chunk), offset))
                if chunk := self._published.get(segment.chunk):
                    built = chunk.built_position(offset + high - low)
                    self.rows["uses"].append((request, self.scenario.numbers[chunk.id], built, False))
        return moves

    def _inherit(
        self, request: int, private: np.ndarray, paths: dict[int, np.ndarray]
    ) -> tuple[int | None, np.ndarray]:
        """The earlier request whose cached path this one continues, and this one's own slots in each block."""
        blocks = private.shape[1] // BLOCK
        path = private[:, : blocks * BLOCK].reshape(len(MODES), blocks, BLOCK).sum(2)
        first, end = self._hit_bounds[request : request + 2].tolist()
        earlier = None
        for hit, (_, start, stop, earlier) in enumerate(self._hits[first:end].tolist(), first):
            path[:, start:stop] = paths[earlier][:, start:stop]
            self.rows["own_slots"].append((hit, *path[:, start:stop].sum(1, dtype=np.float64)))
        return earlier, path


def repaired(moved: np.ndarray, share: float) -> np.ndarray:
    """The tokens that blend computes for each request's `moved` ones: its repairs, and the probe that chose them."""
    repairs = np.ceil(moved * share).astype(np.int64)
    probed = (repairs > 0) & (repairs < moved)
    repairs[probed] += np.fromiter(map(probe_length, moved[probed].tolist()), np.int64)
    return np.asarray(repairs)
