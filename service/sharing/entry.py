"""One version of one row, as it travels."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import orjson

BATCH_ROWS = 2000
BATCH_BYTES = 2 * 2**20  # Passed by one row at most. So a large import holds up neither the server nor a revocation.


class Version(NamedTuple):
    rank: int
    tie: int

    @classmethod
    def decode(cls, encoded: bytes) -> Self:
        return cls(*map(int, encoded.split()))

    def encode(self) -> bytes:
        return b"%d %d" % self


@dataclass(frozen=True)
class Entry:
    """`row` is None for one that was deleted."""

    name: str
    version: Version
    row: dict[str, Any] | None

    @classmethod
    def decode(cls, encoded: bytes) -> Self:
        """Raises `ValueError`."""
        match orjson.loads(encoded):
            case [str(name), int(rank), int(tie), dict() | None as row]:
                return cls(name, Version(rank, tie), row)
        raise ValueError("it is not a name, a version and a row")

    def encode(self) -> bytes:
        """A chunk's text comes last, past the 128 bytes of an argument that the server's slow log keeps."""
        return orjson.dumps([self.name, *self.version, self.row])
