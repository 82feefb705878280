"""The benchmark of failover, with real sidecars and mock backends."""

import sys
from pathlib import Path

from benchmarks.failover import CUT, demonstrate
from tests.service.sharing.support import server_program

BROKE = "error event backend_broke: the backend broke off before its reply was complete"


async def test_only_requests_in_flight_on_what_is_killed_fail(tmp_path, monkeypatch):
    server_program()
    monkeypatch.chdir(Path(__file__).parents[3])
    backend = [sys.executable, str(Path(__file__).with_name("slow_backend.py")), "{port}"]
    stages = await demonstrate(tmp_path, backend, flags=(), tenants=16, requests=20, tokens=20)
    assert [(set(stage.errors), stage.bystanders) for stage in stages] == [
        (set(), 0),
        ({BROKE}, 0),
        ({CUT}, 0),
        (set(), 0),
    ]
    assert min(stage.completed for stage in stages) >= 20
