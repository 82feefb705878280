import functools

import pytest

from tests.service.gateway.mock import Mock
from tests.service.gateway.support import Scene
from tests.service.http.support import PATIENCE


@pytest.fixture
def start_mock(aiohttp_server):
    async def start(mock, port=None):
        mock.server = await aiohttp_server(mock.app(), port=port)
        mock.url = f"http://localhost:{mock.server.port}"  # aiohttp would keep no cookie from a bare address anyway.
        return mock

    return start


@pytest.fixture
def plans_in_threads(monkeypatch):
    """Short prompts are planned as long ones are, where a plan can be held up."""
    monkeypatch.setattr("service.gateway.proxy.relay.QUICK_BYTES", 0)


@pytest.fixture
def gateway(start_mock, serve, add_tenant):
    """A gateway before some mocks. `backend` goes into each one's table. Health is checked only on demand."""
    key_of = functools.cache(add_tenant)
    patient = {"health_seconds": 3600, "plan_seconds": PATIENCE}  # So that a busy machine skips no plan.

    async def start(*mocks, backend=None, **settings):
        mocks = [mock if hasattr(mock, "url") else await start_mock(mock) for mock in mocks or [Mock()]]
        keys = {name: key_of(name) for name in ("a", "b", "admin")}
        backends = [{"url": mock.url, **(backend or {})} for mock in mocks]
        scene = Scene(await serve(**{"backends": backends, **patient, **settings}), keys, mocks)
        scene.forget_probes()
        return scene

    return start
