import asyncio
import functools
from contextlib import AsyncExitStack, ExitStack

import pytest

from tests.service.gateway.conftest import start_mock  # noqa: F401
from tests.service.gateway.mock import Mock
from tests.service.http.support import running
from tests.service.processes.support import Family

# The supervisor's clock runs faster, so that a test need not wait for it.
HASTY = """
import sys
from service.cli import main
from service.processes import supervisor
supervisor.POLL_SECONDS, supervisor.RESTART_SECONDS, supervisor.MAX_MISSED_POLLS = {poll_seconds}, 0.05, {missed_polls}
status = main()
assert "torch" not in sys.modules
sys.exit(status)
"""


@pytest.fixture
async def family(start_mock, add_tenant, db, tmp_path):  # noqa: F811
    """A real gateway of two workers before some mocks. `settings` is TOML. Without a tokenizer, it starts quickly."""
    key_of = functools.cache(add_tenant)
    async with AsyncExitStack() as sessions:
        with ExitStack() as processes:

            async def start(*mocks, settings="", poll_seconds=1, missed_polls=30):
                mocks = [await start_mock(mock) for mock in mocks or [Mock()]]
                keys = {name: key_of(name) for name in ("a", "b", "admin")}
                (config := tmp_path / "dedup.toml").write_text(f"plan_seconds = 60\n{settings}")
                flags = ("--backend", *(mock.url for mock in mocks), "--db", db, "--config", config, "--workers", 2)
                program = ("-c", HASTY.format(poll_seconds=poll_seconds, missed_polls=missed_polls))
                process = await asyncio.to_thread(processes.enter_context, running(*flags, program=program))
                started = Family(process, keys, mocks, sessions)
                processes.callback(started.kill_workers)
                return started

            yield start
