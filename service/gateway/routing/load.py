"""The replicas' load, counted so that it tells one tenant nothing of another's text.

Where a request really goes depends on its private text, since conversations stay put. So each request also has a
*nominal* replica, chosen from its tenant and published opening alone. A tenant sees its own requests where they are,
and everybody else's at their nominal replicas.

A tenant that lately used an opening has a *seat* for it: the nominal replica of its last such request. Seats tell of
load to come, since a conversation that has just begun has hardly any requests to count.
"""

from collections import Counter, deque
from dataclasses import dataclass, field


@dataclass(eq=False, slots=True, repr=False)
class Ticket:
    """One attempt at a request, from `Router.start` until `Router.end`."""

    tenant: str | None  # None once it is erased.
    levels: tuple[int, ...]  # The keys of its opening, shortest first, and then of its tenant.
    nominal: int
    actual: int


@dataclass
class Tally:
    """Requests on each replica."""

    nominal: list[int]
    corrections: dict[str, Counter[int]] = field(default_factory=dict)  # By tenant: actual less nominal.

    def add(self, ticket: Ticket, count: int) -> None:
        self.nominal[ticket.nominal] += count
        if ticket.tenant is not None and ticket.actual != ticket.nominal:
            correction = self.corrections.setdefault(ticket.tenant, Counter())
            _bump(correction, ticket.actual, count)
            _bump(correction, ticket.nominal, -count)
            if not correction:
                del self.corrections[ticket.tenant]

    def seen_by(self, tenant: str | None) -> list[int]:
        counts = self.nominal.copy()
        if tenant in self.corrections:
            for replica, count in self.corrections[tenant].items():
                counts[replica] += count
        return counts


class Load:
    """The requests in flight, and the last `window` that started."""

    def __init__(self, replicas: int, window: int) -> None:
        self.running, self.recent = Tally([0] * replicas), Tally([0] * replicas)
        self.by_level: Counter[int] = Counter()
        self.seats: dict[int, int] = {}  # By a ticket's last level.
        self.seated = [0] * replicas
        self._window = window
        self._in_flight: set[Ticket] = set()
        self._latest: deque[Ticket] = deque()

    def __len__(self) -> int:
        return len(self._latest)

    def start(self, ticket: Ticket) -> None:
        self._in_flight.add(ticket)
        self.running.add(ticket, 1)
        self._latest.append(ticket)
        self._count(ticket, 1)
        self._unseat(ticket.levels[-1])
        self.seats[ticket.levels[-1]] = ticket.nominal
        self.seated[ticket.nominal] += 1
        if len(self._latest) > self._window:
            self._count(self._latest.popleft(), -1)

    def end(self, ticket: Ticket) -> None:
        if ticket in self._in_flight:
            self._in_flight.remove(ticket)
            self.running.add(ticket, -1)

    def forget(self, tenant: str) -> None:
        """Its requests still weigh on their nominal replicas, as nobody's."""
        for ticket in self._latest:
            if ticket.tenant == tenant:
                self._count_levels(ticket, -1)
        for ticket in (*self._latest, *self._in_flight):
            if ticket.tenant == tenant:
                ticket.tenant, ticket.levels, ticket.actual = None, (), ticket.nominal
        self.running.corrections.pop(tenant, None)
        self.recent.corrections.pop(tenant, None)

    def _count(self, ticket: Ticket, count: int) -> None:
        self.recent.add(ticket, count)
        self._count_levels(ticket, count)

    def _count_levels(self, ticket: Ticket, count: int) -> None:
        for key in ticket.levels:
            _bump(self.by_level, key, count)
        if ticket.levels and ticket.levels[-1] not in self.by_level:
            self._unseat(ticket.levels[-1])

    def _unseat(self, key: int) -> None:
        if key in self.seats:
            self.seated[self.seats.pop(key)] -= 1


def _bump(counts: Counter[int], key: int, change: int) -> None:
    if total := counts.get(key, 0) + change:
        counts[key] = total
    else:
        counts.pop(key)
