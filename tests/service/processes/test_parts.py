"""The link between two processes, and the settings that a worker gets."""

import asyncio
import socket

import pytest

from dedup import DedupError
from service.config.settings import Settings, load_settings
from service.processes import sizing
from service.processes.link import Link, LinkClosedError
from service.processes.messages import Assignment
from service.protocol.errors import ApiError
from tests.released.test_interface import EVERY_SETTING

URL = "http://127.0.0.1:8001"


async def test_calls_keep_their_order_their_errors_and_their_size(caplog):
    heard, release = [], asyncio.Event()

    def note(value):
        heard.append(value)
        return value

    def refuse():
        raise ApiError(429, "later", code="queue_full", retry_after=3)

    async def fail():
        raise KeyError("a prompt")

    ours, theirs, ends = Link(), Link(), socket.socketpair()
    await ours.open(ends[0], [])
    await theirs.open(ends[1], [note, refuse, fail, release.wait])
    large = "line\n" * 500_000
    ours.notify("note", 2**64 - 1)
    assert await asyncio.gather(ours.call("note", large), ours.call("note", None)) == [large, None]
    assert heard == [2**64 - 1, large, None]
    with pytest.raises(ApiError) as refused:
        await ours.call("refuse")
    assert (refused.value.status, refused.value.code, refused.value.retry_after) == (429, "queue_full", 3)
    with pytest.raises(ApiError, match="its log says where"):
        await ours.call("fail")
    assert [record.exc_info[0] for record in caplog.records] == [KeyError]

    waiting = asyncio.create_task(ours.call("wait"))
    await ours.call("note", "after it")
    closing = asyncio.create_task(theirs.close())
    for call in (waiting, ours.call("note", "too late")):
        with pytest.raises(LinkClosedError):
            await call
    release.set()
    await closing


def test_a_worker_gets_every_setting_with_its_share_of_each_budget():
    flags = {"backends": [{"url": URL, "key": "hush"}], "backend_key": "secret", "max_bytes_in_flight": 1000}
    for settings in (load_settings(flags, {}, None), load_settings({}, {}, str(EVERY_SETTING))):
        share = sizing.one_share(settings, 4)
        received = Assignment.model_validate_json(Assignment(settings=share, started_at=1, keyless=False).encoded())
        assert received.settings.model_dump() == share.model_dump()
        for name in ("max_bytes_in_flight", "reply_buffer_bytes", "tenant_memory_bytes"):
            assert 0 <= 4 * getattr(share, name) - getattr(settings, name) < 4
        for tenant in ("acme", "anyone"):
            assert 0 <= 4 * share.policy(tenant).max_bytes_in_flight - settings.policy(tenant).max_bytes_in_flight < 4
            assert share.policy(tenant).max_queued == settings.policy(tenant).max_queued


@pytest.mark.parametrize(
    ("cores", "limit", "expected"),
    [(8, None, 8), (8, "max 100000", 8), (8, "250000 100000", 3), (2, "400000 100000", 2), (192, None, 16)],
)
def test_auto_is_one_worker_for_each_core_that_may_be_used(monkeypatch, tmp_path, cores, limit, expected):
    monkeypatch.setattr(sizing.os, "sched_getaffinity", lambda _: range(cores), raising=False)
    monkeypatch.setattr(sizing, "CPU_LIMIT_FILE", tmp_path / "cpu.max")
    if limit:
        (tmp_path / "cpu.max").write_text(limit)
    assert sizing.worker_count(load_settings({}, {"DEDUP_WORKERS": "auto"}, None)) == expected
    assert sizing.worker_count(Settings()) == 1


@pytest.mark.parametrize("workers", ["0", "many", "257", True, 1.5])
def test_a_wrong_count_is_refused(workers):
    with pytest.raises(DedupError, match="workers among the flags is wrong: it must be auto, or a number from 1 to"):
        load_settings({"workers": workers}, {}, None)


def test_only_a_gateway_has_workers(dedup):
    assert "workers needs backends" in dedup("serve", "--tokenizer", "any", "--workers", 2, fails=True)
