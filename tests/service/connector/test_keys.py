"""The keys of blocks, and the digests of weights. These tests need no vLLM."""

import hashlib

from dedup.tokens import as_tokens
from service.connector.geometry import CacheGeometry
from service.connector.metadata import BlockKey
from service.connector.scheduler import openings
from service.connector.scheduler.weights import changed_since, files_digest, weight_files
from service.connector.worker.remote import remote_key
from tests.service.connector.support import OPENING, PRIVATE


def tree(tokens):
    return openings.OpeningTree([("public", as_tokens(tokens).tobytes())], {}, CacheGeometry(16), 100, 0)


def test_a_key_is_the_same_in_every_process_and_release():
    block = tree(range(32)).match(as_tokens(range(32)).tobytes())[1]
    pinned = "3e4b8983d45e327379685a96dbf8e9970781e914aa843ec210da6ce8021b885c"
    assert remote_key("model", "layout", BlockKey("", block.prefix)) == pinned


def test_fields_of_a_key_dont_run_together():
    splits = [("ab", "", "", ""), ("a", "b", "", ""), ("", "a", "b", ""), ("", "", "ab", ""), ("", "", "a", "b")]
    assert len({remote_key(model, layout, BlockKey(*key)) for model, layout, *key in splits}) == len(splits)


def test_tokens_decide_a_match_even_if_all_digests_collide(monkeypatch):
    monkeypatch.setattr(openings, "digest", lambda **_: "same")
    published = tree(OPENING)
    assert [len(published.match(as_tokens(tokens).tobytes())) for tokens in (OPENING, PRIVATE)] == [9, 0]


def test_weights_in_the_hubs_cache_have_the_digest_of_a_plain_copy(tmp_path):
    root, commit = tmp_path / "models--org--model", "c" * 40
    for folder in (root / "blobs", root / "snapshots" / commit, tmp_path / "copy"):
        folder.mkdir(parents=True)
    blob = f"blobs/{hashlib.sha256(b'weights').hexdigest()}"
    for path in (root / blob, tmp_path / "copy" / "model.safetensors", root / "snapshots" / commit / "config.json"):
        path.write_bytes(b"weights")
    (root / "snapshots" / commit / "model.safetensors").symlink_to(f"../../{blob}")

    cached = weight_files("org/model", "config.json", commit, str(tmp_path))
    copied = weight_files(str(tmp_path / "copy"), "config.json")

    assert files_digest(cached) == files_digest(copied)
    assert (changed_since(cached, 0), changed_since(copied, 0)) == (False, True)
