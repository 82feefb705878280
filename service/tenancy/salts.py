"""The `cache_salt` that a backend gets for each tenant. Changing a digest here empties every backend's cache."""

import hmac
import re
import secrets
from dataclasses import dataclass, field

from dedup import Vocabulary
from dedup.identity import digest, require_name
from service.tenancy.gateway_table import GatewayTable

# Rows of the table `gateway`.
_SECRET = "salt-secret"
_EPOCH = "salt-epoch:"  # Before a tenant's name. Absent until its first rotation.
_OWNER = "salt-owner:"  # Before a handle, which stands for a tenant: a name might exceed a salt's length limit.

_PART = 32
_FORM = re.compile("d1-([0-9a-f]{32})-([0-9a-f]{32})-([0-9a-f]{32})")  # Version, handle, narrowing, seal.
_WARM_UP = "0" * _PART  # In place of a tenant's handle.


@dataclass(frozen=True)
class SaltMaker:
    """Makes one tenant's salts without reading the file. The tenant's next rotation outdates it."""

    secret: str = field(repr=False)
    handle: str
    epoch: str = field(repr=False)

    @classmethod
    def one_off(cls) -> "SaltMaker":
        """A maker with a random secret. Its salts belong to no tenant, and so share no cache."""
        return cls(secrets.token_hex(32), secrets.token_hex(_PART // 2), "")

    def salt(self, narrowing: str | None = None) -> str:
        narrowed = self.sign() if narrowing is None else self.sign(narrowing=narrowing)
        return f"d1-{self.handle}-{narrowed}-{_seal(self.secret, self.handle, narrowed, self.epoch)}"

    def sign(self, **fields: str) -> str:
        """A digest that only this tenant's sidecars can make, until its next rotation."""
        return _keyed(self.secret, handle=self.handle, epoch=self.epoch, **fields)


class Salts:
    """Makes and verifies tenants' salts.

    A salt is an HMAC, so it names nobody, and only a holder of the vocabulary's file can make one.
    Every call reads the file, so another process's rotation holds at once. Only making a salt may write to it: the
    secret once, and a row for each new tenant. Safe between threads.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._table = GatewayTable(vocabulary.database)

    def for_tenant(self, tenant: str, narrowing: str | None = None) -> str:
        """A tenant's salt. Each `narrowing`, such as an end user's ID, gives it another, with a separate cache."""
        return self.maker(tenant).salt(narrowing)

    def maker(self, tenant: str) -> SaltMaker:
        maker = self.unrecorded_maker(tenant)
        if self._table.get(_OWNER + maker.handle) is None:
            self._table.setdefault(_OWNER + maker.handle, tenant)
        return maker

    def unrecorded_maker(self, tenant: str) -> SaltMaker:
        """The same maker, without writing a new tenant's row. Until `maker` has, `tenant_of` won't know its salts."""
        require_name("a tenant", tenant)
        secret = self._secret()
        return SaltMaker(secret, _keyed(secret, tenant=tenant), self._epoch(tenant))

    def tenant_of(self, salt: object) -> str | None:
        """The tenant whose current salt this is, or None for any other value."""
        parts = _FORM.fullmatch(salt) if isinstance(salt, str) else None
        if parts is None:
            return None
        tenant, epoch, secret = self._table.follow(_OWNER + parts[1], _EPOCH, _SECRET)  # vLLM's scheduler waits for it.
        return tenant if tenant and _is_sealed(parts, secret, epoch or "") else None

    def for_warm_up(self, narrowing: str | None = None) -> str:
        """The salt of warm-up requests, which hold only published text. It never equals a tenant's salt."""
        return SaltMaker(self._secret(), _WARM_UP, "").salt(narrowing)

    def is_warm_up(self, salt: object) -> bool:
        parts = _FORM.fullmatch(salt) if isinstance(salt, str) else None
        return parts is not None and parts[1] == _WARM_UP and _is_sealed(parts, self._table.get(_SECRET), "")

    def rotate(self, tenant: str) -> None:
        """Change the tenant's salts, which makes all that backends have cached under the old ones unreachable."""
        require_name("a tenant", tenant)
        # Random rather than counted, so that the earlier salts can't be worked out again.
        self._table.set(_EPOCH + tenant, secrets.token_hex(16))

    def _secret(self) -> str:
        return self._table.get(_SECRET) or self._table.setdefault(_SECRET, secrets.token_hex(32))

    def _epoch(self, tenant: str) -> str:
        return self._table.get(_EPOCH + tenant) or ""


def _is_sealed(parts: re.Match[str], secret: str | None, epoch: str) -> bool:
    return secret is not None and hmac.compare_digest(parts[3], _seal(secret, parts[1], parts[2], epoch))


def _seal(secret: str, handle: str, narrowed: str, epoch: str) -> str:
    return _keyed(secret, sealed=handle, narrowed=narrowed, epoch=epoch)


def _keyed(secret: str, **fields: str) -> str:
    return hmac.digest(secret.encode(), digest(**fields).encode(), "sha256").hex()[:_PART]
