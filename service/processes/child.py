"""The supervisor's handle on one worker process."""

import asyncio
import os
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any

from service.processes.link import Link
from service.processes.messages import Assignment

EXIT_SECONDS = 10  # For a worker that has drained to end by itself.
# The worker finds modules where this process does, and not in the working directory.
COMMAND = (sys.executable, "-P", "-m", "service.processes.worker")


class Child:
    """A running worker, its link, and the socket on which it takes connections."""

    def __init__(self, process: asyncio.subprocess.Process, link: Link, handoff: socket.socket) -> None:
        self.process, self.link, self.handoff = process, link, handoff
        self.is_ready = False
        self.missed_polls = 0

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            self.process.kill()


@asynccontextmanager
async def spawned(assignment: Assignment, calls: Iterable[Callable[..., Any]]) -> AsyncIterator[Child]:
    """Start a worker, which may make `calls`. On exit it has ended. Raises `OSError` if there can be no process."""
    (our_link, its_link), (our_handoff, its_handoff), link = socket.socketpair(), socket.socketpair(), Link()
    with our_link, our_handoff:
        with its_link, its_handoff:
            ends = its_link.fileno(), its_handoff.fileno()
            process = await asyncio.create_subprocess_exec(
                *COMMAND,
                *map(str, ends),
                stdin=subprocess.PIPE,
                stdout=None if str(assignment.settings.access_log) == "-" else subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(path or os.curdir for path in sys.path)},
                pass_fds=ends,
                start_new_session=True,  # So that Ctrl-C reaches only the supervisor.
            )
        child = Child(process, link, our_handoff)
        try:
            assert process.stdin
            process.stdin.write(assignment.encoded())
            process.stdin.close()
            our_handoff.setblocking(False)
            await link.open(our_link, calls)
            yield child
        finally:
            await link.close()
            with suppress(TimeoutError):
                async with asyncio.timeout(EXIT_SECONDS if child.is_ready else 0):
                    await process.wait()
            child.kill()
            await process.wait()
