"""Tells LoRA adapters apart by their contents, since a name or a path can be given to other weights."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from dedup.identity import digest
from service.connector.log import log
from service.connector.scheduler.weights import UnknownWeightsError, changed_since, files_digest, weight_files

UNLOADED_SECONDS = 900  # vLLM tells a connector of no unloading, but the gateways' probes of that adapter stop.


class Adapter(NamedTuple):
    """A LoRA adapter, identified by its contents."""

    digest: str
    is_shareable: bool  # With other replicas: whether its files are sure to be what the workers have loaded.


BASE_MODEL = Adapter("", True)


class _HashedAdapter(NamedTuple):
    adapter: Adapter
    files: list[Path]
    stamps: list[tuple[int, int, int]]


class LoraRegistry:
    """The adapters that warm-ups have used, by name. `lora` is vLLM's `LoRARequest`, or None for the base model.

    Only a warm-up has an adapter's files hashed, in a thread. Any other request costs a `stat` of each file.
    """

    def __init__(self, started_at: float) -> None:
        self._started_at = started_at
        self._hasher = ThreadPoolExecutor(1, "dedup-adapters")
        self._by_name: dict[str, tuple[tuple[int, str], Future[_HashedAdapter | None]]] = {}
        self._last_warmup: dict[str, float] = {}

    def register(self, lora: Any) -> bool:
        """Start hashing the adapter if it is new, and return whether the hashing is done.

        An adapter that is loaded again under its name has a higher ID, and replaces the old one.
        """
        if lora is None:
            return True
        self._last_warmup[lora.lora_name] = time.monotonic()
        known = self._by_name.get(lora.lora_name)
        if known is None or known[0][0] < lora.lora_int_id:
            known = self._by_name[lora.lora_name] = _source(lora), self._hasher.submit(self._hash, lora)
        return known[1].done()

    def get(self, lora: Any) -> Adapter | None:
        """None if the adapter is unknown, or if its files have changed: the workers may then have either version."""
        if lora is None:
            return BASE_MODEL
        source, hashing = self._by_name.get(lora.lora_name, (None, None))
        hashed = hashing.result() if hashing and hashing.done() and source == _source(lora) else None
        try:
            return hashed.adapter if hashed and _stamps(hashed.files) == hashed.stamps else None
        except OSError:
            return None

    def forget_unloaded(self) -> bool:
        """Forget the adapters that no warm-up has used for a while, and return whether there were any."""
        unloaded = [name for name, when in self._last_warmup.items() if time.monotonic() - when > UNLOADED_SECONDS]
        for name in unloaded:
            del self._by_name[name], self._last_warmup[name]
        return bool(unloaded)

    def digests(self) -> set[str]:
        """The digests of the base model, and of the latest adapter of each name."""
        done = [hashing.result() for _, hashing in self._by_name.values() if hashing.done()]
        return {BASE_MODEL.digest, *(hashed.adapter.digest for hashed in done if hashed)}

    def close(self) -> None:
        self._hasher.shutdown(cancel_futures=True)

    def _hash(self, lora: Any) -> _HashedAdapter | None:
        try:
            files = weight_files(lora.lora_path, "adapter_config.json")
            stamps = _stamps(files)
            contents = files_digest(files)
            is_shareable = not changed_since(files, self._started_at)
        except (UnknownWeightsError, OSError) as error:
            log.warning("token-dedup bypasses the adapter %s: %s", lora.lora_name, error)
            return None
        load = "" if is_shareable else str(lora.lora_int_id)
        name = digest(contents=contents, fused=str(lora.is_3d_lora_weight), load=load)
        return _HashedAdapter(Adapter(name, is_shareable), files, stamps)


def _source(lora: Any) -> tuple[int, str]:
    return lora.lora_int_id, lora.lora_path


def _stamps(files: list[Path]) -> list[tuple[int, int, int]]:
    """What changes when a file is rewritten or replaced."""
    return [(status.st_ino, status.st_size, status.st_ctime_ns) for status in map(Path.stat, files)]
