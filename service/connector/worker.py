"""A worker's half: holds its share of each block in host memory, and does as the scheduler says."""

import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch

from service.connector.commands import Adopt, Command, Drop, Fetch, Key, Load, Report, Save, Unshare, Upload
from service.connector.pages import Pages

if TYPE_CHECKING:
    from service.connector.fleet import Fleet

_log = logging.getLogger("vllm.token_dedup")


class Worker:
    """A block is never changed, and is in the store only once it is complete."""

    def __init__(self, pages: Pages, fleet: "Fleet | None") -> None:
        self.pages = pages
        self.blocks: dict[Key, torch.Tensor] = {}
        self._fleet = fleet
        self._loads: dict[str, bool] = {}
        self._lost: set[Key] = set()

    def begin_step(self, commands: Iterable[Command]) -> None:
        for command in commands:
            match command:
                case Load():
                    self._loads[command.request] = self._load(command)
                case Drop():
                    for key in command.keys:
                        self.blocks.pop(key, None)
                case Fetch() if self._fleet:
                    self._fleet.fetch(command)
                case Adopt() if self._fleet:
                    found = self._fleet.end_fetch(command.job)
                    self.blocks.update((key, found[key]) for key in command.keys)
                case Unshare() if self._fleet:
                    self._fleet.unshare(command)

    def end_step(self, commands: Iterable[Command]) -> None:
        """After the forward pass."""
        for command in commands:
            match command:
                case Save():
                    self._save(command)
                case Upload() if self._fleet:
                    self._fleet.upload(command, {key: self.blocks[key] for key in command.keys if key in self.blocks})

    def take_loads(self) -> dict[str, bool]:
        """The requests whose loads have ended, and whether each succeeded."""
        loads, self._loads = self._loads, {}
        return loads

    def take_report(self) -> Report | None:
        report, self._lost = Report(self._fleet.poll() if self._fleet else [], self._lost), set()
        return report if report.jobs or report.lost else None

    def close(self) -> None:
        if self._fleet:
            self._fleet.close()
        self.blocks.clear()

    def _load(self, load: Load) -> bool:
        if missing := load.blocks.keys() - self.blocks.keys():
            self._lost |= missing
            return False
        try:
            self.pages.write(list(load.blocks.values()), [self.blocks[key] for key in load.blocks])
        except RuntimeError as error:  # As torch reports a lack of memory.
            _log.warning("token-dedup can't load an opening, which is computed instead: %s", error)
            return False
        return True

    def _save(self, save: Save) -> None:
        try:
            self.blocks.update(zip(save.blocks, self.pages.read(list(save.blocks.values())), strict=True))
        except RuntimeError as error:
            _log.warning("token-dedup can't keep an opening: %s", error)
            self._lost.update(save.blocks)
