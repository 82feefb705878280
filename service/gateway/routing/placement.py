"""Nested rendezvous hashing: an order of replicas that every sidecar works out alike."""

import hashlib
from collections.abc import Sequence

import numpy as np

from dedup.corpus.hashing import mix


class Placement:
    """Without `secret`, nobody can tell where a text or a tenant will land."""

    def __init__(self, replicas: Sequence[str], secret: bytes) -> None:
        self._secret = hashlib.blake2b(secret).digest()
        self._ids = np.array([self.key("replica", replica.encode()) for replica in replicas], dtype=np.uint64)

    def key(self, kind: str, data: bytes, parent: int = 0) -> int:
        state = hashlib.blake2b(
            data, digest_size=8, key=self._secret, salt=parent.to_bytes(8, "little"), person=kind.encode()
        )
        return int.from_bytes(state.digest(), "little")

    def narrow(self, usable: list[int], levels: Sequence[tuple[int, int]]) -> tuple[list[int], list[int]]:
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
        if len(pool) == 1:
            return pool
        scores = mix(self._ids ^ np.uint64(key)).tolist()
        return sorted(pool, key=scores.__getitem__)
