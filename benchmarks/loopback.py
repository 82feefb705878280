"""Sidecars, backends and the server of their shared state, as processes on loopback."""

import asyncio
import os
import random
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

_START_SECONDS = 600
_PORTS = range(10_000, 30_000)  # Below those that the kernel gives to connections, and to servers that ask for port 0.


def free_port() -> int:
    """A port for a server that is about to start, which the kernel won't hand to anyone else meanwhile."""
    for port in random.SystemRandom().sample(_PORTS, 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise SystemExit("found no port to listen on at 127.0.0.1")


@dataclass
class Process:
    port: int
    popen: subprocess.Popen[bytes]
    log: Path

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def kill(self) -> None:
        self.popen.kill()
        self.popen.wait()

    async def answers(self, question: bytes = b"GET /health HTTP/1.0\r\n\r\n", answer: bytes = b" 200 ") -> Self:
        deadline = time.monotonic() + _START_SECONDS
        while self.popen.poll() is None and time.monotonic() < deadline:
            with suppress(ConnectionError):
                reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
                try:
                    writer.write(question)
                    if answer in await reader.readline():
                        return self
                finally:
                    writer.close()
            await asyncio.sleep(0.05)
        raise SystemExit(f"{self.popen.args} did not start:\n{self.log.read_text()[-2000:]}")


class Loopback:
    """Leaving the `with` block kills all that it started."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._processes: list[Process] = []

    async def state_server(self, port: int | None = None) -> Process:
        program = shutil.which("valkey-server") or shutil.which("redis-server")
        if program is None:
            raise SystemExit("this needs valkey-server or redis-server on the PATH")
        command = [program, "--bind", "127.0.0.1", "--port", "{port}", "--save", "", "--dir", str(self.folder)]
        return await self.start(command, port).answers(b"PING\r\n", b"PONG")

    async def sidecar(self, name: str, state_server: Process, *flags: str) -> Process:
        command = [sys.executable, "-m", "service", "serve", "--port", "{port}", "--db", str(self.db(name)), *flags]
        return await self.start(command, DEDUP_SHARED_STATE=f"redis://127.0.0.1:{state_server.port}").answers()

    def db(self, name: str) -> Path:
        return self.folder / f"{name}.db"

    def start(self, command: Sequence[str], port: int | None = None, **settings: str) -> Process:
        """`{port}` in the command stands for a free port, and `{folder}` for a temporary folder."""
        port = port or free_port()
        words = [word.replace("{port}", str(port)).replace("{folder}", str(self.folder)) for word in command]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("DEDUP_")} | settings
        log = self.folder / f"{port}.log"
        with log.open("ab") as output:
            popen = subprocess.Popen(words, stdout=output, stderr=output, env=environment)
        self._processes.append(Process(port, popen, log))
        return self._processes[-1]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()
