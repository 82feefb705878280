"""Gives waiting jobs a seat, and the slots for the tokens that they have so far."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from gpu.attention.batch import Capacity
from gpu.errors import REQUEST_FAILURES, EngineError
from gpu.kvcache.block_store import BlockStore, Lease
from gpu.kvcache.swap import SwapSpace
from gpu.scheduler.preemption import Preemptor
from gpu.scheduler.queues import TIME_SLICE, QueueEntry, Queues
from gpu.scheduler.work import Claim

ROTATION = 16  # With more tenants than seats, the passes that a preempted job waits before it takes another's seat.
RETRY_PASSES = 32  # A claim takes time in proportion to the context, so one that can't succeed is seldom renewed.


class Admission:
    """Tenants with the fewest seats go first. Among those, new short jobs and the longest waiting take turns."""

    def __init__(
        self, store: BlockStore, swap: SwapSpace, queues: Queues, preemptor: Preemptor, capacity: Capacity
    ) -> None:
        self._store, self._swap, self._queues, self._preemptor = store, swap, queues, preemptor
        self._seats, self._most_backlog = capacity.sequences, 2 * capacity.tokens
        self._prefers_short = False
        self._tenants = 0  # That have work.

    def admit(self) -> None:
        while self._queues.waiting and self._admit_one():
            self._prefers_short = not self._prefers_short
        while self._queues.waiting and not self._queues.running:
            self._admit_oldest()

    def _admit_one(self) -> bool:
        queues = self._queues
        seats = Counter(entry.tenant for entry in queues.running)
        self._tenants = len(seats.keys() | queues.waiting.keys())
        heads = [queue[0] for queue in queues.waiting.values()]
        for entry in heads:
            if not entry.ticket:  # Only now, so that a tenant's long queue holds one place in line.
                queues.send_to_back(entry)

        def order(entry: QueueEntry) -> tuple[int, ...]:
            if self._prefers_short:
                return seats[entry.tenant], entry.lease is not None, entry.job.request.prompt_tokens, entry.ticket
            return seats[entry.tenant], entry.since, entry.ticket

        is_full = len(queues.running) >= self._seats
        displaced = self._most_seated(seats) if is_full else None
        for head in sorted(heads, key=order):
            for entry in self._candidates(head):
                if displaced and not self._may_displace(entry, displaced, seats):
                    entry.need = None if seats[entry.tenant] else entry.need
                elif self._try(entry, is_next=entry is head):
                    if displaced and len(queues.running) > self._seats:
                        queues.preempt(displaced)
                    return True
        return False

    def _candidates(self, head: QueueEntry) -> Iterator[QueueEntry]:
        """A tenant's jobs start in order, except that a short one may pass those that wait for slots."""
        yield head
        if head.need is not None:
            new = (entry for entry in self._queues.waiting.get(head.tenant, ())[1:] if entry.lease is None)
            short = (entry for entry in new if 0 < entry.job.request.prompt_tokens <= self._queues.short_tokens)
            if entry := next(short, None):
                if not entry.ticket:
                    self._queues.send_to_back(entry)
                yield entry

    def _most_seated(self, seats: Counter[str | None]) -> QueueEntry:
        """The last job of the tenant with the most seats, or if all have one, the job that has sat longest."""
        most = max(seats.values())
        entries = (entry for entry in self._queues.running if seats[entry.tenant] == most)
        return max(entries, key=lambda entry: entry.arrival if most > 1 else -entry.since)

    def _may_displace(self, entry: QueueEntry, seated: QueueEntry, seats: Counter[str | None]) -> bool:
        if seats[seated.tenant] >= seats[entry.tenant] + 2:
            return True
        now = self._queues.now
        is_due = entry.lease is None or now - entry.since >= ROTATION
        return not seats[entry.tenant] and is_due and now - seated.since >= TIME_SLICE

    def _try(self, entry: QueueEntry, *, is_next: bool) -> bool:
        queues = self._queues
        if entry.job.request.done or not entry.job.is_ready or not self._is_worth_trying(entry):
            return False
        entry.tried_at, entry.need = queues.now, None
        with self._claimed(entry) as (claim, need):
            if claim is None or (claim.may_swap and (self._swap.is_full or not is_next)):
                return False
            if not self._preemptor.make_quota_room(entry, claim.size):
                return False
            is_first, shortfall = is_next and self._is_first(entry), self._store.shortfall(claim.fresh)
            may_pass = self._may_pass(entry, need)
            if (
                (shortfall <= 0 and (is_first or may_pass))
                or (may_pass and self._preemptor.take_fair_share(entry, need, shortfall))
                or (is_first and self._preemptor.take_turn(entry, shortfall))
            ):
                queues.seat(entry, claim)
                return True
            entry.need = need
        return False

    def _is_worth_trying(self, entry: QueueEntry) -> bool:
        since_tried = self._queues.now - entry.tried_at
        if since_tried <= 0:
            return False
        if entry.tried_at <= entry.since or since_tried >= RETRY_PASSES or not self._queues.running:
            return True
        may_pass = entry.need is None or self._may_pass(entry, entry.need)
        if may_pass and entry.need is not None and not entry.generated:
            return True
        has_changed = self._queues.changed_at >= entry.tried_at or since_tried >= TIME_SLICE
        return has_changed and (may_pass or self._is_first(entry))

    def _is_first(self, entry: QueueEntry) -> bool:
        """In the line of the jobs that wait for slots."""
        heads = (queue[0] for queue in self._queues.waiting.values())
        return not any(head.need is not None and head.ticket < entry.ticket for head in heads)

    def _may_pass(self, entry: QueueEntry, need: int) -> bool:
        """Whether it may go before those in line, who can take its slots back, and take its fair share."""
        queues = self._queues
        if queues.now - queues.closed_at <= 1:
            return False
        if need > max(queues.short_tokens, self._preemptor.fair_share(entry.tenant, self._tenants)):
            return False
        # Behind a backlog of prompts as short as its own, it would hold slots and start no sooner.
        ahead = (other.lease.promised for other in queues.running if other.lease and not other.generated)
        return sum(tokens for tokens in ahead if tokens <= max(need, queues.short_tokens)) < self._most_backlog

    def _admit_oldest(self) -> None:
        """Nothing runs, so nothing would ever free a slot."""
        entry = min(self._queues, key=lambda entry: (entry.lease is None, entry.arrival))
        with self._claimed(entry) as (claim, _):
            if claim is None:
                return
            self._preemptor.make_quota_room(entry, claim.size)
            shortfall = self._store.shortfall(claim.fresh)
            if shortfall <= 0 or self._preemptor.take_anything(entry, shortfall):
                self._queues.seat(entry, claim)
            else:  # Only if pins or reserves have grown since it was accepted. The queue must not stall behind it.
                self._queues.end(entry, EngineError("the request no longer fits the pool"))

    @contextmanager
    def _claimed(self, entry: QueueEntry) -> Iterator[tuple[Claim | None, int]]:
        """The job's claim, or None if that failed it, and how many slots it adds to those in use.

        Its resident slots are held meanwhile, since a job that is preempted for it may be their last holder.
        """
        try:
            claim = entry.job.claim()
        except REQUEST_FAILURES as error:
            self._queues.fail(entry, error)
            yield None, 0
            return
        need = self._store.pool.unheld(claim.resident) + claim.fresh
        held = Lease(self._store, None, claim.resident, 0)
        try:
            yield claim, need
        finally:
            held.release()
