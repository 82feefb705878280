"""A real Valkey or Redis on loopback, and files that are stepped by hand."""

import os
import shutil
import signal
import subprocess
import time
from contextlib import closing, contextmanager

import pytest
import redis

from benchmarks.loopback import free_port
from dedup import Vocabulary
from service.config.settings import Policy
from service.sharing.mirror import Mirror
from service.sharing.tables import TABLES
from service.tenancy.accounts import ADMIN, Accounts
from service.tenancy.caller import Caller
from service.tenancy.chunk_access import ChunkAccess
from service.tenancy.salts import Salts
from tests.service.http.support import PATIENCE

PASSWORD = "open-sesame"


def server_program():
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    found = shutil.which("valkey-server") or shutil.which("redis-server")
    return found or give_up("needs valkey-server or redis-server on the PATH")


class Server:
    """It saves only when told to, so it comes back empty, or as it was at `client.save()`."""

    def __init__(self, folder, **options):
        self._program, self._options = server_program(), options
        self.folder = folder
        self.port = free_port()
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url, protocol=2)

    def start(self):
        options = {"bind": "127.0.0.1", "port": self.port, "dir": self.folder, "requirepass": PASSWORD, "save": ""}
        options |= {"rdbcompression": "no", "unixsocket": self.folder / "socket", "masterauth": PASSWORD}
        options |= {"repl-diskless-sync-delay": 0, "logfile": self.folder / "log", **self._options}
        flags = [str(part) for name, value in options.items() for part in (f"--{name}", value)]
        self._process = subprocess.Popen([self._program, *flags])
        wait_until(self._answers)

    def stop(self):
        self._process.kill()
        self._process.wait()

    @contextmanager
    def away(self):
        self.stop()
        yield
        self.start()

    @contextmanager
    def frozen(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def everything(self):
        """All that it holds, as the bytes of a snapshot."""
        self.client.save()
        return (self.folder / "dump.rdb").read_bytes()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self.client.close()

    def _answers(self):
        assert self._process.poll() is None, (self.folder / "log").read_text()
        try:
            return self.client.ping()
        except redis.ConnectionError:
            return False


class Site:
    """One sidecar's file. It hears nothing, and so is cut off, until it is passed to `sync`."""

    def __init__(self, url, path):
        self.url, self.path = url, path
        self.vocabulary = Vocabulary(path)
        self.accounts = Accounts(path)
        self.salts = Salts(self.vocabulary)
        self.mirror = None

    def join(self):
        if self.mirror:
            self.mirror.close()
        self.mirror = Mirror(self.url, self.path)

    def erase(self, tenant):
        ChunkAccess(self.vocabulary, Caller(ADMIN, True, Policy())).erase(tenant)

    def texts(self):
        return {chunk.text for chunk in self.vocabulary.chunks()}

    def rows(self):
        return {name: set(self.vocabulary.database.run(f"SELECT * FROM {name}")) for name in TABLES}

    def close(self):
        with self.vocabulary, closing(self.accounts):
            if self.mirror:
                self.mirror.close()


def sync(*sites):
    """There and back, so that each hears all the others."""
    for site in (*sites, *reversed(sites[:-1])):
        if site.mirror is None:
            site.join()
        site.mirror.catch_up()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
