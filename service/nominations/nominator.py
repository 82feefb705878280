"""Turns preambles into nominees, and keeps the nominees up to date. Its calls block, and are for one thread."""

import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Protocol

from dedup import Planner, Vocabulary
from dedup.corpus.mining.sensitive import excerpt, sensitive_spans
from dedup.identity import PUBLIC, chunk_id
from dedup.nominations.finder import FoundOpening, OpeningFinder
from dedup.nominations.sample import PreambleSample
from dedup.nominations.sightings import Sighting, SightingStore
from dedup.nominations.sketch import Digester
from dedup.requests.chat import Chat
from dedup.vocabulary import Snapshot
from dedup.vocabulary.changes import GATEWAY
from service.config.settings import Settings
from service.nominations.decisions import Decisions
from service.nominations.intake import Preamble
from service.nominations.table import Nominee, NomineeRecord, NomineeTable, NomineeText, SensitiveText
from service.protocol.request import Json
from service.tenancy.audit_log import AuditLog
from service.tenancy.salts import Salts

ACTOR = "nominations"
KEPT_SECONDS = 30 * 86_400  # A sighting, unless its tenant's retention is shorter; and a retired opening's text.
MAX_PENDING, MAX_REJECTED, MAX_SENDERS = 64, 256, 256
MAX_VOUCHED = 4  # By one preamble of a reference tenant. Or a few tenants could publish any number of its parts.
_USE_SLACK = 0.1  # Of `retire_seconds`: how stale the stored time of an opening's last use may be.
_REPLICATION_SECONDS = 60


class SightingExchange(Protocol):
    """Where several sidecars pool their sightings."""

    def swap(self, own: Iterable[Sighting], erased: Iterable[str]) -> list[Sighting]:
        """Pass on these sightings and erasures, and return others' new sightings. It raises nothing in an outage."""


class Nominator:
    """One server's sightings, and its changes to the nominees. `change` runs its argument as one transaction."""

    def __init__(
        self,
        settings: Settings,
        vocabulary: Vocabulary,
        change: Callable[[Callable[[], None]], None],
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.exchange: SightingExchange | None = None
        self._settings, self._vocabulary, self._change, self._clock = settings, vocabulary, change, clock
        self._table, self._decisions = NomineeTable(vocabulary.database), Decisions(vocabulary, ACTOR, clock)
        self.nominees = Snapshot(vocabulary.database, self._table.all, {GATEWAY, PUBLIC}.__contains__)
        self._sightings = SightingStore(frozenset(settings.reference_tenants))
        self._finder = OpeningFinder(self._sightings, settings.nominee_tenants)
        self._started_at = clock()

    def observe(self, preamble: Preamble, planner: Planner, read: Callable[[Json], Chat]) -> None:
        """Keep the preamble's sketch, nominate what it shares with enough others, and count it for what it holds."""
        tenant, template, now = preamble.tenant, planner.encoder.template, self._clock()
        digester = Digester(Salts(self._vocabulary).for_warm_up(ACTOR))  # The same secret on every sidecar.
        sample = PreambleSample(tenant, preamble.body, preamble.api, read, template, digester)
        sighting = Sighting(tenant, sample.sketch, now + self._kept_seconds(tenant))
        self._sightings.add(sighting)
        self._exchange([sighting])
        nominees = self.nominees.get()
        known = {
            each.sketch: each.record.tokens for each in nominees.values() if each.status in ("pending", "rejected")
        }
        if found := self._finder.find(sample, planner, known):
            self._change(partial(self._nominate, found, _text_of(found, template.fingerprint)))
        for nominee in self.nominees.get().values():
            if nominee.status == "pending" and sample.sketch.holds(nominee.sketch):
                self._count(nominee)

    def erase(self, tenant: str) -> None:
        """Drop a tenant's sightings, and each nominee that too few others have sent."""
        self._sightings.drop(lambda sighting: sighting.tenant == tenant)
        self._finder.forget()
        self._exchange(erased=[tenant])
        if any(tenant in senders for senders in self._table.senders().values()):
            self._change(lambda: self._drop_senders(lambda name, _: name == tenant))

    def tidy(self, used: Collection[str]) -> None:
        """Drop what has expired, note which openings were `used` since the last call, and retire the idle ones."""
        if self._settings.nominates or any(self._sightings):
            self._exchange()
        if any(self._chores(self.nominees.get(), used)):
            self._change(lambda: self._do_chores(used))

    def _kept_seconds(self, tenant: str) -> float:
        return min(self._settings.policy(tenant).retention_seconds or math.inf, KEPT_SECONDS)

    def _exchange(self, own: Iterable[Sighting] = (), erased: Iterable[str] = ()) -> None:
        for sighting in self.exchange.swap(own, erased) if self.exchange else ():
            self._sightings.add(sighting)
        now = self._clock()
        self._sightings.drop(lambda sighting: sighting.expires_at <= now)

    def _nominate(self, found: FoundOpening, text: NomineeText) -> None:
        id_, now, nominees = chunk_id(PUBLIC, found.text), self._clock(), self._table.all()
        if (earlier := nominees.get(id_)) and earlier.status != "retired":
            return
        if earlier and self._settings.reference_tenants:  # One of them has sent it before.
            self._decisions.vouch(earlier, earlier.record.voucher or "")
            return
        pending = [nominee for nominee in nominees.values() if nominee.status == "pending"]
        if len(pending) >= MAX_PENDING:
            self._decisions.withdraw(min(pending, key=lambda each: (each.tenants(now), each.record.found_at)))
        record = NomineeRecord(
            sketch=found.sketch.encode(),
            min_tenants=self._settings.nominee_tenants,
            tokens=found.tokens,
            gained_tokens=found.gained_tokens,
            unarranged_tokens=found.unarranged_tokens,
            found_at=now,
            changed_at=now,
        )
        self._table.set_senders(id_, _senders({}, self._sightings.holding(found.sketch)))
        self._table.put(id_, record, text)
        AuditLog(self._vocabulary.database).record(ACTOR, "nominate", id_, PUBLIC)

    def _count(self, nominee: Nominee) -> None:
        """Add the tenants who have sent a pending nominee, and publish it if a reference tenant is among them."""
        sightings = self._sightings.holding(nominee.sketch)
        voucher = self._voucher(nominee, sightings)

        def write() -> None:
            current = self._table.all().get(nominee.id)
            if current and current.status == "pending":
                self._table.set_senders(nominee.id, _senders(current.senders, sightings))
                if voucher and (counted := self._table.all()[nominee.id]).is_waiting(self._clock()):
                    self._decisions.vouch(counted, voucher)

        if voucher or _senders(nominee.senders, sightings) != nominee.senders:
            self._change(write)

    def _voucher(self, nominee: Nominee, sightings: list[Sighting]) -> str | None:
        """A reference tenant's sketch that can publish the nominee. What looks sensitive always waits for a person."""
        ids = [each.sketch.id for each in sightings if each.tenant in self._settings.reference_tenants]
        if not ids or (text := self._table.text(nominee.id)) is None or text.sensitive:
            return None
        vouched = Counter(each.record.voucher for each in self.nominees.get().values() if each.status == "published")
        return next((id_ for id_ in ids if vouched[id_] < MAX_VOUCHED), None)

    def _drop_senders(self, is_gone: Callable[[str, float], bool]) -> None:
        for id_, senders in self._table.senders().items():
            if (kept := {name: until for name, until in senders.items() if not is_gone(name, until)}) != senders:
                self._table.set_senders(id_, kept)
                nominee = self._table.all().get(id_)
                if nominee and nominee.status == "pending" and len(kept) < nominee.record.min_tenants:
                    self._decisions.withdraw(nominee)

    def _do_chores(self, used: Collection[str]) -> None:
        for chore in dict.fromkeys(self._chores(self._table.all(), used)):  # Another process may have done some.
            chore()

    def _chores(self, nominees: dict[str, Nominee], used: Collection[str]) -> Iterable[Callable[[], None]]:
        now, idle_limit = self._clock(), self._settings.retire_seconds
        for nominee in nominees.values():
            status, age = nominee.status, now - nominee.record.changed_at
            if any(until <= now for until in nominee.senders.values()):
                yield self._drop_expired_senders
            elif status == "pending" and not nominee.senders and age > _REPLICATION_SECONDS:
                yield partial(self._decisions.withdraw, nominee)
            elif nominee.record.status == "pending" and status == "approved":  # Its text has been published by hand.
                yield partial(self._table.put, nominee.id, nominee.record.model_copy(update={"status": status}))
            elif status == "retired" and age > KEPT_SECONDS:
                yield partial(self._table.delete, nominee.id)
            elif status == "published" and nominee.id in used:
                if now - nominee.used_at > _USE_SLACK * idle_limit:
                    yield partial(self._table.set_used, nominee.id, now)
            elif status == "published" and now - max(nominee.used_at, self._started_at) > (1 + _USE_SLACK) * idle_limit:
                yield partial(self._decisions.retire, nominee)
        rejected = sorted((each.record.changed_at, each.id) for each in nominees.values() if each.status == "rejected")
        for _, id_ in rejected[:-MAX_REJECTED]:
            yield partial(self._table.delete, id_)

    def _drop_expired_senders(self) -> None:
        self._drop_senders(lambda _, until: until <= self._clock())


def _text_of(found: FoundOpening, template: str | None) -> NomineeText:
    spans = sensitive_spans(found.text)
    sensitive = [SensitiveText(kind=kind, **excerpt(found.text, *span)) for kind, span in spans.items()]
    outline = found.outline.to_json()
    return NomineeText(name=found.name, text=found.text, outline=outline, template=template, sensitive=sensitive)


def _senders(known: dict[str, float], sightings: list[Sighting]) -> dict[str, float]:
    """Each tenant that has sent a nominee, up to a limit, with the time until which it counts."""
    senders = dict(known)
    for tenant, _, expires_at in sightings:
        if tenant in senders or len(senders) < MAX_SENDERS:
            senders[tenant] = max(senders.get(tenant, 0), expires_at)
    return senders
