"""The scheduler's account of what the workers hold. Every change to it is also a command to them."""

import itertools
import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from dedup.identity import PUBLIC
from service.connector.commands import Adopt, Command, Drop, Fetch, Key, Load, Report, Save, Unshare, Upload
from service.connector.openings import Openings

JOB_SECONDS = 60  # The longest that a warm-up waits for the fleet's store. Tenants' requests never do.


@dataclass
class _Job:
    keys: list[Key]
    deadline: float
    counts: list[int] = field(default_factory=list)


class Ledger:
    """Holds at most `capacity` blocks. Hits don't change it, so no tenant can learn from it what others send.

    `model` is the model's digest, or None if blocks are not shared with the fleet.
    """

    def __init__(self, capacity: int, workers: int, model: str | None) -> None:
        self.model = model
        self.epoch = secrets.token_hex(8)
        self.has_refused = False
        self._capacity = capacity
        self._workers = workers
        self._held: set[Key] = set()
        self._shared: set[Key] = set()
        self._commands: list[Command] = []
        self._jobs: dict[int, _Job] = {}
        self._uploads: list[int] = []
        self._numbers = itertools.count()

    def __contains__(self, key: Key) -> bool:
        return key in self._held

    def __len__(self) -> int:
        return len(self._held)

    def take_commands(self) -> list[Command]:
        commands, self._commands = self._commands, []
        return commands

    def load(self, request: str, blocks: dict[Key, int]) -> None:
        self._commands.append(Load(request, blocks))

    def save(self, blocks: dict[Key, int]) -> int:
        """Those that are missing, as far as there is room. Returns how many."""
        saved = {key: blocks[key] for key in self._wanted(blocks)}
        if saved:
            self._held.update(saved)
            self._commands.append(Save(saved))
        return len(saved)

    def upload(self, keys: Iterable[Key]) -> None:
        new = [key for key in keys if key in self._held and key not in self._shared]
        if new and self.model:
            self._shared.update(new)
            self._uploads.append(job := self._start(new))
            self._commands.append(Upload(job, self.model, new))

    def is_uploading(self) -> bool:
        for job in [job for job in self._uploads if self.is_over(job)]:
            self._uploads.remove(job)
            del self._jobs[job]
        return bool(self._uploads)

    def fetch(self, keys: Iterable[Key]) -> int | None:
        """Returns the job, if there is one. Nothing else may be saved or fetched until its `adopt`."""
        wanted = self._wanted(keys)
        if not (wanted and self.model):
            return None
        job = self._start(wanted)
        self._commands.append(Fetch(job, self.model, wanted))
        return job

    def is_over(self, job: int) -> bool:
        return len(self._jobs[job].counts) == self._workers or time.monotonic() > self._jobs[job].deadline

    def adopt(self, job: int, still_wanted: Iterable[Key]) -> None:
        fetch = self._jobs.pop(job)
        count = min(fetch.counts) if len(fetch.counts) == self._workers else 0
        keys = list(filter(set(still_wanted).__contains__, fetch.keys[:count]))
        self._held.update(keys)
        self._shared.update(keys)
        self._commands.append(Adopt(job, keys))

    def note(self, report: Report) -> None:
        for job, count in report.jobs:
            if job in self._jobs:
                self._jobs[job].counts.append(count)
        self.is_uploading()
        if lost := report.lost & self._held:
            self._drop(lost)
            self._renew()

    def keep_only(self, openings: Openings, adapters: set[str]) -> None:
        """Drop what is no longer published, and take what is no longer public out of the fleet's store."""
        blocks = openings.blocks
        withdrawn = [key for key in self._shared if key.prefix not in blocks or PUBLIC not in blocks[key.prefix].scopes]
        if withdrawn and self.model:
            self._commands.append(Unshare(self.model, withdrawn))
        self._shared.difference_update(withdrawn)
        if gone := {key for key in self._held if key.prefix not in blocks or key.adapter not in adapters}:
            self._drop(gone)
            if self.has_refused or openings.is_full:  # Other blocks fit now, or published ones had to make way.
                self._renew()

    def reset(self) -> None:
        """The weights may no longer be those of the files, so sharing ends too."""
        self._drop(set(self._held))
        self._shared.clear()
        self.model = None
        self._renew()

    def _wanted(self, keys: Iterable[Key]) -> list[Key]:
        return [key for key in keys if key not in self._held][: self._capacity - len(self._held)]

    def _start(self, keys: list[Key]) -> int:
        job = next(self._numbers)
        self._jobs[job] = _Job(keys, time.monotonic() + JOB_SECONDS)
        return job

    def _drop(self, keys: set[Key]) -> None:
        self._held -= keys
        self._commands.append(Drop(list(keys)))

    def _renew(self) -> None:
        """Have the gateways warm this replica again."""
        self.epoch, self.has_refused = secrets.token_hex(8), False
