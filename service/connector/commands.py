"""What the scheduler tells the workers in a step, and what they answer. Every worker obeys all, in order."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Key(NamedTuple):
    adapter: str  # The digest of its contents, or "" for the base model.
    prefix: str  # The digest of all tokens up to the block's end.


@dataclass(frozen=True)
class Load:
    """From the store into vLLM's blocks of these numbers."""

    request: str
    blocks: dict[Key, int]


@dataclass(frozen=True)
class Save:
    """From vLLM's blocks into the store, after the step's forward pass."""

    blocks: dict[Key, int]


@dataclass(frozen=True)
class Drop:
    keys: list[Key]


@dataclass(frozen=True)
class Fetch:
    """From the fleet's store, up to the first that is missing. They are set aside until `Adopt`."""

    job: int
    model: str
    keys: list[Key]


@dataclass(frozen=True)
class Adopt:
    """Ends a fetch, finished or not. These of its blocks, which every worker has, enter the store."""

    job: int
    keys: list[Key]


@dataclass(frozen=True)
class Upload:
    """To the fleet's store, after the step's saves."""

    job: int
    model: str
    keys: list[Key]


@dataclass(frozen=True)
class Unshare:
    model: str
    keys: list[Key]


Command = Load | Save | Drop | Fetch | Adopt | Upload | Unshare


@dataclass
class Report:
    jobs: list[tuple[int, int]] = field(default_factory=list)  # Each that a worker ended, and how many blocks it moved.
    lost: set[Key] = field(default_factory=set)  # Blocks that a worker should have, and doesn't.
