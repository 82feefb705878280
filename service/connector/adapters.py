"""Tells LoRA adapters apart by their contents, since a name or a path can be given to other weights."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from dedup.identity import digest
from service.connector.identity import UnknownWeightsError, changed_since, files_digest, weight_files

_log = logging.getLogger("vllm.token_dedup")


class Adapter(NamedTuple):
    digest: str
    is_shared: bool  # Whether its files are sure to be what the workers have loaded.


BASE_MODEL = Adapter("", True)


@dataclass(frozen=True)
class _Examined:
    adapter: Adapter
    files: list[Path]
    stamps: list[tuple[int, int, int]]


class Adapters:
    """Only a warm-up has an adapter read, and in a thread. Any other request costs a `stat` of its files."""

    def __init__(self, started_at: float) -> None:
        self._started_at = started_at
        self._reader = ThreadPoolExecutor(1, "dedup-adapters")
        self._by_name: dict[str, tuple[tuple[int, str], Future[_Examined | None]]] = {}

    def examine(self, lora: Any) -> bool:
        """Returns whether that is done. A name that is loaded again has a new number, and replaces the old one."""
        if lora is None:
            return True
        known = self._by_name.get(lora.lora_name)
        if known is None or known[0][0] < lora.lora_int_id:
            known = self._by_name[lora.lora_name] = _source(lora), self._reader.submit(self._read, lora)
        return known[1].done()

    def of(self, lora: Any) -> Adapter | None:
        """None for one that is unknown, or whose files have changed: the workers may then have either version."""
        if lora is None:
            return BASE_MODEL
        source, reading = self._by_name.get(lora.lora_name, (None, None))
        examined = reading.result() if reading and reading.done() and source == _source(lora) else None
        try:
            return examined.adapter if examined and _stamps(examined.files) == examined.stamps else None
        except OSError:
            return None

    def current(self) -> set[str]:
        done = [reading.result() for _, reading in self._by_name.values() if reading.done()]
        return {BASE_MODEL.digest, *(examined.adapter.digest for examined in done if examined)}

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)

    def _read(self, lora: Any) -> _Examined | None:
        try:
            files = weight_files(lora.lora_path, "adapter_config.json")
            stamps = _stamps(files)
            contents = files_digest(files)
            is_shared = not changed_since(files, self._started_at)
        except (UnknownWeightsError, OSError) as error:
            _log.warning("token-dedup bypasses the adapter %s: %s", lora.lora_name, error)
            return None
        load = "" if is_shared else str(lora.lora_int_id)
        name = digest(contents=contents, fused=str(lora.is_3d_lora_weight), load=load)
        return _Examined(Adapter(name, is_shared), files, stamps)


def _source(lora: Any) -> tuple[int, str]:
    return lora.lora_int_id, lora.lora_path


def _stamps(files: list[Path]) -> list[tuple[int, int, int]]:
    return [(status.st_ino, status.st_size, status.st_ctime_ns) for status in map(Path.stat, files)]
