"""Each supported architecture against its stock logits."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import corpora
from dedup import DedupError, Vocabulary
from gpu import Engine, UnsupportedModelError
from gpu.model.architectures import MODEL_TYPES
from tests.gpu.architectures import MODELS, rope
from tests.gpu.support import (
    DEVICE,
    TINY,
    assert_close,
    check_idle,
    check_reply,
    engine_of,
    head_cost,
    stock_logits,
    stock_movable,
    tiny_model,
)
from tests.support import HEADER, ids, numerals, text

OPENING, DOCUMENT = ids(1, 90), ids(2, 120)
PROMPT = [*HEADER, *OPENING, *ids(3, 21), *DOCUMENT, *ids(4, 40)]


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    model_type, changes = MODELS[request.param]
    return tiny_model(model_type, **changes)


@pytest.fixture
def vocabulary():
    vocabulary = Vocabulary()
    vocabulary.publish_many([text(OPENING), text(DOCUMENT)])
    return vocabulary


def test_every_supported_type_is_tested():
    assert {model_type for model_type, _ in MODELS.values()} == set(MODEL_TYPES)


@pytest.mark.parametrize(("reuse", "cached"), [("off", 0), ("exact", 92), ("blend", 92)])
def test_logits_match_stock_with_everything_moved_recomputed(model, new_engine, reuse, cached):
    engine = new_engine(repair=1.0, step_tokens=100)
    state = engine.prefill(PROMPT, tenant="a", reuse=reuse)
    assert_close(state.logits, stock_logits(model, PROMPT)[-1])
    assert (state.usage.cached_tokens, state.usage.moved_tokens) == (cached, 0)
    assert engine.stats().built_tokens == {"off": 0, "exact": 92, "blend": 92 + head_cost(120) - 2 * len(HEADER)}[reuse]
    for tenant in ("a", "b"):
        check_reply(model, PROMPT, engine.generate(PROMPT, tenant=tenant, reuse=reuse, max_tokens=5))


def test_a_moved_span_equals_the_same_span_run_at_its_new_offset(model, new_engine, monkeypatch):
    prompt = [*ids(5, 300), *DOCUMENT, *ids(6, 40)]
    state = new_engine(repair=0).prefill(prompt, tenant="a", reuse="blend")
    assert state.usage.moved_tokens == 120
    if model.config.model_type == "ministral3":  # The span was built before the position at which queries first grow.
        monkeypatch.setitem(model.config.rope_parameters, "llama_4_scaling_beta", 0.0)
    (alone, _), compared = stock_movable(model, DOCUMENT, 300), 0
    for ours, theirs in zip(state.cache.layers, alone.layers, strict=True):
        kept = min(ours.keys.shape[2] - 39, 120)  # A sliding layer keeps only its window.
        assert_close(ours.keys[:, :, -39 - kept : -39], theirs.keys[:, :, -kept:], 5e-4)
        assert_close(ours.values[:, :, -39 - kept : -39], theirs.values[:, :, -kept:], 5e-4)
        compared += kept
    assert compared > 100


def test_stock_generate_continues_a_prefill(model, new_engine):
    state = new_engine().prefill(PROMPT, tenant="a")
    settings = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    continued = model.generate(state.input_ids, past_key_values=state.cache, **settings)
    expected = model.generate(state.input_ids, **settings)
    assert torch.equal(continued.sequences, expected.sequences)
    assert_close(torch.cat(continued.logits), torch.cat(expected.logits))


@pytest.mark.parametrize("name", ["llama", "gemma2", "gemma3", "ministral3", "phi3 partial rotary"])
@pytest.mark.slow
def test_the_kernel_serves_a_blended_request_as_the_torch_path_does(name, vocabulary):
    pytest.importorskip("triton")
    model = tiny_model(MODELS[name][0], **MODELS[name][1])
    prompt = [*ids(3, 9), *DOCUMENT[:80]]  # Short, since Triton's interpreter takes its time for each token.
    kernel, plain = (
        engine_of(model, vocabulary, attention=attention, reproducible=False, repair=0.15).generate(
            prompt, tenant="a", reuse="blend", max_tokens=3
        )
        for attention in ("triton", "torch")
    )
    assert (kernel.tokens, kernel.usage) == (plain.tokens, plain.usage)
    assert kernel.usage.moved_tokens > 30
    assert_close(kernel.logprobs, plain.logprobs)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("ministral", {"sliding_window": 3}),
        ("ministral3", rope("default", original_max_position_embeddings=4, llama_4_scaling_beta=0.5)),
    ],
)
def test_the_triton_layers_keep_each_layers_window_and_each_querys_scale(name, changes):
    pytest.importorskip("triton")
    model, prompt = tiny_model(name, **MODELS[name][1] | changes), ids(1, 10)
    assert_close(
        engine_of(model, attention="triton").prefill(prompt, tenant="a").logits, stock_logits(model, prompt)[-1]
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.slow
def test_half_precision_stays_near_stock(tmp_path, vocabulary, dtype):
    model = tiny_model(initializer_range=0.05)
    model.save_pretrained(tmp_path)
    numerals().save_pretrained(tmp_path)
    engine = Engine(tmp_path, vocabulary, dtype=dtype, repair=1)
    assert engine.stats().bytes_per_token == 2 * 2 * 2 * 16 * 2
    assert_close(engine.prefill(PROMPT, tenant="a", reuse="blend").logits, stock_logits(model, PROMPT)[-1], 0.03)


@pytest.mark.parametrize(
    ("model_type", "changes", "cause"),
    [
        ("gpt2", {}, "'gpt2' is not supported"),
        ("mamba", {}, "'mamba' is not supported"),
        ("gpt_oss", {}, "'gpt_oss' is not supported"),
        ("llama", rope("dynamic", factor=2.0), "'dynamic', whose table changes"),
        (
            "phi3",
            {**rope("longrope", short_factor=[1.0] * 8, long_factor=[4.0] * 8), "original_max_position_embeddings": 64},
            "'longrope', whose table changes",
        ),
        ("gemma3_text", {"use_bidirectional_attention": True}, "both directions"),
    ],
)
def test_an_unsupported_model_is_refused_by_name_before_its_weights_are_read(tmp_path, model_type, changes, cause):
    AutoConfig.for_model(model_type, **{**(TINY if changes else {}), **changes}).save_pretrained(tmp_path)
    with pytest.raises(UnsupportedModelError, match=cause):
        Engine(tmp_path)


def test_a_loaded_model_shares_its_weights_and_stays_as_it_was():
    model = tiny_model().train()
    before = stock_logits(model, PROMPT)
    engine = Engine(model)
    check_reply(model, [5, 6, 7], engine.generate("5 6 7", tenant="a", max_tokens=3))
    assert engine._core.runner.model.model.embed_tokens.weight is model.model.embed_tokens.weight
    unpacked = engine if DEVICE == "cuda" else Engine(model, reproducible=False)  # The CPU's kernels pack a copy.
    assert unpacked._core.runner.model.lm_head.weight is model.lm_head.weight
    assert (model.training, model.config._attn_implementation) == (True, "eager")
    assert torch.equal(stock_logits(model, PROMPT), before)
    with pytest.raises(DedupError, match="convert it"):
        Engine(model, dtype="bfloat16")
    with pytest.raises(UnsupportedModelError, match="no language head"):
        Engine(model.model)


@pytest.mark.slow
def test_a_real_model_answers_as_stock_does_from_a_published_system_prompt(smol):
    model = AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32).to(DEVICE)
    tokenizer, vocabulary = AutoTokenizer.from_pretrained(smol), Vocabulary()
    vocabulary.publish(system := corpora.system_prompt("code-review"))
    messages = [{"role": "system", "content": system}, {"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").to(DEVICE)
    expected = model.generate(**inputs, max_new_tokens=20, do_sample=False)[0, inputs.input_ids.shape[1] :].tolist()
    engine = Engine(model, vocabulary, kv_tokens=1024)
    reply = engine.generate(messages, tenant="a", max_tokens=20)
    assert (reply.tokens, reply.text) == (expected, tokenizer.decode(expected, skip_special_tokens=True))
    assert "Paris" in reply.text
    assert reply.usage.computed_tokens < 25
    check_idle(engine)
