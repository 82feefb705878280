import os
import subprocess
import sys

import pytest

from dedup import DedupError, Vocabulary
from dedup.identity import chunk_id, digest, history_id

PINNED = "13229f289db5998effc5584144c968354ada82f63b9e7c7d9a1e528b1f5d9c4b"
PINNED_HISTORY = "history-e12803798714e75cda7ae7e5b4945010ebfa9696bc63c013376818164b007485"


def test_ids_are_pinned():
    assert chunk_id("public", "héllo") == PINNED
    assert history_id("acme", b"\x01\x00\x00\x00") == PINNED_HISTORY


@pytest.mark.parametrize("hash_seed", ["1", "2"])
def test_ids_are_the_same_in_another_process(hash_seed):
    code = "import dedup; print(dedup.Vocabulary().publish('h\\xe9llo'))"
    environment = {**os.environ, "PYTHONHASHSEED": hash_seed}
    assert (
        subprocess.check_output([sys.executable, "-W", "ignore", "-c", code], env=environment, text=True).strip()
        == PINNED
    )


def test_fields_never_join_ambiguously():
    keys = [
        chunk_id("tenant:red1", "7"),
        chunk_id("tenant:red", "17"),
        chunk_id("group:red", "17"),
        digest(adapter="x", salt=""),
        digest(adapter="", salt="x"),
        digest(salt="x"),
        digest(adapter="x"),
    ]
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize("scope", ["acme", "tenant:", "group: ", "Public", "team:x", None, "tenant:a\nb"])
def test_a_malformed_scope_is_refused(scope):
    with pytest.raises(DedupError, match="scope"):
        Vocabulary().publish("word " * 100, scope=scope)
