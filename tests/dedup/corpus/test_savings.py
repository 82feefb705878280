import json
from collections import OrderedDict

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from dedup import DedupError, Vocabulary
from dedup.corpus.report.formatting import line_of
from dedup.corpus.savings.model_size import ModelSize, model_size
from gpu.model.loading import kv_bytes_per_token
from tests.dedup.corpus.support import chat, spliced_log
from tests.gpu.support import engine_of, tiny_model
from tests.support import ids, text

SYSTEM = ids(1, 155)  # With the template, an opening of 160 tokens.


def prefix_cache(log, pooled, blocks=10**9):
    """The oracle: a plain LRU cache of 16-token blocks, which loses a path's end first. Returns the tokens computed."""
    cache, computed = OrderedDict(), 0
    for tenant, prompt in log:
        keys = [(None if pooled else tenant, *prompt[:stop]) for stop in range(16, len(prompt) + 1, 16)]
        computed += len(prompt) - min(16 * sum(key in cache for key in keys), len(prompt) - 1)
        for key in reversed(keys):
            cache[key] = cache.pop(key, None)
        while len(cache) > blocks:
            cache.popitem(last=False)
    return computed


@pytest.mark.parametrize("seed", range(3))
def test_prefix_caches_agree_with_a_plain_simulation_at_every_size(analyse, seed):
    log = spliced_log(seed, requests=80)
    report = analyse(log).report
    assert (report["requests"], report["tenants"]) == (80, 6)
    assert report["prompt_tokens"] == sum(len(prompt) for _, prompt in log)
    for policy, pooled in (("isolated_prefix", False), ("pooled_prefix", True)):
        assert report["computed_tokens"][policy] == prefix_cache(log, pooled)
        expected = [prefix_cache(log, pooled, size // 16) for size in report["curve"]["cache_tokens"]]
        assert report["curve"][policy] == pytest.approx(expected, rel=0.01)
        assert expected[0] > 1.1 * expected[-1]
    assert sum(row["isolated_prefix"] for row in report["by_tenant"]) == report["computed_tokens"]["isolated_prefix"]


@pytest.mark.parametrize("mode", ["exact", "blend"])
def test_the_estimates_are_near_what_the_engine_computes(analyse, mode):
    log = spliced_log(5, requests=60)
    result, vocabulary = analyse(log), Vocabulary()
    for candidate in result.candidates:
        vocabulary.publish(candidate.text, opening=candidate.opening)
    model, report = tiny_model(), result.report

    def engines_work(kv_tokens):
        engine = engine_of(model, vocabulary, kv_tokens=kv_tokens, repair=report["repair"])
        replies = [engine.generate(prompt, tenant=tenant, reuse=mode, max_tokens=1) for tenant, prompt in log]
        return sum(reply.usage.computed_tokens for reply in replies) + engine.stats().built_tokens, engine.stats()

    work, stats = engines_work(40_000)
    assert report["computed_tokens_after_repair"][mode] == pytest.approx(work, rel=0.06)
    assert report["stored_tokens"][mode] == pytest.approx(stats.cached_tokens, rel=0.08)
    assert report["curve"][mode][report["curve"]["cache_tokens"].index(4096)] == pytest.approx(
        engines_work(4096)[0], rel=0.25
    )


def test_the_headline_is_mined_on_earlier_requests_and_scored_on_later_ones(analyse):
    def requests(system, tenants):
        return [(tenant, chat(system, ids(10 + ord(tenant), 37))) for tenant in tenants]

    report = analyse(
        requests(SYSTEM, "abcdef") + requests(SYSTEM, "ghi") + requests(ids(2, 155), "jkl"), price=2
    ).report
    assert report["computed_tokens"]["exact"] == 160 + 158 + 12 * 40  # The two openings share the header.
    headline = report["headline"]
    assert headline["computed_tokens"]["isolated_prefix"] == 6 * 200
    assert headline["computed_tokens"]["exact"] == 160 + 3 * 40 + 3 * 200  # The second system prompt came too late.
    assert headline["cost"]["exact"] == 880 * 2 / 1e6
    assert (headline["with_withheld"], report["verdict"]["kind"]) == (None, "exact")
    assert "1.36×" in report["verdict"]["text"]


def test_withheld_candidates_count_only_once_approved(analyse):
    report = analyse([(f"t{n}", SYSTEM + ids(10 + n, 20)) for n in range(12)]).report
    assert report["headline"]["factor"]["exact"] == 1
    assert report["headline"]["with_withheld"]["computed_tokens"]["exact"] == 155 + 6 * 20
    assert report["verdict"] == {  # vLLM shares nine blocks, and computes 144 + 6 * 31 of 1,050 tokens.
        "kind": "approve",
        "text": "This needs the withheld candidates to be approved. Worth it with vLLM: 3.18× fewer tokens computed as "
        "sent. The embedded server gives 3.82× as sent. Without them the best factor is 1.00×.",
    }


@pytest.mark.parametrize(
    ("tenants", "why", "holds"),
    [
        ([None] * 8, "no request names a tenant", "saves 72% of the prompt tokens."),
        (["a", "b", *[None] * 6], "6 of 8 requests name no tenant", "an upper bound"),
        ("abababab", "the log has 2 tenants and a candidate needs 3", "saves 62% of the prompt tokens."),
        (
            "abcd",
            "the log's earlier half has 2 tenants and a candidate needs 3",
            "gives vLLM 2.61× as sent: an upper bound",
        ),
    ],
)
def test_too_few_tenants_leave_sharing_unjudged(analyse, tenants, why, holds):
    log = [(tenant, SYSTEM + ids(10 + n, 20)) for n, tenant in enumerate(tenants)]
    verdict = analyse(log[::-1]).report["verdict"]
    assert verdict["kind"] == "unjudged"
    assert verdict["text"].startswith(f"Sharing between tenants can't be judged, since {why}. What still holds: ")
    assert holds in verdict["text"]


def test_a_log_without_repeats_has_little_to_gain(analyse):
    report = analyse([(f"t{n % 4}", ids(n, 200)) for n in range(12)]).report
    assert set(report["computed_tokens"].values()) == {2400}
    assert (report["verdict"]["kind"], report["advice"]) == ("little", [])


def test_without_tenants_the_report_says_so_and_gives_what_still_holds(analyse):
    result = analyse([{"prompt": text([5 + n % 2, *ids(2, 300), *ids(3, 40)])} for n in range(4)])
    report = result.report
    assert "No tenant field" in report["caveats"][0]
    assert "from own history, if the unnamed requests are all one tenant's" in report["verdict"]["text"]
    assert result.candidates == []
    assert report["verbatim_repeats"]["same_tenant"] == 0.5
    assert report["computed_tokens"]["blend"] < 0.6 * report["computed_tokens"]["isolated_prefix"]


def test_requests_are_taken_in_order_of_time(analyse):
    early, late = {"tenant": "a", "timestamp": 1_600_000_000}, {"tenant": "b", "timestamp": 1_600_000_050}
    report = analyse([{**late, "prompt": text(SYSTEM)}, {**early, "prompt": text(SYSTEM)}]).report
    assert {row["tenant"]: row["pooled_prefix"] for row in report["by_tenant"]} == {"a": 155, "b": 11}


@pytest.mark.parametrize("is_chat", [True, False])
def test_vllm_keeps_one_copy_of_an_openings_whole_blocks(analyse, is_chat):
    """Five tenants send 200 tokens each, of which the first 168 are shared: ten blocks, and 8 tokens more."""
    if is_chat:
        log = [(f"t{n}", chat(ids(1, 163), ids(10 + n, 29))) for n in range(5)]
    else:
        log = [(f"t{n}", ids(1, 168) + ids(10 + n, 32)) for n in range(5)]
    report = analyse(log, model=ModelSize("m", 100, 5000)).report
    assert report["prompt_tokens"] == 5 * 200
    assert line_of(report, "vllm", "isolated")["kv_bytes"] == 100 * 5 * 200
    assert line_of(report, "vllm", "as_sent")["kv_bytes"] == 100 * (160 + 5 * 40)
    assert line_of(report, "embedded", "as_sent")["kv_bytes"] == 100 * (168 + 5 * 32)


def test_memory_follows_the_models_config(analyse, tmp_path):
    model = tiny_model()
    model.config.save_pretrained(tmp_path / "model")
    size = model_size(str(tmp_path / "model"))
    assert size.kv_bytes_per_token == engine_of(model).stats().bytes_per_token // 2
    assert size.weight_bytes == pytest.approx(2 * model.num_parameters(), rel=0.01)
    memory = analyse([("a", SYSTEM)], model=ModelSize("m", 100, 5000)).report["memory"]
    assert (memory["kv_bytes"]["exact"], memory["gpu_bytes"]["exact"]) == (15_500, 5000 + 1024 * 100)
    (tmp_path / "other.json").write_text(json.dumps({"name": "x"}))
    with pytest.raises(DedupError, match="num_hidden_layers"):
        model_size(str(tmp_path / "other.json"))


def gemma3(**sizes):
    return {"model_type": "gemma3", "text_config": {"model_type": "gemma3_text", "sliding_window": 1024, **sizes}}


def mistral3(text_type, layers, width, inner, **others):
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner, "vocab_size": 131_072}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    return {"model_type": "mistral3", "text_config": {"model_type": text_type, **sizes, **heads, **others}}


@pytest.mark.parametrize(
    "config",
    [
        gemma3(num_hidden_layers=34, hidden_size=2560, intermediate_size=10240),
        gemma3(
            num_hidden_layers=48,
            hidden_size=3840,
            intermediate_size=15360,
            num_attention_heads=16,
            num_key_value_heads=8,
        ),
        mistral3("mistral", 40, 5120, 32768),
        mistral3("ministral3", 26, 3072, 9216, tie_word_embeddings=True),
    ],
    ids=["Gemma 3 4B", "Gemma 3 12B", "Mistral Small 3.1", "Ministral 3 3B"],
)
def test_a_multimodal_config_gives_its_text_models_size_with_what_it_leaves_to_defaults(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path).text_config, dtype=torch.bfloat16)
    size = model_size(str(tmp_path))
    assert size.kv_bytes_per_token == kv_bytes_per_token(model)
    assert size.weight_bytes == pytest.approx(2 * model.num_parameters(), rel=0.001)
