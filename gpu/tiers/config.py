"""What the operator chooses about the tiers."""

import os
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from dedup import DedupError
from dedup.errors import require_int


@runtime_checkable
class SharedBytes(Protocol):
    """A cache that several engines reach, from any thread. It never raises, and gives back only what was put."""

    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, data: bytes) -> bool: ...

    def delete_under(self, *folders: str) -> bool:
        """Whether every key of the form FOLDER/NAME is known to be gone."""


@dataclass(frozen=True, kw_only=True)
class Tiers:
    """Blocks that leave the pool go to `host_tokens` of host memory, and from there to the folder `disk`.

    The folder takes `disk_bytes` at most, or else half of the free space. It belongs to one vocabulary: the blocks of
    chunks that aren't published are deleted. A tenant's own blocks go there only with `private_on_disk`.
    A public chunk that none of these holds is fetched from `fleet`, or else built and put there.
    """

    host_tokens: int = 0
    disk: str | os.PathLike[str] | None = None
    disk_bytes: int | None = None
    private_on_disk: bool = False
    fleet: SharedBytes | None = None

    def __post_init__(self) -> None:
        require_int("host_tokens", self.host_tokens, 0)
        if self.disk_bytes is not None:
            require_int("disk_bytes", self.disk_bytes, 1)
        if not isinstance(self.private_on_disk, bool):
            raise DedupError(f"private_on_disk must be True or False, not {self.private_on_disk!r}")
        if not isinstance(self.fleet, SharedBytes | None):
            raise DedupError(f"fleet must have get, put and delete_under, which a {type(self.fleet).__name__} lacks")
        if self.disk is None and (self.disk_bytes or self.private_on_disk):
            raise DedupError("disk_bytes and private_on_disk need disk, the folder for the blocks")
        if self.disk is not None and not (isinstance(self.disk, str | os.PathLike) and os.fspath(self.disk)):
            raise DedupError(f"disk must be the path of a folder, not {self.disk!r}")
