"""What the two halves exchange in a step: the scheduler's commands, and each worker's report.

Every worker carries out every command, in order, so all of them hold their shards of the same blocks. The *host store*
is a worker's host memory. The *remote store* is the Valkey or Redis that replicas share. A *block ID* is vLLM's
number for a block of its KV cache.
"""

from dataclasses import dataclass, field
from typing import NamedTuple


class BlockKey(NamedTuple):
    """What identifies a block's KV under one model."""

    adapter: str  # The digest of the LoRA adapter's contents, or "" for the base model.
    prefix: str  # The digest of all tokens up to the block's end.


@dataclass(frozen=True)
class LoadBlocks:
    """Copy blocks from the host store into a request's blocks of the KV cache."""

    request_id: str
    block_ids: dict[BlockKey, int]


@dataclass(frozen=True)
class SaveBlocks:
    """Copy blocks from the KV cache into the host store. An earlier step computed them."""

    block_ids: dict[BlockKey, int]


@dataclass(frozen=True)
class DropBlocks:
    """Free blocks of the host store."""

    keys: list[BlockKey]


@dataclass(frozen=True)
class StartFetch:
    """Download blocks from the remote store, up to the first that is missing. They are set aside until `EndFetch`."""

    job: int
    model: str
    keys: list[BlockKey]


@dataclass(frozen=True)
class EndFetch:
    """End a fetch, finished or not. `keys`, which every worker has downloaded, enter the host store."""

    job: int
    keys: list[BlockKey]


@dataclass(frozen=True)
class UploadBlocks:
    """Copy blocks from the host store to the remote store."""

    job: int
    model: str
    keys: list[BlockKey]


@dataclass(frozen=True)
class UnshareBlocks:
    """Delete blocks from the remote store."""

    model: str
    keys: list[BlockKey]


Command = LoadBlocks | SaveBlocks | DropBlocks | StartFetch | EndFetch | UploadBlocks | UnshareBlocks


@dataclass
class WorkerReport:
    """What has happened in one or more workers since their last report."""

    jobs: list[tuple[int, int]] = field(default_factory=list)  # Each job that ended, and how many blocks it moved.
    lost: set[BlockKey] = field(default_factory=set)  # Blocks that a worker should have, and doesn't.
