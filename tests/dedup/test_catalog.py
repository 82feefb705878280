"""A running planner follows the vocabulary."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from dedup import Planner, Vocabulary, catalog
from dedup.published import Layer
from tests.support import ids, numerals, shared_parts, text


def matched(planner, tokens):
    return [chunk for _, _, chunk, _ in shared_parts(planner.plan(tokens, tenant="a"))]


def planner_of(vocabulary):
    return Planner(vocabulary, numerals(), history_tokens=0)


def finish_merging(planner):
    if merger := planner._catalog._scopes["public"]._merger:
        merger.join()


@pytest.fixture(autouse=True)
def small_layers(monkeypatch):
    monkeypatch.setattr(catalog, "SMALL_LAYER_TOKENS", 450)


def test_changes_through_another_connection_show_at_the_next_plan(tmp_path):
    planner, operator = planner_of(Vocabulary(tmp_path / "v.db")), Vocabulary(tmp_path / "v.db")
    assert matched(planner, ids(1, 100)) == []
    old = operator.publish(text(ids(1, 100)), "policy")
    assert matched(planner, ids(1, 100)) == [old]
    new = operator.publish(text(ids(2, 100)), "policy", replace=True)
    assert matched(planner, ids(1, 100) + ids(2, 100)) == [new]


def test_a_small_change_leaves_the_large_index_alone():
    vocabulary = Vocabulary()
    first, *_ = vocabulary.publish_many(text(ids(seed, 100)) for seed in range(20))
    planner = planner_of(vocabulary)
    base = planner._catalog.for_tenant("a").layers[0].layer
    vocabulary.remove(first)
    added = vocabulary.publish(text(ids(50, 100)))
    assert matched(planner, ids(0, 100) + ids(50, 100)) == [added]
    assert planner._catalog.for_tenant("a").layers[0].layer is base
    assert vocabulary.publish(text(ids(0, 100))) == first
    assert matched(planner, ids(0, 100)) == [first]


def test_plans_go_on_during_an_open_transaction():
    vocabulary = Vocabulary()
    chunk = vocabulary.publish(text(ids(1, 100)))
    planner = planner_of(vocabulary)
    matched(planner, [1])
    with ThreadPoolExecutor() as pool, vocabulary.transaction():
        vocabulary.remove(chunk)
        assert pool.submit(matched, planner, ids(1, 100)).result(timeout=30) == [chunk]
    assert matched(planner, ids(1, 100)) == []


def test_plans_go_on_while_another_thread_indexes_and_a_removed_chunk_is_gone_at_once(monkeypatch):
    vocabulary = Vocabulary()
    kept, removed = vocabulary.publish_many([text(ids(1, 100)), text(ids(2, 100))])
    planner = planner_of(vocabulary)
    matched(planner, [1])
    started, release = threading.Event(), threading.Event()

    def slow_layer(*chunks):
        started.set()
        release.wait(30)
        return Layer(*chunks)

    monkeypatch.setattr(catalog, "Layer", slow_layer)
    vocabulary.remove(removed)
    added = vocabulary.publish(text(ids(3, 100)))
    with ThreadPoolExecutor() as pool:
        indexing = pool.submit(matched, planner, ids(3, 100))
        started.wait(30)
        assert matched(planner, ids(1, 100) + ids(2, 100)) == [kept]
        assert not indexing.done()
        release.set()
        assert indexing.result() == [added]


def test_a_hundred_rebuilds_beside_a_searching_thread_stay_correct_and_leave_nothing_behind():
    vocabulary = Vocabulary()
    steady, *_ = vocabulary.publish_many(text(ids(seed, 100)) for seed in range(10))
    planner = planner_of(vocabulary)
    stop = threading.Event()

    def search():
        answers = set()
        while not stop.wait(0.001):
            answers.add(tuple(matched(planner, ids(0, 100))))
        return answers

    def layers():
        gc.collect()
        return sum(type(thing) is Layer for thing in gc.get_objects())

    before = layers()
    with ThreadPoolExecutor() as pool:
        searching = pool.submit(search)
        for seed in range(100, 200):
            newest = vocabulary.publish(text(ids(seed, 500)), "rolling", replace=True)
            planner._catalog.for_tenant("a", wait=True)
            assert matched(planner, ids(seed - 1, 500) + ids(seed, 500)) == [newest]
        stop.set()
        assert searching.result() == {(steady,)}
    finish_merging(planner)
    assert layers() <= before + 2
    assert sum(len(part.layer.chunks) for part in planner._catalog.for_tenant("a").layers) < 30
