"""The connector's worker, which holds its shard of each block in host memory."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch

from service.connector import metadata
from service.connector.log import log
from service.connector.worker.copier import BlockCopier

if TYPE_CHECKING:
    from service.connector.worker.remote import RemoteTransfers


class ConnectorWorker:
    """A worker's half of the connector, which carries out the scheduler's commands.

    `blocks` is the host store. A block enters it only once it is complete, and is never changed.
    """

    def __init__(self, copier: BlockCopier, remote: "RemoteTransfers | None") -> None:
        self.copier = copier
        self.blocks: dict[metadata.BlockKey, torch.Tensor] = {}
        self._remote = remote
        self._loads: dict[str, bool] = {}
        self._lost: set[metadata.BlockKey] = set()

    def execute(self, commands: Iterable[metadata.Command]) -> None:
        """Carry out a step's commands, in order. None depends on the step's forward pass."""
        for command in commands:
            match command:
                case metadata.LoadBlocks(request_id, block_ids):
                    self._loads[request_id] = self._load(block_ids)
                case metadata.DropBlocks(keys):
                    for key in keys:
                        self.blocks.pop(key, None)
                case metadata.StartFetch() if self._remote:
                    self._remote.start_fetch(command)
                case metadata.EndFetch(job, keys) if self._remote:
                    found = self._remote.end_fetch(job)
                    self.blocks.update((key, found[key]) for key in keys)
                case metadata.UnshareBlocks() if self._remote:
                    self._remote.unshare(command)
                case metadata.SaveBlocks(block_ids):
                    self._save(block_ids)
                case metadata.UploadBlocks(keys=keys) if self._remote:
                    self._remote.upload(command, {key: self.blocks[key] for key in keys if key in self.blocks})

    def take_loads(self) -> dict[str, bool]:
        """The requests whose loads have ended since the last call, and whether each succeeded."""
        loads, self._loads = self._loads, {}
        return loads

    def take_report(self) -> metadata.WorkerReport | None:
        """What has happened since the last call, if anything."""
        report, self._lost = metadata.WorkerReport(self._remote.poll() if self._remote else [], self._lost), set()
        return report if report.jobs or report.lost else None

    def close(self) -> None:
        if self._remote:
            self._remote.close()
        self.blocks.clear()

    def _load(self, block_ids: dict[metadata.BlockKey, int]) -> bool:
        if missing := block_ids.keys() - self.blocks.keys():
            self._lost |= missing
            return False
        try:
            self.copier.write(list(block_ids.values()), [self.blocks[key] for key in block_ids])
        except RuntimeError as error:  # How torch reports that it is out of memory.
            log.warning("token-dedup can't load an opening, which is computed instead: %s", error)
            return False
        return True

    def _save(self, block_ids: dict[metadata.BlockKey, int]) -> None:
        try:
            self.blocks.update(zip(block_ids, self.copier.read(list(block_ids.values())), strict=True))
        except RuntimeError as error:
            log.warning("token-dedup can't keep an opening: %s", error)
            self._lost.update(block_ids)
