"""The gateway warms replicas over HTTP. Behind each is vLLM's real scheduler with the connector."""

import asyncio
from functools import partial

import aiohttp
import pytest

from dedup import Planner, Vocabulary
from service.gateway.context import GATEWAY
from service.gateway.warmup.warmer import Warmer
from tests.service.connector.front import MODEL, Front
from tests.service.connector.support import BLOCK_BYTES, OPENING, PRIVATE, WHOLE, out_of_memory, publish
from tests.service.http.support import User, until
from tests.support import HEADER, ids, numerals, text

PROBE = [0]


@pytest.fixture
def front(start, aiohttp_server, monkeypatch):
    chat = [{"role": "system", "content": "10 11"}, {"role": "user", "content": "12"}]
    monkeypatch.setattr("service.gateway.warmup.state._CHAT", chat)  # The tokenizer knows no words.

    async def front(**settings):
        started = Front(partial(start, **settings))
        started.url = f"http://127.0.0.1:{(await aiohttp_server(started.app())).port}"
        return started

    return front


class Sidecar:
    def __init__(self, warmer, vocabulary):
        self.warmer = warmer
        self._encoder = Planner(vocabulary, numerals()).encoder

    def watch(self, *fronts, **options):
        for front in fronts:
            self.warmer.watch(front.url, MODEL, self._encoder, **options)

    def status(self, front):
        return next(status for status in self.warmer.status() if status["url"] == front.url)

    async def reaches(self, front, **chunks):
        await until(lambda: self.status(front)["chunks"] == chunks)


@pytest.fixture
async def sidecar(front, vocabulary, salts):
    async with aiohttp.ClientSession() as session:
        warmer = Warmer(session, vocabulary, salts, poll_seconds=0.01, probe_seconds=0.03)
        running = asyncio.create_task(warmer.run())
        yield Sidecar(warmer, vocabulary)
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)


def warm_ups(front):
    return [tokens for tokens in front.prompts if tokens != PROBE]


async def test_publishing_at_a_gateway_warms_every_replica_and_a_restarted_one_again(front, serve, add_tenant):
    fronts, keys = [await front(), await front()], [add_tenant(name) for name in ("admin", "acme", "bolt")]
    client = await serve(backends=[one.url for one in fronts], health_seconds=0.05)
    admin, acme, bolt = (User(client, key) for key in keys)
    warmer = client.app[GATEWAY].warmer

    await admin.publish(text(OPENING), scope="public", opening=True)
    await until(lambda: [status["chunks"] for status in warmer.status()] == [{"held": 1}] * 2)

    assert [await one.cached(text(OPENING + PRIVATE)) for one in (acme, bolt)] == [WHOLE, WHOLE]
    assert [one.cached("core", OPENING) for one in fronts] == [WHOLE, WHOLE]
    fronts[1].restart()
    await until(lambda: fronts[1].engine.pinned())
    assert fronts[1].cached("core", OPENING) == WHOLE
    assert [one.prompts.count(OPENING) for one in fronts] == [1, 2]


@pytest.mark.filterwarnings("ignore:.*too short to match")
async def test_only_shared_text_is_sent_each_alone_and_openings_first(front, sidecar, vocabulary):
    replica, document, of_group = await front(), ids(3, 100), ids(4, 100)
    vocabulary.publish(text(document))
    publish(vocabulary, of_group, scope="group:legal")
    publish(vocabulary, PRIVATE, scope="tenant:acme")
    publish(vocabulary, ids(5, 20))
    publish(vocabulary)
    sidecar.watch(replica)
    await sidecar.reaches(replica, held=3, too_short=1)
    assert warm_ups(replica) == [OPENING, of_group, HEADER + document]
    assert sidecar.status(replica)["same_template"] is True


async def test_a_restart_that_no_health_check_saw_is_noticed(front, sidecar, vocabulary):
    replica = await front()
    publish(vocabulary)
    sidecar.watch(replica)
    await sidecar.reaches(replica, held=1)
    replica.restart()
    await until(lambda: sidecar.status(replica)["built_tokens"] == 2 * WHOLE)
    assert replica.cached("acme", OPENING) == WHOLE


async def test_a_replica_that_comes_back_with_its_blocks_builds_nothing(front, sidecar, vocabulary):
    replica = await front()
    publish(vocabulary)
    sidecar.watch(replica)
    await sidecar.reaches(replica, held=1)
    sidecar.warmer.unwatch(replica.url)
    sidecar.warmer.restarted(replica.url)
    sidecar.watch(replica)
    assert sidecar.status(replica)["chunks"] == {"waiting": 1}
    await sidecar.reaches(replica, held=1)
    assert warm_ups(replica) == [OPENING]


async def test_a_removal_frees_an_idle_replicas_memory(front, sidecar, vocabulary):
    replica, chunk = await front(), publish(vocabulary)
    sidecar.watch(replica)
    await sidecar.reaches(replica, held=1)
    assert replica.engine.blocks_in_use == sidecar.status(replica)["pinned_blocks"] == 9
    vocabulary.remove(chunk)
    await until(lambda: replica.engine.blocks_in_use == 0)


async def test_a_chunk_with_other_token_ids_on_the_backend_is_not_warmed(front, sidecar, vocabulary, caplog):
    replica, other = await front(), [token for token in ids(3, 150) if token != OPENING[70]]
    replica.misreads = OPENING[70]
    chunk = publish(vocabulary)
    publish(vocabulary, other)
    sidecar.watch(replica)
    await sidecar.reaches(replica, held=1, mismatched=1)
    assert warm_ups(replica) == [other]
    assert f"has other token IDs for the chunk {chunk[:12]}" in caplog.text


@pytest.mark.parametrize(("kind", "field", "value"), [("chats", "system_marker", 7), ("tools", "tool_tokens", [7])])
async def test_another_chat_template_is_reported(front, sidecar, vocabulary, caplog, kind, field, value):
    replica = await front()
    setattr(replica, field, value)
    publish(vocabulary)
    sidecar.watch(replica)
    await sidecar.reaches(replica, held=1)
    assert sidecar.status(replica)["same_template"] is False
    assert f"renders {kind} into other token IDs" in caplog.text


async def test_a_chunk_past_the_context_is_warmed_as_far_as_it_fits(front, sidecar, vocabulary):
    replica = await front()
    publish(vocabulary)
    sidecar.watch(replica, context=100)
    await sidecar.reaches(replica, held=1)
    assert (warm_ups(replica), replica.cached("acme", OPENING)) == ([OPENING[:99]], 96)


async def test_a_replica_with_another_vocabulary_is_sent_no_text(front, sidecar, vocabulary, tmp_path):
    Vocabulary(tmp_path / "other.db").close()
    stranger, replica = await front(db=str(tmp_path / "other.db")), await front()
    publish(vocabulary)
    sidecar.watch(stranger, replica)
    await sidecar.reaches(replica, held=1)
    await until(lambda: sidecar.status(stranger)["fault"])
    assert "has another vocabulary" in sidecar.status(stranger)["fault"]
    assert warm_ups(stranger) == []


async def test_a_passing_fault_is_reported_once_and_retried(front, sidecar, vocabulary, caplog):
    replica = await front()
    replica.status = 503
    publish(vocabulary)
    sidecar.watch(replica)
    await until(lambda: sidecar.status(replica)["fault"] == "/v1/completions answered with status 503")
    replica.status = 200
    await until(lambda: sidecar.status(replica)["fault"] is None)
    assert (replica.cached("acme", OPENING), caplog.text.count("can't be warmed")) == (WHOLE, 1)


async def test_a_restart_ends_an_earlier_fault(front, sidecar, vocabulary):
    replica = await front()
    replica.status = 503
    publish(vocabulary)
    sidecar.watch(replica)
    await until(lambda: sidecar.status(replica)["fault"])
    sidecar.warmer.restarted(replica.url)
    assert sidecar.status(replica)["fault"] is None


async def test_chunks_without_room_are_left_out_until_there_is_some(front, sidecar, vocabulary):
    replica, texts = (
        await front(pinned_share=5.5 / 199, memory_bytes=9 * BLOCK_BYTES),
        [ids(seed, 150) for seed in range(4)],
    )
    chunks = [publish(vocabulary, tokens) for tokens in texts]
    sidecar.watch(replica)
    await sidecar.reaches(replica, held=1, full=3)
    assert warm_ups(replica) == texts[:2]
    vocabulary.remove(chunks[0])
    await sidecar.reaches(replica, held=1, full=2)
    assert [replica.cached("acme", tokens) for tokens in texts] == [0, WHOLE, 80, 0]


async def test_a_fleet_computes_each_public_chunk_once(front, sidecar, vocabulary, server):
    fronts, texts = [await front(shared_state=server.url, mirror=False) for _ in range(3)], [OPENING, ids(3, 150)]
    for tokens in texts:
        publish(vocabulary, tokens)
    sidecar.watch(*fronts)
    for one in fronts:
        await sidecar.reaches(one, held=2)
    assert sum(sidecar.status(one)["built_tokens"] for one in fronts) == 2 * WHOLE
    assert [one.cached("acme", tokens) for one in fronts for tokens in texts] == [WHOLE] * 6


async def test_blocks_lost_at_the_end_of_a_warm_up_are_built_again(front, sidecar, vocabulary, server):
    replica = await front(shared_state=server.url, mirror=False)
    copier = replica.engine.workers[0]._worker.copier

    def fail_once(_):
        del copier.read
        out_of_memory()

    copier.read = fail_once
    publish(vocabulary, PRIVATE)  # One step's worth.
    sidecar.watch(replica)
    await until(lambda: len(server.client.keys("dedup:blocks:*")) == 5)
    assert warm_ups(replica) == [PRIVATE, PRIVATE]


async def test_a_late_chunk_that_a_peer_asks_for_displaces_no_earlier_one(front, sidecar, vocabulary):
    replica, texts = (
        await front(pinned_share=9.5 / 199, memory_bytes=9 * BLOCK_BYTES),
        [ids(seed, 150) for seed in range(3)],
    )
    for tokens in texts:
        publish(vocabulary, tokens)
    await until(lambda: len(sidecar.warmer._chunks) == 3)
    sidecar.watch(replica)
    sidecar.warmer.unwatch(replica.url)
    await sidecar.warmer._states[replica.url, MODEL].warm(sidecar.warmer._chunks[2])
    sidecar.watch(replica)
    await until(lambda: "waiting" not in sidecar.status(replica)["chunks"])
    assert [replica.cached("acme", tokens) for tokens in texts] == [WHOLE, WHOLE, 0]


@pytest.mark.parametrize("kind", ["sliding", "recurrent"])
async def test_a_sparse_cache_is_warmed_a_checkpoint_at_a_time(front, sidecar, vocabulary, kind):
    replica, tokens = await front(kind=kind, checkpoint_tokens=128), ids(1, 300)
    publish(vocabulary, tokens)
    sidecar.watch(replica)
    await sidecar.reaches(replica, held=1)
    assert warm_ups(replica) == [tokens[:length] for length in (136, 264, 292, 300)]
    assert sidecar.status(replica)["built_tokens"] == 288
    assert [replica.cached(f"{left}", tokens[:left] + PRIVATE) for left in (200, 300)] == [128, 288]


async def test_a_state_that_vllm_dropped_too_soon_is_reported_and_built_again(front, sidecar, vocabulary, monkeypatch):
    replica = await front(kind="recurrent")
    publish(vocabulary)
    with monkeypatch.context() as patch:
        patch.setattr(replica.engine.connector_scheduler.cache, "find", lambda *_: None)
        sidecar.watch(replica)
        await until(lambda: "before the connector could pin" in (sidecar.status(replica)["fault"] or ""))
    await sidecar.reaches(replica, held=1)
    assert replica.cached("acme", OPENING) == WHOLE


async def test_the_reason_for_a_bypass_reaches_the_operator(front, sidecar, vocabulary):
    replica = await front(change=lambda config, _: setattr(config.cache_config, "enable_prefix_caching", False))
    replica.engine.may_be_off = True
    publish(vocabulary)
    sidecar.watch(replica)
    await until(lambda: sidecar.status(replica)["fault"])
    assert sidecar.status(replica)["fault"] == "its connector shares nothing: its prefix caching is off"


async def test_a_chunk_shorter_than_the_replicas_block_is_not_called_held(front, sidecar, vocabulary):
    replica = await front(kind="wide blocks")
    publish(vocabulary, PRIVATE)
    publish(vocabulary)
    sidecar.watch(replica)
    await sidecar.reaches(replica, too_short=1, held=1)
    assert [replica.cached("acme", [*tokens, 11]) for tokens in (PRIVATE, OPENING)] == [0, 128]


async def test_a_reset_between_two_checkpoints_has_all_of_them_sent_again(front, sidecar, vocabulary):
    replica, tokens = await front(kind="recurrent", checkpoint_tokens=128), ids(1, 300)
    send = replica.engine.send

    def reset_once_before_the_last(prompt, salt):
        if prompt == tokens and replica.prompts.count(tokens) == 1:
            assert replica.engine.scheduler.reset_prefix_cache()
        return send(prompt, salt)

    replica.engine.send = reset_once_before_the_last
    publish(vocabulary, tokens)
    sidecar.watch(replica)
    await sidecar.reaches(replica, held=1)
    assert replica.cached("acme", tokens[:200] + PRIVATE) == 128
