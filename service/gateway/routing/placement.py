"""Nested rendezvous hashing: an order of replicas that every sidecar works out alike."""

import hashlib
from collections.abc import Iterable, Sequence

from xxhash import xxh3_64_intdigest


class Placement:
    """Without `secret`, nobody can tell where a text or a tenant will land."""

    def __init__(self, replicas: Sequence[str], secret: bytes) -> None:
        self._secret = hashlib.blake2b(secret).digest()
        self._ids = [self.key("replica", replica.encode()).to_bytes(8) for replica in replicas]

    def key(self, kind: str, data: bytes, parent: int = 0) -> int:
        state = hashlib.blake2b(
            data, digest_size=8, key=self._secret, salt=parent.to_bytes(8, "little"), person=kind.encode()
        )
        return int.from_bytes(state.digest(), "little")

    def narrow(self, usable: list[int], levels: Iterable[tuple[int, int]]) -> tuple[list[int], list[int]]:
        """Each level, a key and a width, keeps that many of the replicas that the last one kept.

        Gives those that are left, and the others in the order in which to spill to them.
        """
        pool, rest = usable, list[int]()
        for key, width in levels:
            if width < len(pool):
                ranked = self.rank(pool, key)
                pool, rest = ranked[:width], ranked[width:] + rest
        return pool, rest

    def rank(self, pool: list[int], key: int) -> list[int]:
        """A replica that joins or leaves `pool` changes nothing in the order of the others."""
        return sorted(pool, key=lambda replica: xxh3_64_intdigest(self._ids[replica], key))
