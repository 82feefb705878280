"""Gateways with shared state, before the same backends."""

from tests.service.gateway.mock import COMPLETIONS, Mock
from tests.service.gateway.support import Tenant
from tests.service.sharing.support import Server
from tests.support import ids, text


async def test_a_tenant_reaches_its_cache_through_either(gateway, add_tenant, tmp_path):
    keys = [add_tenant(f"tenant-{number}") for number in range(16)]
    with Server(tmp_path) as server:
        first = await gateway(*(Mock() for _ in range(8)), shared_state=server.url)
        second = await gateway(*first.mocks, shared_state=server.url, db=tmp_path / "second.db")
        for number, key in enumerate(keys):
            assert not await Tenant(first.client, key).hits(COMPLETIONS, text(ids(number, 100)))
        for number, key in reversed(list(enumerate(keys))):  # In another order, so that it sees another load.
            assert await Tenant(second.client, key).hits(COMPLETIONS, text(ids(number, 100)))
        for scene in (first, second):
            await scene.client.close()
