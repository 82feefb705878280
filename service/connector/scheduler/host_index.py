"""The scheduler's index of the blocks that the workers hold in host memory."""

import itertools
import time
from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from service.connector import metadata
from service.connector.log import log
from service.connector.metadata import BlockKey
from service.connector.scheduler.openings import OpeningTree

JOB_SECONDS = 60  # The longest that a warm-up waits for the remote store. Tenants' requests never wait for it.


@dataclass
class _RemoteJob:
    """A fetch or an upload, which every worker carries out for its own shard."""

    keys: list[BlockKey]
    deadline: float
    moved: list[int] = field(default_factory=list)  # How many blocks, for each worker that has finished.


class HostBlockIndex:
    """Which blocks are in the workers' host stores. Every change queues a command to the workers.

    They hold the published blocks that the budget for pins has no room for, and pinned ones on their way to or from
    the remote store. Cache hits change nothing here. Until `enable`, there is no room.
    """

    def __init__(self) -> None:
        self.capacity = 0
        self.model: str | None = None  # The model's digest, if blocks are shared through the remote store.
        self._workers = 0
        self._held: set[BlockKey] = set()
        self._shared: set[BlockKey] = set()
        self._commands: list[metadata.Command] = []
        self._jobs: dict[int, _RemoteJob] = {}
        self._uploads: list[int] = []
        self._job_ids = itertools.count()

    def __contains__(self, key: BlockKey) -> bool:
        return key in self._held

    def __len__(self) -> int:
        return len(self._held)

    def enable(self, capacity: int, workers: int, model: str | None) -> None:
        self.capacity, self._workers, self.model = capacity, workers, model

    def take_commands(self) -> list[metadata.Command]:
        commands, self._commands = self._commands, []
        return commands

    def load(self, request_id: str, block_ids: dict[BlockKey, int]) -> None:
        self._commands.append(metadata.LoadBlocks(request_id, block_ids))

    def save(self, block_ids: dict[BlockKey, int]) -> list[int]:
        """Save the blocks that are missing, as far as there is room, and return their IDs."""
        if saved := {key: block_ids[key] for key in self._missing_that_fit(block_ids)}:
            self._held.update(saved)
            self._commands.append(metadata.SaveBlocks(saved))
        return list(saved.values())

    def unshared(self, keys: Iterable[BlockKey]) -> list[BlockKey]:
        return [key for key in keys if key not in self._shared]

    def upload(self, keys: Iterable[BlockKey]) -> None:
        """Upload those of the blocks that are held, and not yet in the remote store."""
        new = [key for key in self.unshared(keys) if key in self._held]
        if new and self.model:
            self._shared.update(new)
            self._uploads.append(job := self._start_job(new))
            self._commands.append(metadata.UploadBlocks(job, self.model, new))

    def is_uploading(self) -> bool:
        """Whether any upload is under way. Those that are done are forgotten."""
        for job in [job for job in self._uploads if self.is_done(job)]:
            self._uploads.remove(job)
            del self._jobs[job]
        return bool(self._uploads)

    def start_fetch(self, keys: Iterable[BlockKey]) -> int | None:
        """Fetch the missing blocks, and return the job, if any. Nothing may be saved or fetched until `end_fetch`."""
        wanted = self._missing_that_fit(keys)
        if not (wanted and self.model):
            return None
        job = self._start_job(wanted)
        self._commands.append(metadata.StartFetch(job, self.model, wanted))
        return job

    def is_done(self, job: int) -> bool:
        """Whether every worker has finished the job, or its time is up."""
        return len(self._jobs[job].moved) == self._workers or time.monotonic() > self._jobs[job].deadline

    def end_fetch(self, job: int, still_wanted: Iterable[BlockKey]) -> None:
        """Keep the blocks that every worker has downloaded, and that are still wanted."""
        fetch = self._jobs.pop(job)
        count = min(fetch.moved) if len(fetch.moved) == self._workers else 0
        keys = list(filter(set(still_wanted).__contains__, fetch.keys[:count]))
        self._held.update(keys)
        self._shared.update(keys)
        self._commands.append(metadata.EndFetch(job, keys))

    def update(self, report: metadata.WorkerReport) -> bool:
        """Record the jobs that have ended, and return whether a worker has lost a block, which all then drop."""
        for job, count in report.jobs:
            if job in self._jobs:
                self._jobs[job].moved.append(count)
        self.is_uploading()
        self._shared -= report.lost
        return self._drop(report.lost & self._held)

    def keep_only(self, openings: OpeningTree, adapters: Container[str]) -> bool:
        """Unshare what is no longer public. Drop other text's and other adapters' blocks, and say if there were any."""
        withdrawn = [key for key in self._shared if not openings.is_public(key.prefix)]
        if withdrawn and self.model:
            self._commands.append(metadata.UnshareBlocks(self.model, withdrawn))
        self._shared.difference_update(withdrawn)
        return self._drop({k for k in self._held if k.prefix not in openings.blocks or k.adapter not in adapters})

    def drop_spare(self, pinned: Container[BlockKey]) -> None:
        """Drop the blocks that are pinned too, unless an upload still needs their memory."""
        if not self.is_uploading():
            self._drop({key for key in self._held if key in pinned})

    def cancel_saves(self) -> None:
        """Withdraw the saves that have not been sent, whose blocks vLLM is about to take back."""
        saves = [command for command in self._commands if isinstance(command, metadata.SaveBlocks)]
        self._commands = [command for command in self._commands if command not in saves]
        for save in saves:
            self._held.difference_update(save.block_ids)
            self._shared.difference_update(save.block_ids)

    def reset(self) -> None:
        """Drop every block. The weights may no longer be those of the files, so sharing ends too."""
        self._drop(set(self._held))
        self._shared.clear()
        if self.model:
            log.warning("token-dedup shares no more blocks with other replicas, since the weights may have changed")
        self.model = None

    def _missing_that_fit(self, keys: Iterable[BlockKey]) -> list[BlockKey]:
        return [key for key in keys if key not in self._held][: self.capacity - len(self._held)]

    def _start_job(self, keys: list[BlockKey]) -> int:
        job = next(self._job_ids)
        self._jobs[job] = _RemoteJob(keys, time.monotonic() + JOB_SECONDS)
        return job

    def _drop(self, keys: set[BlockKey]) -> bool:
        if keys:
            self._held -= keys
            self._commands.append(metadata.DropBlocks(list(keys)))
        return bool(keys)
