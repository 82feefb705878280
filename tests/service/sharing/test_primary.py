"""A failover of the server, from one real process to another, and a server in cluster mode."""

import socket
from contextlib import closing

import pytest

from benchmarks.loopback import free_port
from service.config.settings import Policy
from service.protocol.errors import ApiError
from service.sharing import blocks, rates
from service.sharing.connection import ServerRefusalError
from service.sharing.mirror import Mirror
from service.tenancy.caller import Caller
from tests.service.http.support import PATIENCE
from tests.service.sharing.support import PASSWORD, Server, Site, sync, wait_until


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(blocks, "_PAUSE_SECONDS", 0)
    monkeypatch.setattr(rates, "_PAUSE_SECONDS", 0)
    monkeypatch.setattr(rates, "_PATIENCE_SECONDS", PATIENCE)


class Pair:
    """Two servers, and a URL. With `moves`, its name leads to the primary of the day, and no replica knows the way."""

    def __init__(self, primary, standby, moves):
        self.primary, self.standby, self._moves = primary, standby, moves
        self.url = f"valkey://:{PASSWORD}@{'primary.test' if moves else '127.0.0.1'}:{primary.port}/1"

    def fail_over(self):
        self.primary, self.standby = self.standby, self.primary
        self.primary.client.replicaof("NO", "ONE")
        self.standby.client.replicaof("127.0.0.1", self.standby.port if self._moves else self.primary.port)

    def stored(self, pattern):
        with closing(type(self.primary.client).from_url(f"{self.primary.url}/1", protocol=2)) as client:
            return client.keys(pattern)


@pytest.fixture(params=[True, False], ids=["by name", "by address"])
def pair(request, server, tmp_path_factory, monkeypatch):
    look_up = socket.getaddrinfo

    def resolve(host, port, *rest):
        return look_up(*(("127.0.0.1", pair.primary.port) if host == "primary.test" else (host, port)), *rest)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    with Server(tmp_path_factory.mktemp("standby")) as standby:
        yield (pair := Pair(server, standby, request.param))


def test_a_revocation_spreads_after_each_failover(pair, tmp_path):
    with closing(Site(pair.url, tmp_path / "a.db")) as a, closing(Site(pair.url, tmp_path / "b.db")) as b:
        for tenant in ("red", "blue"):
            a.accounts.add(tenant, "test")
            sync(a, b)
            before = b.rows()
            pair.fail_over()
            a.accounts.revoke(tenant, "test")
            for _ in range(2):  # The first exchange meets the replica.
                sync(a, b)
            assert (a.mirror.failure, b.mirror.failure) == (None, None)
            assert b.rows() == a.rows() != before


def test_blocks_are_shared_again(pair):
    with closing(blocks.Blocks(pair.url, timeout_seconds=PATIENCE)) as store:
        assert store.put("a", b"old")
        pair.fail_over()
        assert not store.delete_under("folder")  # The replica has no such key, but the primary may.
        assert (store.put("b", b"new"), store.get("b")) == (True, b"new")
    assert pair.stored("*") == [b"dedup:blocks:1:b"]


async def test_rate_limits_are_shared_again(pair):
    both = [rates.SharedRateLimits(pair.url, lambda: True) for _ in range(2)]
    for round_ in range(2):
        for limits in both:
            await limits.admit(Caller("other", False, Policy(requests_per_minute=100)))
        if not round_:
            pair.fail_over()
    caller = Caller("acme", False, Policy(requests_per_minute=1))
    await both[0].admit(caller)
    with pytest.raises(ApiError, match="past its limit"):
        await both[1].admit(caller)
    assert [limits.unshared_charges for limits in both] == [1, 1]
    for limits in both:
        await limits.close()


def test_when_the_followed_primary_dies_the_named_server_is_used_again(server, tmp_path_factory, caplog):
    with (
        Server(tmp_path_factory.mktemp("primary")) as primary,
        closing(blocks.Blocks(server.url, timeout_seconds=PATIENCE)) as store,
    ):
        server.client.replicaof("127.0.0.1", primary.port)
        assert [store.put("a", b"x") for _ in range(2)] == [False, True]
        assert f"its primary at 127.0.0.1:{primary.port} is used" in caplog.text
        primary.stop()
        server.client.replicaof("NO", "ONE")
        assert [store.put("b", b"x") for _ in range(2)] == [False, True]
    assert server.client.exists("dedup:blocks:1:b")


@pytest.mark.parametrize(("has_slots", "database"), [(True, ""), (False, ""), (False, "/1")])
def test_a_cluster_is_refused_by_name(tmp_path, has_slots, database):
    options = {"cluster-enabled": "yes", "cluster-port": free_port()}
    with Server(tmp_path, **options) as server:
        if has_slots:
            server.client.execute_command("CLUSTER ADDSLOTSRANGE", 0, 16_383)
            wait_until(lambda: server.client.execute_command("CLUSTER INFO")["cluster_state"] == "ok")
        with pytest.raises(ServerRefusalError, match="in cluster mode"), Mirror(server.url + database, tmp_path / "a"):
            pass
