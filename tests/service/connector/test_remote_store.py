"""Replicas that share blocks, and follow the vocabulary, through a real Valkey or Redis."""

import shutil
import time
from contextlib import closing
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from service.connector.scheduler import host_index
from service.sharing.blocks import Blocks
from service.sharing.mirror import Mirror
from tests.service.connector.support import OPENING, PRIVATE, WHOLE, publish
from tests.service.sharing.support import wait_until


@pytest.fixture
def replica(server, start):
    return lambda **settings: start(**{"shared_state": server.url, "mirror": False, **settings})


def stored(server):
    return sorted(server.client.keys("dedup:blocks:*"))


def test_a_block_is_computed_once_in_a_fleet(replica, vocabulary, server):
    publish(vocabulary)
    first, second = replica(ranks=2), replica(ranks=2, overlap=True)

    replies = [engine.warm(OPENING) for engine in (first, second)]

    assert [(reply.computed, reply.receipt.built_tokens) for reply in replies] == [(150, WHOLE), (6, 0)]
    assert second.ask("acme", OPENING + PRIVATE).cached == WHOLE
    assert len(stored(server)) == 2 * 9
    assert [(engine.blocks_in_use, engine.stores()) for engine in (first, second)] == [(9, [{}, {}])] * 2


def test_a_replica_on_another_machine_follows_through_its_mirror(replica, vocabulary, salts, server, tmp_path):
    salts.for_warm_up()
    with Mirror(server.url, vocabulary.database.path):
        engine = replica(db=str(tmp_path / "elsewhere.db"), mirror=True)
        watcher = engine.connector_scheduler.watcher
        salts.for_tenant("acme")
        vocabulary.add_member("legal", "acme")
        chunk = publish(vocabulary, scope="group:legal")
        wait_until(lambda: watcher.openings.blocks)
        engine.warm(OPENING)
        assert [engine.ask(tenant, OPENING).cached for tenant in ("acme", "bolt")] == [WHOLE, 0]
        assert stored(server) == []  # A group's blocks stay on the replica.
        vocabulary.remove(chunk)
        wait_until(lambda: not watcher.openings.blocks)
        assert engine.ask("acme", OPENING).cached == 0


@pytest.mark.parametrize("damage", ["flipped", "cut", "swapped", "short", "gone"])
def test_a_damaged_block_is_a_miss_on_every_rank_and_is_mended(replica, vocabulary, server, damage):
    publish(vocabulary)
    replica(ranks=2).warm(OPENING)
    name, other = stored(server)[:2]
    data = server.client.get(name)
    if damage == "short":  # With a sound checksum.
        with closing(Blocks(server.url)) as blocks:
            blocks.put(name.decode().rpartition(":")[2], data[:100])
    else:
        changed = {"flipped": data[:-1] + bytes([data[-1] ^ 1]), "cut": data[:-4], "swapped": server.client.get(other)}
        server.client.delete(name) if damage == "gone" else server.client.set(name, changed[damage])
    engine = replica(ranks=2)

    receipt = engine.warm(OPENING).receipt

    assert receipt.built_tokens > 0
    assert engine.ask("acme", OPENING).cached == receipt.held_tokens == WHOLE
    assert server.client.get(name) == data


def test_without_the_server_a_replica_builds_for_itself(replica, vocabulary, server):
    publish(vocabulary)
    engine = replica()
    with server.away():
        assert engine.warm(OPENING).receipt.built_tokens == WHOLE
        assert engine.ask("acme", OPENING).cached == WHOLE


@pytest.mark.parametrize("ending", ["abort", "timeout"])
def test_a_fetch_that_hangs_holds_no_tenant_up_and_writes_nothing_late(
    replica, vocabulary, salts, server, monkeypatch, ending
):
    publish(vocabulary)
    replica().warm(OPENING)
    engine = replica()
    with server.frozen():
        warm_up, other = engine.add(OPENING, salts.for_warm_up()), engine.add(PRIVATE, None)
        engine.run(until=other.request.is_finished)
        assert warm_up.computed == 0
        if ending == "abort":
            engine.abort(warm_up)
        else:  # From here on, every job is past its deadline when it is next looked at.
            later = time.monotonic() + host_index.JOB_SECONDS + 1
            monkeypatch.setattr(host_index, "time", SimpleNamespace(monotonic=count(later, later).__next__))
        engine.run()
    engine.probe()
    assert engine.ask("acme", OPENING).cached == warm_up.computed // 16 * 16 == (WHOLE if ending == "timeout" else 0)


def test_removal_deletes_from_the_server_even_if_it_is_away_at_first(replica, vocabulary, server, monkeypatch):
    monkeypatch.setattr("service.connector.worker.remote.RETRY_SECONDS", 0)
    monkeypatch.setattr("service.sharing.blocks._PAUSE_SECONDS", 0)
    chunk = publish(vocabulary)
    publish(vocabulary, scope="group:legal")
    engine = replica()
    engine.warm(OPENING)
    server.client.save()
    with server.away():
        vocabulary.remove(chunk)
        engine.probe()
        wait_until(lambda: engine.workers[0]._worker._remote._undeleted)
    assert len(stored(server)) == 9

    wait_until(lambda: engine.probe() and not stored(server))
    assert engine.blocks_in_use == 9  # The group's.


def test_each_change_of_the_model_misses_and_a_new_name_hits(replica, vocabulary, model_folder, tmp_path):
    publish(vocabulary)
    replica().warm(OPENING)
    names = count()

    def moved(weights):
        folder = shutil.copytree(model_folder, tmp_path / f"model {next(names)}")
        (folder / "model.safetensors").write_bytes(weights)
        return lambda config, _: setattr(config.model_config, "model", str(folder))

    changes = {
        "name": moved(b"weights"),
        "weight": moved(b"weighty"),
        "rope": lambda config, _: config.model_config.hf_config.rope_parameters.update(rope_theta=500.0),
        "dtype": lambda config, _: setattr(config.model_config, "dtype", torch.bfloat16),
        "cache dtype": lambda config, _: setattr(config.cache_config, "cache_dtype", "fp8"),
        "layout": lambda _, cache: setattr(cache, "kv_cache_layout", "another"),
    }
    built = {what: replica(change=change).warm(OPENING).receipt.built_tokens for what, change in changes.items()}
    assert built == {**dict.fromkeys(changes, WHOLE), "name": 0}
    assert replica(ranks=2).warm(OPENING).receipt.built_tokens == WHOLE


def test_weights_that_may_not_be_those_of_the_files_are_not_shared(replica, vocabulary, server, monkeypatch):
    publish(vocabulary)
    dummy = replica(change=lambda config, _: setattr(config.load_config, "load_format", "dummy"))
    updated = replica()
    updated.scheduler.reset_prefix_cache(reset_connector=True)
    monkeypatch.setattr("service.connector.scheduler.startup.started_at", lambda: 0)
    for engine in (dummy, updated, replica()):
        receipt = engine.warm(OPENING).receipt
        assert (receipt.held_tokens, receipt.shares) == (WHOLE, False)
    assert stored(server) == []
