"""Recorded passes: real CUDA graphs on a GPU, and `recording.py` without one."""

import gc
from contextlib import contextmanager
from itertools import pairwise
from unittest.mock import MagicMock

import pytest
import torch

from dedup.blend.repair import harm_of
from gpu import EngineError
from gpu.model import graphs, runner
from gpu.scheduler import jobs
from tests.gpu.architectures import MODELS
from tests.gpu.support import DEVICE, assert_close, check_idle, engine_of, run_all, tiny_model
from tests.support import ids, text

triton = pytest.importorskip("triton")
DOCUMENT = ids(1, 70)


@pytest.fixture
def tapes(monkeypatch, uniform_interpreter):
    recorded = []
    if DEVICE == "cpu":
        from tests.gpu.recording import recorder

        monkeypatch.setattr(runner, "_can_record", lambda device: True)
        monkeypatch.setattr(graphs, "CudaRecorder", recorder(monkeypatch, recorded))
    return recorded


def small_model(name, layers=1):
    kind, changes = MODELS[name]
    smaller = {"layer_types": changes.get("layer_types", [])[:layers], "sliding_window": 2}
    changes = {key: smaller.get(key, value) for key, value in changes.items()}
    model = tiny_model(kind, **changes, num_hidden_layers=layers, max_position_embeddings=128)
    for title, weight in model.named_parameters():
        if "norm" in title or "bias" in title:  # They start out as no change, which would hide their being ignored.
            weight.data += torch.rand_like(weight)
    return model


def replies(model, vocabulary, **settings):
    """A build, two probes that can't share a pass, repairs at a shift, and decoding beside prefill."""
    engine = engine_of(model, vocabulary, step_tokens=64, repair=0.1, **settings)
    sent = [(ids(2, 5), "exact"), ([7, *DOCUMENT, *ids(3, 32)], "blend"), ([8, 9, *DOCUMENT[:66]], "blend")]
    requests = [engine.submit(prompt, tenant=reuse, reuse=reuse, max_tokens=2) for prompt, reuse in sent]
    run_all(engine)
    check_idle(engine)
    return [request.result() for request in requests]


@pytest.mark.slow
def test_a_recorded_pass_gives_the_bits_of_one_that_is_launched(vocabulary, tapes, monkeypatch):
    vocabulary.publish(text(DOCUMENT))
    model, probes = small_model("qwen3"), []
    monkeypatch.setattr(jobs, "harm_of", lambda *given: probes.append(given[1].tolist()) or harm_of(*given))
    recorded = replies(model, vocabulary, attention="triton")
    assert [reply.usage.moved_tokens for reply in recorded] == [0, 63, 30]
    assert recorded == replies(model, vocabulary, attention="triton", cuda_graphs=False)
    for reply, plain in zip(recorded, replies(model, vocabulary, attention="torch"), strict=True):
        assert_close(reply.logprobs, plain.logprobs)
    assert probes[:2] == probes[2:4]
    assert_close(probes[0] + probes[1], probes[4] + probes[5])


@pytest.mark.parametrize("name", sorted({MODELS[name][0]: name for name in MODELS}.values()))
def test_every_architecture_is_recorded_and_is_right(name, tapes):
    model = small_model(name)
    engine = engine_of(model, attention="triton", step_tokens=64)
    assert engine._core.runner._graphs is not None
    with torch.no_grad():
        expected = model(torch.tensor([ids(1, 3)], device=DEVICE)).logits[0, -1]
    assert_close(engine.prefill(ids(1, 3), tenant="a").logits, expected)


def test_the_models_own_layers_are_recorded_too(tapes):
    model = small_model("llama")
    recorded, plain = (
        engine_of(model, attention=attention, step_tokens=64, reproducible=False).prefill(ids(1, 3), tenant="a")
        for attention in ("triton", "torch")
    )
    assert_close(recorded.logits, plain.logits)


@pytest.mark.skipif(DEVICE == "cuda", reason="a real graph does not show its launches")
@pytest.mark.parametrize(("name", "with_probes", "without"), [("mistral", 12, 11), ("mixtral", 15, 14)])
def test_a_layer_takes_a_dozen_launches_or_so_and_one_fewer_in_decoding(tapes, name, with_probes, without):
    launches = []
    for layers in (1, 2):
        engine_of(small_model(name, layers), attention="triton", step_tokens=64)
        launches.append([tape.launches for tape in tapes[-2:]])
    assert [deep - shallow for shallow, deep in zip(*launches, strict=True)] == [with_probes, without]


def test_no_garbage_is_collected_during_a_capture(monkeypatch):
    collecting = []

    @contextmanager
    def capture(*_, **__):
        collecting.append(gc.isenabled())
        yield
        collecting.append(gc.isenabled())
        raise RuntimeError("the capture failed")

    with monkeypatch.context() as patches:
        patches.setattr(torch, "cuda", MagicMock(graph=capture))
        with pytest.raises(RuntimeError, match="the capture failed"):
            graphs.CudaRecorder()(lambda: None)
    assert (collecting, gc.isenabled()) == ([False, False], True)


def test_an_error_of_tritons_fails_the_request_and_the_engine_goes_on(monkeypatch):
    engine = engine_of(small_model("llama"), attention="triton", step_tokens=64, cuda_graphs=False)
    with monkeypatch.context() as patches:
        patches.setattr("gpu.kernels.rope.store", MagicMock(side_effect=triton.OutOfResources(2, 1, "threads")))
        with pytest.raises(EngineError, match="the request failed"):
            engine.generate(ids(1, 3), tenant="a", max_tokens=1)
    assert len(engine.generate(ids(1, 3), tenant="a", max_tokens=1).tokens) == 1
    check_idle(engine)


@pytest.mark.parametrize("most", [64, 100, 2048, 10_000])
def test_padding_is_less_than_a_tile_or_an_eighth(most):
    sizes = graphs.graph_sizes(most)
    assert (sizes[0], sizes[-1]) == (16, most)
    assert all(0 < larger - size <= max(64, size / 8) for size, larger in pairwise(sizes))
    assert len(sizes) < 50
