import asyncio

import pytest

from service.cli import main
from tests.service.doctor.support import Visit
from tests.service.gateway.conftest import gateway, start_mock

__all__ = ["gateway", "start_mock"]


@pytest.fixture
def doctor(monkeypatch, capsys):
    """Runs the command on a URL, a test's client, or a gateway's scene, whose admin key it then takes."""
    chat = [{"role": "system", "content": "10 11"}, {"role": "user", "content": "12"}]
    monkeypatch.setattr("service.gateway.warmup.state._CHAT", chat)  # The tokenizer knows no words.
    monkeypatch.setattr("service.doctor.runner.POLL_SECONDS", 0.01)

    async def run(server, *flags, key="", as_json=True):
        if hasattr(server, "keys"):
            server, key = server.client, key or server.keys["admin"]
        monkeypatch.setenv("DOCTOR_KEY", key)
        url = server if isinstance(server, str) else str(server.make_url(""))
        capsys.readouterr()
        code = await asyncio.to_thread(main, ["doctor", url, *map(str, flags), *["--json"] * as_json])
        visit = Visit(code, *capsys.readouterr())
        assert not key or key[-12:] not in visit.out + visit.errors
        return visit

    return run
