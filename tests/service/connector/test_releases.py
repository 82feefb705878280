"""An engine that the connector can't share in goes on serving, each salt on its own, and says why."""

import pytest

from tests.service.connector.support import OPENING, PRIVATE, WHOLE, publish


@pytest.fixture
def warnings(monkeypatch):
    """vLLM's logger doesn't pass its records on to pytest's."""
    logged = []
    monkeypatch.setattr("service.connector.log.log.warning", lambda text, *values: logged.append(text % values))
    return logged


def check_serves_salted(engine, vocabulary, warnings, cause):
    engine.may_be_off = True
    publish(vocabulary)
    receipt = engine.warm(OPENING).receipt
    cached = [engine.ask(tenant, OPENING + PRIVATE).cached for tenant in ("acme", "bolt", "acme")]
    assert cached == [0, 0, 224]
    assert (receipt.outcome, engine.blocks_in_use) == ("bypassed", 0)
    assert cause in receipt.reason
    assert [text for text in warnings if "shares nothing" in text and cause in text]


@pytest.mark.parametrize(
    ("part", "name", "value", "cause"),
    [
        ("scheduler_config", "scheduler_cls", "vllm.PrefixLMScheduler", "both directions"),
        ("model_config", "runner_type", "draft", "left to right"),
    ],
)
def test_an_engine_of_another_kind(start, vocabulary, warnings, part, name, value, cause):
    engine = start(change=lambda config, _: setattr(getattr(config, part), name, value))
    check_serves_salted(engine, vocabulary, warnings, cause)


def test_an_unknown_kind_of_cache(start, vocabulary, warnings, monkeypatch):
    monkeypatch.setattr("service.connector.internals._SPARSE", set())
    check_serves_salted(start(kind="sliding"), vocabulary, warnings, "unknown kind: SlidingWindowManager")


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("core.kv_cache_manager.KVCacheManager.get_num_cached_tokens", "has no attribute 'get_num_cached_tokens'"),
        ("core.block_pool.BlockPool.evict_blocks", "has no attribute 'evict_blocks'"),
        ("kv_cache_interface.KVCacheGroup.max_allocated_blocks_per_request", "differs from the releases"),
    ],
)
def test_a_release_without_a_name(start, vocabulary, warnings, monkeypatch, target, cause):
    monkeypatch.delattr(f"vllm.v1.{target}")
    check_serves_salted(start(), vocabulary, warnings, cause)


def test_a_release_with_cascade_attention(start, vocabulary, warnings, monkeypatch):
    name = "vllm.v1.core.kv_cache_manager.KVCacheManager.get_num_common_prefix_blocks"
    monkeypatch.setattr(name, lambda *_: [0], raising=False)
    check_serves_salted(start(), vocabulary, warnings, "cascade attention")


def test_a_release_that_hashes_a_request_only_once(start, vocabulary, warnings, monkeypatch):
    from vllm.v1.request import Request

    update = Request.update_block_hashes

    def with_the_first_salt(request):
        salt, request.cache_salt = request.cache_salt, vars(request).setdefault("first_salt", request.cache_salt)
        update(request)
        request.cache_salt = salt

    monkeypatch.setattr(Request, "update_block_hashes", with_the_first_salt)
    check_serves_salted(start(), vocabulary, warnings, "can be hashed under another salt")


def test_a_release_that_caches_under_the_hashes_that_it_looked_up(start, vocabulary, warnings, monkeypatch):
    """There a tenant that missed would write public hashes."""
    from vllm.v1.core.kv_cache_manager import KVCacheManager

    look_up, allocate = KVCacheManager.get_computed_blocks, KVCacheManager.allocate_slots

    def remember(manager, request, *arguments):
        request.looked_up = request.block_hashes
        return look_up(manager, request, *arguments)

    def recall(manager, request, *arguments, **named):
        request.block_hashes = request.looked_up
        return allocate(manager, request, *arguments, **named)

    monkeypatch.setattr(KVCacheManager, "get_computed_blocks", remember)
    monkeypatch.setattr(KVCacheManager, "allocate_slots", recall)
    check_serves_salted(start(), vocabulary, warnings, "never writes a public hash")


def test_a_release_whose_scheduler_looks_up_in_another_way(start, vocabulary, warnings):
    engine = start()
    del engine.scheduler.kv_cache_manager.get_computed_blocks
    check_serves_salted(engine, vocabulary, warnings, "without get_computed_blocks")


def test_a_release_that_keeps_its_cache_manager_to_itself(start, vocabulary, warnings, monkeypatch):
    monkeypatch.setattr("service.connector.hooks.DedupConnector.bind_kv_cache_manager", lambda *_: None)
    check_serves_salted(start(), vocabulary, warnings, "doesn't give connectors its KV cache manager")


def test_a_difference_that_shows_late_releases_the_pins(start, vocabulary, warnings, monkeypatch):
    engine = start()
    publish(vocabulary)
    engine.warm(OPENING)
    monkeypatch.setattr("service.connector.internals.prompt_tokens", lambda request: request.renamed)
    check_serves_salted(engine, vocabulary, warnings, "has no attribute 'renamed'")


def test_a_new_input_that_vllm_hashes_keeps_a_request_from_the_shared_blocks(start, vocabulary, monkeypatch):
    from vllm.v1.core import kv_cache_utils

    engine = start()
    publish(vocabulary)
    engine.warm(OPENING)
    monkeypatch.setattr(kv_cache_utils, "_gen_prompt_embeds_extra_hash_keys", lambda *_: [("steering", b"north")])
    assert engine.ask("acme", OPENING).cached == 0


def test_a_tokenizer_of_another_library_gives_way_to_the_models_own_files(start, vocabulary, monkeypatch):
    monkeypatch.setattr("service.connector.internals.loaded_tokenizer", lambda _: object())
    engine = start()
    publish(vocabulary)
    engine.warm(OPENING)
    assert engine.ask("acme", OPENING).cached == WHOLE


def test_a_tokenizer_that_cant_be_read_is_named(start, vocabulary, warnings, monkeypatch, tmp_path):
    def of_another_library(config):
        config.model_config.tokenizer = str(tmp_path)
        return object()

    monkeypatch.setattr("service.connector.internals.loaded_tokenizer", of_another_library)
    check_serves_salted(start(), vocabulary, warnings, "the connector's `tokenizer` setting")
