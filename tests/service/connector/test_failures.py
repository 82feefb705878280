"""Aborts, a locked file, bad settings, and the inputs that are not shared."""

import sqlite3
from contextlib import closing

import pytest
import torch

from dedup import DedupError
from tests.service.connector.support import OPENING, WHOLE, each_place, publish


@pytest.mark.parametrize("steps", range(4))
@each_place
def test_an_abort_at_any_step_frees_all(start, vocabulary, salts, steps, place):
    engine = start(overlap=True, **place)
    publish(vocabulary)
    for salt in (salts.for_warm_up(), salts.for_tenant("acme")):
        reply = engine.add(OPENING, salt, max_tokens=9)
        for _ in range(steps):
            engine.step()
        engine.abort(reply)
        assert engine.warm(OPENING).receipt.held_tokens == WHOLE
    assert engine.ask("acme", OPENING).cached == WHOLE


def test_a_file_that_is_being_written_stalls_no_step(start, vocabulary, salts):
    engine = start()
    publish(vocabulary)
    engine.warm(OPENING)
    reply = engine.add(OPENING, salts.for_tenant("acme"))
    with closing(sqlite3.connect(vocabulary.database.path, isolation_level=None)) as writer:
        writer.execute("BEGIN EXCLUSIVE")
        engine.step()
        assert reply.request.num_computed_tokens == 0
    engine.run()
    assert reply.cached == WHOLE


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"db": "absent.db"}, "there is no vocabulary at absent.db"),
        ({"pinned_share": 25}, "pinned_share: input should be less than or equal to 1"),
        ({"checkpoint_tokens": 0}, "checkpoint_tokens: input should be greater than or equal to 64"),
        ({"tokenizer": "./absent"}, "absent"),
        ({"memory_bytes": "4G"}, "memory_bytes: input should be a valid integer"),
        ({"memory": 1}, "memory: extra inputs"),
        ({"shared_state": "http://:secret@127.0.0.1"}, "shared_state must look like"),
    ],
)
def test_bad_settings_stop_the_engine_from_starting(start, options, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DedupError, match=cause):
        start(**options)
    assert not (tmp_path / "absent.db").exists()


def test_a_file_that_stays_locked_costs_a_known_tenant_nothing(start, vocabulary, salts, monkeypatch):
    monkeypatch.setattr("service.connector.scheduler.scheduler.BUSY_FILE_SECONDS", 0)
    engine = start()
    publish(vocabulary)
    engine.warm(OPENING)
    engine.ask("acme", OPENING)  # The next line changes the file, so this answer is out of date.
    replies = [engine.add(OPENING, salts.for_tenant(tenant)) for tenant in ("acme", "bolt")]
    with closing(sqlite3.connect(vocabulary.database.path, isolation_level=None)) as writer:
        writer.execute("BEGIN EXCLUSIVE")
        engine.run()
    assert [reply.cached for reply in replies] == [WHOLE, 0]


def test_embeddings_neither_get_nor_give_blocks(start, vocabulary, salts):
    engine = start()
    publish(vocabulary)
    embeddings = {"prompt_embeds": torch.zeros(150, 16), "prompt_is_token_ids": [False] + [True] * 149}
    assert engine.send(OPENING, salts.for_warm_up(), **embeddings).receipt.outcome == "bypassed"
    assert not engine.holds_any()
    engine.warm(OPENING)
    assert engine.ask("acme", OPENING, **embeddings).cached == 0


@pytest.mark.parametrize(("offset", "cached"), [(0, 0), (40, 32), (143, 128), (146, WHOLE)])
def test_a_hit_ends_before_the_first_image(start, vocabulary, offset, cached):
    from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

    engine = start()
    publish(vocabulary)
    engine.warm(OPENING)
    image = MultiModalFeatureSpec(None, "image", "a picture", PlaceholderRange(offset=offset, length=3))
    reply = engine.add(OPENING, None, mm_features=[image])  # The stand-in model has no encoder to run it.
    assert engine.scheduler.kv_cache_manager.get_computed_blocks(reply.request)[1] == cached
    engine.abort(reply)
