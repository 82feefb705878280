"""Blocks on disk: restarts, fingerprints, and files and disks that go wrong."""

import os
import resource
import shutil
import signal
import stat
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from gpu.tiers.files import describe_page, read_page
from tests.gpu.support import check_reply, tiny_model
from tests.gpu.tiers import ask, files, flush
from tests.support import HEADER, ids, numerals, text

DOCUMENT = ids(2, 200)
PROMPT = [*HEADER, *DOCUMENT, 7]


@pytest.fixture
def chunk(vocabulary):
    return vocabulary.publish(text(DOCUMENT))


@pytest.fixture
def written(spilling, chunk):
    """The files of the chunk's four pages, in order."""
    with spilling("disk") as engine:
        assert engine.warm(chunk) == 202
        return sorted(files(engine), key=lambda path: int(safe_open(path, "pt").metadata()["start"]))


def test_a_restart_is_warm_and_exact(spilling, written, tmp_path):
    engine = spilling("disk")
    warm, cold = ask(engine, PROMPT), ask(engine, PROMPT, reuse="off")
    assert (warm.logprobs, engine.stats().built_tokens, engine.stats().loaded_tokens) == (cold.logprobs, 0, 202)
    assert stat.S_IMODE((tmp_path / "kv").stat().st_mode) == 0o700
    with safe_open(written[0], "pt") as file:
        assert (file.metadata()["version"], file.get_tensor("kv").shape) == ("1", (2, 2, 64, 2, 16))


def test_a_file_of_format_version_1_opens_whole():
    [path] = (Path(__file__).parent / "stored").glob("*.safetensors")
    page = describe_page(path, "a fingerprint")
    kv = read_page(path, "a fingerprint", page, lambda count: torch.empty(2, 1, count, 1, 2))
    assert (page.owner.scope, page.tokens.tolist(), kv.flatten().tolist()) == ("public", [5, 6, 7], list(range(12)))


def nudged():
    model = tiny_model()
    model.lm_head.weight.data[0, 0] += 1
    return model


def named():
    model = tiny_model()
    model.config._name_or_path = "another name"
    return model


def with_another_token():
    tokenizer = numerals()
    tokenizer.add_tokens(["<another>"])
    return tokenizer


CHANGES = {
    "a weight": lambda: {"model": nudged()},
    "rope": lambda: {"model": tiny_model(rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4})},
    "a setting": lambda: {"model": tiny_model(rms_norm_eps=1e-5)},
    "dtype": lambda: {"model": tiny_model().to(torch.bfloat16)},
    "tokenizer": lambda: {"tokenizer": with_another_token()},
    "arithmetic": lambda: {"reproducible": False},
}


@pytest.mark.parametrize(
    "change", [pytest.param(name, marks=[pytest.mark.slow] * (name == "dtype")) for name in CHANGES]
)
def test_any_change_to_what_computes_a_block_misses(spilling, written, chunk, change):
    with pytest.warns(UserWarning, match="another model or configuration"):
        engine = spilling("disk", **CHANGES[change]())
    assert engine.warm(chunk) == 202


def test_a_name_is_no_change(spilling, written, chunk):
    assert spilling("disk", model=named()).warm(chunk) == 0


def edit(old, new):
    return lambda path: path.write_bytes(path.read_bytes().replace(old, new, 1))


DAMAGE = {
    "a flipped bit": (
        lambda path: path.write_bytes((data := path.read_bytes())[:-1] + bytes([data[-1] ^ 1])),
        "checksum",
    ),
    "cut": (lambda path: os.truncate(path, 5000), "cut short"),
    "empty": (lambda path: os.truncate(path, 0), "no header"),
    "text": (lambda path: path.write_text("This is something else."), "no header"),
    "a later format": (edit(b'"version":"1"', b'"version":"3"'), "format version '3'"),
    "foreign": (edit(b'"fingerprint"', b'"fingerprimt"'), "another model"),
    "another page's": (lambda path: shutil.copy(min(set(path.parent.iterdir()) - {path}), path), "name|checksum|cut"),
}


@pytest.mark.parametrize("is_running", [False, True])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_file_is_a_miss_with_a_warning_and_is_then_mended(model, spilling, written, chunk, damage, is_running):
    spoil, cause = DAMAGE[damage]
    engine = spilling("disk") if is_running else None
    spoil(written[1])
    with pytest.warns(UserWarning, match=cause):
        reply = ask(engine := engine or spilling("disk"), PROMPT)
    check_reply(model, PROMPT, reply)
    assert (reply.usage.cached_tokens, engine.stats().loaded_tokens) == (202, 64)
    flush(engine)
    assert engine.warm(chunk) == 0


def test_a_chunk_that_was_removed_meanwhile_is_deleted_under_every_fingerprint(vocabulary, spilling, written, chunk):
    vocabulary.remove(chunk)
    stranger = written[0].with_name("notes.txt")
    stranger.write_text("kept")
    assert files(spilling("disk", reproducible=False)) == []
    assert stranger.exists()


def test_a_tenants_blocks_last_only_as_long_as_their_engine(spilling, tmp_path):
    with spilling("disk") as engine:
        ask(engine, PROMPT)
        flush(engine)
        beside = spilling("disk")
        assert len(files(engine)) == 4
        assert ask(beside, PROMPT).usage.cached_tokens == 0
    assert files(beside) == []


@pytest.mark.parametrize("has_chunk", [False, True])
def test_an_erasure_that_leaves_a_file_says_so_and_can_be_repeated(vocabulary, spilling, monkeypatch, has_chunk):
    def refuse(*_, **__):
        raise PermissionError(13, "Permission denied")

    engine, own = spilling("disk"), vocabulary.publish(text(DOCUMENT), scope="tenant:a") if has_chunk else None
    ask(engine, PROMPT)
    flush(engine)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", refuse)
        if own:
            vocabulary.remove(own)
        with pytest.warns(UserWarning, match="can't delete"):
            assert not engine.forget("a")
        assert has_chunk or engine.forget("b")
        assert files(engine)
    assert engine.forget("a")
    assert files(engine) == []


def test_a_folder_that_only_looks_like_scratch_is_left_alone(spilling, tmp_path):
    (theirs := tmp_path / "kv" / "scratch-project").mkdir(parents=True)
    (theirs / "lock").write_text("theirs")
    spilling("disk")
    assert (theirs / "lock").read_text() == "theirs"


def test_a_full_disk_loses_nothing_else(model, vocabulary, spilling, written, chunk):
    engine, other = spilling("disk"), vocabulary.publish(text(ids(3, 126)))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert engine.warm(other) == 126
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "can't write blocks" in str(caught[0].message)
    assert {path for path in engine._storage.disk._folder.root.rglob("*") if path.stat().st_size > 4096} == set(written)
    check_reply(model, PROMPT, ask(engine, PROMPT))
    assert engine.stats().built_tokens == 126


DYING = """
import os, sys
from dedup import Vocabulary
from gpu import Tiers
from gpu.tiers import disk
from tests.gpu.support import engine_of, tiny_model

def write_half(path, *rest, write=disk.write_page, calls=[]):
    write(path, *rest)
    calls.append(path)
    if len(calls) == 3:
        os.truncate(path, 9000)
        os.kill(os.getpid(), 9)

disk.write_page = write_half
vocabulary = Vocabulary()
chunk = vocabulary.publish(sys.argv[2])
engine_of(tiny_model(), vocabulary, tiers=Tiers(disk=sys.argv[1])).warm(chunk)
"""


@pytest.mark.slow
def test_a_process_that_is_killed_in_a_write_leaves_whole_files_that_another_can_use(spilling, chunk, tmp_path):
    command = [sys.executable, "-c", DYING, tmp_path / "kv", text(DOCUMENT)]
    assert subprocess.run(command, cwd=Path(__file__).parents[3]).returncode == -signal.SIGKILL
    assert len(list(tmp_path.rglob("unfinished"))) == 1
    with warnings.catch_warnings(action="error"):
        engine = spilling("disk")
        assert (len(files(engine)), list(tmp_path.rglob("unfinished"))) == (2, [])
        engine.warm(chunk)
        flush(engine)
        assert (engine.warm(chunk), len(files(engine))) == (0, 4)
