"""Works out who sent a request. Only its `cache_salt` can tell, and only if a gateway has sealed that salt."""

import time
from collections import OrderedDict
from pathlib import Path
from typing import NamedTuple

from dedup import VocabularyError
from dedup.vocabulary import open_nonblocking
from service.tenancy.modes import Modes
from service.tenancy.salts import Salts

REMEMBERED_SALTS = 10_000
SETTLED_NANOSECONDS = 100_000_000  # Two commits within one tick of the file system's clock can leave the same stamp.


class Sender(NamedTuple):
    """Who sent a request."""

    tenant: str | None = None  # None for a warm-up, and for a salt that no gateway sealed.
    is_served: bool = False  # Whether it gets blocks, which a tenant in `bypass` or `shadow` mode does not.
    is_warmup: bool = False


class SenderLookup:
    """Looks salts up in the vocabulary's file, without ever waiting for a writer.

    An answer is reused only while the file is unchanged, so a rotated salt or a new mode holds from the next request.
    """

    def __init__(self, path: Path) -> None:
        self._vocabulary = open_nonblocking(path)
        self._salts = Salts(self._vocabulary)
        self._modes = Modes(self._vocabulary)
        self._recent: OrderedDict[str | None, tuple[Sender, object]] = OrderedDict()  # With the file's stamp.

    def identify(self, salt: str | None) -> Sender | None:
        """The sender, or None while the file is being written."""
        sender, read_at = self._recent.get(salt, (Sender(), None))
        try:
            stamp = self._vocabulary.database.connections.stamp()
            if stamp != read_at:
                read_at = stamp if time.time_ns() - stamp.changed > SETTLED_NANOSECONDS else None
                sender = self._read(salt)
        except VocabularyError:
            return None
        if sender.tenant is not None:
            self._recent[salt] = sender, read_at
            self._recent.move_to_end(salt)
            if len(self._recent) > REMEMBERED_SALTS:
                self._recent.popitem(last=False)
        else:
            self._recent.pop(salt, None)
        return sender

    def last_known(self, salt: str | None) -> Sender:
        """For when the file stays locked. A tenant that missed its opening would miss its whole conversation too."""
        return self._recent[salt][0] if salt in self._recent else Sender()

    def close(self) -> None:
        self._vocabulary.close()

    def _read(self, salt: str | None) -> Sender:
        if self._salts.is_warm_up(salt):
            return Sender(is_served=True, is_warmup=True)
        tenant = self._salts.tenant_of(salt)
        return Sender(tenant, is_served=self._modes.of(tenant) == "on")
