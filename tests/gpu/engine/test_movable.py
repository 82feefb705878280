"""A chunk's movable copy: when it is built, and that it is the same however it came to be in the pool."""

import pytest
import torch
from safetensors import safe_open

from dedup.blend.movable import HEAD
from gpu import Tiers
from tests.gpu.support import always_load_from_tiers, head_cost, run_all
from tests.gpu.tiers import files, wait_for_uploads
from tests.support import HEADER, ids, text

DOCUMENT, QUESTION = ids(1, 330), ids(2, 40)
PROMPT = [*ids(3, 20), *DOCUMENT, *QUESTION]
COST = head_cost(HEAD - len(HEADER)) + len(HEADER + DOCUMENT) - HEAD


@pytest.fixture
def chunk(vocabulary):
    return vocabulary.publish(text(DOCUMENT))


@pytest.fixture
def expected(chunk, new_engine):
    reply = blend(new_engine())
    assert 0 < reply.usage.moved_tokens < len(DOCUMENT)
    return reply


def blend(engine, prompt=PROMPT, tenant="a"):
    return engine.generate(prompt, tenant=tenant, reuse="blend", max_tokens=3)


class Bytes(dict):
    """Stands in for the fleet's store."""

    put = dict.__setitem__

    def delete_under(self, *folders):
        raise AssertionError("no chunk is removed")


def test_each_copy_is_built_only_for_the_use_that_needs_it(chunk, new_engine):
    moving, opening = new_engine(), new_engine()
    blend(moving)
    assert (moving.stats().built_tokens, moving._store.published("public").size) == (COST, 0)
    blend(opening, [*HEADER, *DOCUMENT, 7])
    assert (opening.warm(chunk), opening.stats().built_tokens) == (0, 332)
    assert (opening.warm(chunk, blend=True), opening.warm(chunk, blend=True)) == (COST - 2 * len(HEADER), 0)


@pytest.mark.parametrize("first", [100, HEAD - len(HEADER), 300])
def test_a_copy_that_grows_is_the_one_that_is_built_at_once(expected, engine, first):
    blend(engine, [7, *DOCUMENT[:first], *QUESTION], "b")
    assert blend(engine) == expected


def test_a_start_that_another_chunk_has_built_changes_nothing(expected, vocabulary, engine):
    engine.warm(vocabulary.publish(text(DOCUMENT[:40] + ids(4, 100))), blend=True)
    assert blend(engine) == expected


def test_a_job_that_is_preempted_after_every_pass_of_a_build_loses_none_of_it(expected, new_engine):
    engine = new_engine(step_tokens=64)
    request, queues = engine.submit(PROMPT, tenant="a", reuse="blend", max_tokens=3), engine._core.scheduler._queues
    for _ in range(COST // 64):
        engine.step()
        queues.preempt(queues.running[0], 0)
        engine._store.validate()
    run_all(engine)
    assert request.result() == expected
    assert COST - len(HEADER) <= engine.stats().built_tokens <= COST


def test_a_pinned_copy_stays_and_a_removed_one_goes(chunk, vocabulary, engine):
    engine.warm(chunk, pin=True, blend=True)
    engine.generate(ids(5, engine.context_limit - 1), tenant="b", max_tokens=1, keep=False)
    assert engine.warm(chunk, blend=True) == 0
    vocabulary.remove(chunk)
    assert engine.stats().free_tokens == engine.stats().capacity_tokens


@pytest.mark.parametrize("tier", ["disk", "fleet"])
def test_another_engine_loads_the_copy_with_its_spread(expected, new_engine, tmp_path, tier):
    tiers = Tiers(disk=tmp_path) if tier == "disk" else Tiers(fleet=Bytes(other=b""))
    blend(first := new_engine(tiers=tiers))
    files(first) if tier == "disk" else wait_for_uploads(first)
    always_load_from_tiers(second := new_engine(tiers=tiers))
    assert blend(second) == expected
    assert (second.stats().built_tokens, second.stats().loaded_tokens) == (0, 332)
    opening = [*HEADER, *DOCUMENT, 7]
    assert torch.equal(*(second.prefill(opening, tenant="b", reuse=reuse).logits for reuse in ("exact", "off")))


@pytest.mark.parametrize("start", [64, 320])
def test_a_page_whose_spread_is_damaged_is_built_again_to_the_same_effect(expected, new_engine, tmp_path, start):
    blend(first := new_engine(tiers=Tiers(disk=tmp_path)))
    about = {path: safe_open(path, "pt").metadata() for path in files(first)}
    assert {metadata["version"] for metadata in about.values()} == {"2"}
    [(path, spread)] = [(path, each["spread"]) for path, each in about.items() if each["start"] == str(start)]
    path.write_bytes(path.read_bytes().replace(spread.encode(), b"0" * len(spread)))
    always_load_from_tiers(second := new_engine(tiers=Tiers(disk=tmp_path)))
    with pytest.warns(UserWarning, match="checksum"):
        assert blend(second) == expected
    assert second.stats().loaded_tokens == start
