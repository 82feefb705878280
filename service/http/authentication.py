"""Identifies the caller from a request's headers. Nothing in a body can choose the tenant."""

import asyncio
import hmac
import time

from aiohttp import web

from dedup import DedupError
from dedup.identity import require_name
from dedup.vocabulary import BusyError, Snapshot
from dedup.vocabulary.changes import KEYS
from dedup.vocabulary.connections import BUSY_SECONDS
from service.config.settings import Settings
from service.http.loopback import is_loopback, require_local_program
from service.protocol.errors import ApiError
from service.tenancy.accounts import ADMIN, LOCAL, Accounts, KeyRing
from service.tenancy.caller import Caller

_RETRY_SECONDS = 0.02


def is_keyless(settings: Settings, accounts: Accounts) -> bool:
    """Whether the server has no keys, and so trusts whoever reaches it. Raises `DedupError` if that is not loopback."""
    keyless = settings.tenant_header is None and settings.shared_state is None and not accounts.any_exist()
    if keyless and not is_loopback(settings.host):
        raise DedupError(
            f"{settings.db} has no tenants, so the server binds to loopback only, and not to {settings.host}: "
            "run `dedup tenant add NAME` first, or set tenant_header behind a proxy that authenticates"
        )
    return keyless


class Authenticator:
    """Maps an API key, or a trusted proxy's tenant header, to a `Caller`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._accounts = Accounts(settings.db)
        self._key_ring = Snapshot(self._accounts.database, self._accounts.key_ring, KEYS.__eq__)
        self.keyless = is_keyless(settings, self._accounts)  # Once false, it stays so.
        with_keys = [name for name, keys in self._accounts.valid_keys().items() if keys and name != ADMIN]
        self.tenants_at_start = [LOCAL] if self.keyless else with_keys

    async def identify(self, request: web.Request) -> Caller | None:
        """The caller, or None for a request without credentials. Wrong credentials raise `ApiError`."""
        if self.keyless and (await self.key_ring()).names:
            self.keyless = False
        if self.keyless:
            require_local_program(request)
            return self._caller(LOCAL, is_admin=True)
        header, key = self._settings.tenant_header, _key(request)
        if header and self._is_from_proxy(request, header, key):
            return self._caller(_named_tenant(request, header), is_admin=False)
        if not key:
            return None
        owner = (await self.key_ring()).owner(key)
        if owner is None:
            raise ApiError(401, "the API key is unknown, or has been revoked", code="invalid_api_key")
        return self._caller(owner, is_admin=owner == ADMIN)

    def could_call(self, tenant: str) -> bool:
        """Whether a request could ever have come from this tenant. Blocks."""
        return bool(self._settings.tenant_header) or tenant == LOCAL or tenant in self._key_ring.get_or_last().names

    async def key_ring(self, patience: float = BUSY_SECONDS) -> KeyRing:
        """The keys as last committed, and never older ones. Raises `UnavailableError` if they can't be known.

        It waits only if the file changed unseen and was then locked, since that change may have revoked a key.
        """
        deadline = time.monotonic() + patience
        while not self._key_ring.is_current():
            try:
                return await asyncio.to_thread(self._key_ring.get, 0)
            except BusyError:
                if time.monotonic() >= deadline:
                    raise
                await asyncio.sleep(_RETRY_SECONDS)
        return self._key_ring.last

    def refresh(self) -> None:
        """Read changed keys now, and not at the next request. Blocks."""
        if self._key_ring.get().names:
            self.keyless = False

    def close(self) -> None:
        self._accounts.close()

    def _is_from_proxy(self, request: web.Request, header: str, key: str) -> bool:
        if (proxy_key := self._settings.proxy_key) is None:
            return header in request.headers
        return hmac.compare_digest(key.encode(errors="replace"), proxy_key.get_secret_value().encode())

    def _caller(self, tenant: str, is_admin: bool) -> Caller:
        return Caller(tenant, is_admin, self._settings.policy(tenant))


def _key(request: web.Request) -> str:
    scheme, _, key = request.headers.get("Authorization", "").partition(" ")
    return (scheme.lower() == "bearer" and key.strip()) or request.headers.get("X-Api-Key", "")


def _named_tenant(request: web.Request, header: str) -> str:
    if header not in request.headers:  # The proxy's key is no tenant, or all its callers would share one cache.
        raise ApiError(401, f"the proxy's key needs the header {header}, which names the tenant", code="missing_tenant")
    name, *others = request.headers.getall(header)
    if others:  # A proxy that adds its own beside the client's.
        raise ApiError(400, f"the header {header} is given more than once")
    require_name(f"the header {header}", name)
    if name == ADMIN:
        raise ApiError(403, f"the header {header} can't name the admin, who needs the admin key")
    return name
