"""The routing policy: a conversation stays on its replica, and a new one goes where its opening is cached.

A new conversation is placed by nested rendezvous hashing with bounded loads. Its *levels* are the hash keys: those of
ever longer prefixes of its published opening, and last that of its tenant. Each level narrows the pool of replicas
to a width that grows with the level's share of the traffic.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal

from dedup.errors import DedupError, require_int
from dedup.per_tenant import TenantRegistry
from dedup.tokens import Tokens
from service.gateway.routing.conversations import ConversationIndex, ConversationMatch
from service.gateway.routing.keys import Opening, PromptKeys
from service.gateway.routing.load import LoadTracker, RoutedAttempt
from service.gateway.routing.rendezvous import RendezvousHash

CAPACITY = 65_536  # Requests that are remembered, by default.
WINDOW = 128  # Recent requests that are counted, for each replica.
SPREAD = 2  # An opening or a tenant gets this many times the replicas that its share of the requests would fill.
HOT_OPENING, HOT_TENANT = 8, 64  # With fewer recent requests, it gets one replica whatever its share.
MAX_SIBLINGS = 8  # A prefix from which this many prompts branch off is a private system prompt, not a conversation.

# A replica's limit is a bound times the mean load, plus SLACK requests. A smaller imbalance is only chance.
NEW_BOUND = 1.2  # A replica with more requests in flight, or more recent ones, takes no new conversation.
RARE_BOUND = 1.5  # Replaces it for recent requests, where a spill would put a rare opening on a second replica.
MOVE_BOUND = 2  # A replica with more requests in flight loses conversations.
SLACK = 6
RARE_SLACK = 2  # Assignments that a replica may have beyond RARE_BOUND, to keep a rare opening on one replica.

Reason = Literal["conversation", "opening", "tenant", "spill", "moved"]


@dataclass(frozen=True)
class Route:
    """The router's choice for a request: every usable replica, best first, and the reason for the first.

    The other fields are what `Router.start` records. They come from the request, so they are kept out of the repr.
    """

    replicas: tuple[str, ...]
    reason: Reason
    tenant: str = field(repr=False)
    conversation: ConversationMatch = field(repr=False)
    levels: tuple[int, ...] = field(repr=False)
    nominal: int = field(repr=False)


class Router:
    """Chooses among the `replicas` of one model. It remembers `capacity` requests, and is not thread-safe.

    Routers with the same replicas and the same `secret` mostly choose alike. One that is `alone` gives that up to
    balance the load sooner. A tenant's routes depend on other tenants' requests only through whose they are, when they
    start and end, and their published openings.
    """

    def __init__(self, replicas: Sequence[str], secret: bytes, *, alone: bool = True, capacity: int = CAPACITY) -> None:
        require_int("capacity", capacity, 1)
        self._names = tuple(replicas)
        self._numbers = {name: number for number, name in enumerate(self._names)}
        if not self._names or len(self._numbers) < len(self._names):
            raise DedupError("a router needs at least one replica, and each only once")
        self._restarts = [0] * len(self._names)
        self._hash = RendezvousHash(self._names, secret)
        self._tenants = TenantRegistry()
        self._load = LoadTracker(len(self._names), WINDOW * len(self._names), self._tenants)
        self._conversations = ConversationIndex(capacity, self._tenants)
        self._started, self._alone = 0, alone

    def choose(
        self,
        tenant: str,
        salt: str,
        tokens: Tokens | Sequence[int],
        opening: Opening | None = None,
        usable: Collection[str] | None = None,
        first_message: bytes | None = None,
    ) -> Route:
        """Hash a request as `PromptKeys.of` does, and route it."""
        return self.route(PromptKeys.of(self._hash, tenant, salt, tokens, opening, first_message), usable)

    def route(self, keys: PromptKeys, usable: Collection[str] | None = None) -> Route:
        """Order the `usable` replicas for a request, without changing any state. `keys` are under this `secret`."""
        tenant, levels, candidates = keys.tenant, tuple(keys.levels), self._candidates(usable)
        has_opening = len(levels) > 1
        widths = [*(self._width(key, HOT_OPENING) for key in levels[:-1]), self._width(levels[-1], HOT_TENANT)]
        pool, rest = self._hash.narrow(candidates, zip(levels, widths, strict=True))
        is_spread, is_rare = len(pool) > 1, has_opening and widths[-2] == 1
        bound = RARE_BOUND if is_rare or not (is_spread or self._alone) else NEW_BOUND
        # Other tenants see `nominal`, so nothing private may enter it. A serial number stands in for `root`.
        if self._alone and not is_spread:
            nominal = self._assign(levels[-1], pool + rest, bound, RARE_SLACK * is_rare)
            hashed, pool, rest = pool[0], [nominal], [replica for replica in pool + rest if replica != nominal]
        else:
            hashed, nominal = None, self._within_bound(self._hash.rank(pool, self._started) + rest, None, bound)[0]

        preferred = self._hash.rank(pool, keys.root) + rest
        order = self._within_bound(preferred, tenant, bound)
        reason: Reason = "opening" if has_opening else "tenant"
        if order[0] != (preferred[0] if hashed is None else hashed):
            reason = "spill"

        conversation = self._conversations.match(keys)
        if (home := self._home(conversation, is_spread)) is not None:
            running = self._load.running.seen_by(tenant)
            if home in order and running[home] < _limit(running, order, MOVE_BOUND):
                order.remove(home)
                order, reason = [home, *order], "conversation"
            else:
                reason = "moved"
        return Route(tuple(self._names[n] for n in order), reason, tenant, conversation, levels, nominal)

    def start(self, route: Route, replica: str) -> RoutedAttempt:
        """Record that the request, and so its conversation, is going to `replica`. Call it again for each retry."""
        number = self._number(replica)
        attempt = RoutedAttempt(route.tenant, route.levels, route.nominal, number)
        self._started += 1
        self._load.start(attempt)
        self._conversations.add(route.tenant, route.conversation, number, self._restarts[number])
        return attempt

    def end(self, attempt: RoutedAttempt) -> None:
        """Record that the attempt is over, however it went. Ending it again does nothing."""
        self._load.end(attempt)

    def restarted(self, replica: str) -> None:
        """Record that the replica's cache is empty, so that its conversations are placed anew."""
        self._restarts[self._number(replica)] += 1

    def forget(self, tenant: str) -> None:
        """Drop all that names the tenant or comes from its prompts."""
        self._tenants.forget(tenant)

    def _number(self, replica: str) -> int:
        if replica not in self._numbers:
            raise DedupError("the replica is not one of this router's")  # Its name may be a URL with a password.
        return self._numbers[replica]

    def _candidates(self, usable: Collection[str] | None) -> list[int]:
        if usable is None:
            return list(range(len(self._names)))
        if not usable:
            raise DedupError("no replica is usable")
        return sorted(set(map(self._number, usable)))

    def _width(self, level: int, hot: int) -> int:
        """How many replicas a level keeps. It follows a share of the requests, which every gateway sees much alike."""
        is_hot = self._load.by_level[level] >= hot
        return math.ceil(self._load.share(level) * len(self._names) * SPREAD) if is_hot else 1

    def _assign(self, level: int, order: list[int], bound: float, slack: int) -> int:
        """The replica for a tenant and opening: the last one unless it is overloaded, or else the first with room."""
        last, assigned, running = self._load.assignments.get(level), self._load.assigned, self._load.running.nominal
        if last is not None and last in order and running[last] < _limit(running, order, MOVE_BOUND):
            return last
        most = bound * (sum(map(assigned.__getitem__, order)) + 1) / len(order) + slack
        return self._within_bound(order, None, bound, crowded={n for n in order if assigned[n] >= most})[0]

    def _home(self, match: ConversationMatch, is_spread: bool) -> int | None:
        """The replica whose cache holds the conversation so far, if any."""
        if match.earlier is None or (is_spread and match.siblings >= MAX_SIBLINGS):
            return None
        return match.earlier.replica if match.earlier.restarts == self._restarts[match.earlier.replica] else None

    def _within_bound(
        self, order: list[int], viewer: str | None, bound: float, crowded: Collection[int] = ()
    ) -> list[int]:
        """Reorder replicas by their load, as the tenant `viewer` sees it.

        Those that may take a new conversation come first, in the order given. The others follow, least busy first.
        """
        running, recent = self._load.running.seen_by(viewer), self._load.recent.seen_by(viewer)
        most_running, most_recent = _limit(running, order, NEW_BOUND), _limit(recent, order, bound)
        full = {n: running[n] for n in order if running[n] >= most_running or recent[n] >= most_recent or n in crowded}
        return [n for n in order if n not in full] + sorted(full, key=full.__getitem__)


def _limit(counts: list[int], replicas: list[int], bound: float) -> float:
    return bound * sum(map(counts.__getitem__, replicas)) / len(replicas) + SLACK
