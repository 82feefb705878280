"""Starts engines on a stub driver, for `test_kernel_builds.py`. Runs in a process without Triton's interpreter."""

from contextlib import contextmanager, nullcontext
from itertools import count
from tempfile import TemporaryDirectory
from unittest.mock import patch
from weakref import WeakKeyDictionary

import pytest
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from dedup import Vocabulary
from gpu import Engine
from gpu.attention import rope, triton_backend
from gpu.engine import sizing
from gpu.kernels import dense, tiling
from gpu.kernels.card import Card
from gpu.model import graphs, runner
from tests.gpu.architectures import MODELS
from tests.gpu.kernels.stub_driver import SHARED_MEMORY, StubDriver
from tests.gpu.recording import WAITING
from tests.gpu.support import TINY, tiny_model
from tests.support import ids, numerals, text

SETTINGS = {"kv_tokens": 2048, "step_tokens": 192, "attention": "triton", "repair": 0.1}


@contextmanager
def on_card(capability=90, really_compiles=False):
    """The engine takes any device for that card. A graph is a pass that is launched again."""
    driver = StubDriver(capability, really_compiles)
    triton.runtime.driver.set_active(driver)
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(triton.compiler, "compile", driver.compile)
        patches.setattr(Card, "of", lambda device: Card("stub", 132, SHARED_MEMORY[capability]))
        patches.setattr(triton_backend, "require_runnable", lambda device: None)
        patches.setattr(runner, "_can_record", lambda device: True)
        patches.setattr(graphs, "CudaRecorder", lambda: lambda work: work() or work)
        yield driver, patches


def start_on_meta(patches, kind, shape, dtype=torch.bfloat16, **settings):
    """The `meta` device has shapes and no values, so a model of any size is free."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **shape), dtype=dtype)
    real = rope.RopeTable
    patches.setattr(rope, "RopeTable", lambda frequencies, *rest: real(torch.ones(len(frequencies)), *rest))
    patches.setattr("gpu.engine.core.model_fingerprint", lambda model: "no values")
    Engine(model, tokenizer=numerals(), **SETTINGS | {"step_tokens": 64} | settings).close()
    return model


def builds_of_engine(capability, kind, shape, dtype=torch.bfloat16, only=None, planted=None):
    """All that an engine compiles, or `only` the kernels so named. `planted` changes attention's constants."""
    with on_card(capability, only or True) as (driver, patches):
        constants = triton_backend.constants
        patches.setattr(triton_backend, "constants", lambda *given: constants(*given) | (planted or {}))
        start_on_meta(patches, kind, {"num_hidden_layers": 1, **shape}, dtype)
    return driver.builds


def builds_of_tilings():
    """Each tiling that the tuner tries, for one of the fused forms in turn."""
    rows, weight = (torch.empty(size, 4096, dtype=torch.bfloat16, device="meta") for size in (64, 4096))
    forms = (
        lambda matmuls: matmuls.side_by_side(rows, [weight, weight[:1024], weight[:1024]]),
        lambda matmuls: matmuls(rows, weight, rows),
        lambda matmuls: matmuls.gated(rows, weight, weight),
    )
    with on_card(really_compiles=True) as (driver, patches):
        for how, form in zip(tiling.TILINGS, forms * 2, strict=True):
            patches.setattr(tiling, "PLAIN", how)
            form(dense.Matmuls())
    return driver.builds


class Capture(TorchDispatchMode):
    """Raises at what would abort a CUDA graph's capture, or leave the graph with a stale value."""

    def __init__(self):
        super().__init__()
        self.launches = 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        name = operator.overloadpacket.__name__
        if name in WAITING or (keywords or {}).get("device") == torch.device("cpu"):
            raise RuntimeError(f"{name} needs the host")
        self._check(name, (arguments, keywords))
        return operator(*arguments, **(keywords or {}))

    def on_launch(self, arguments):
        self.launches += 1
        self._check("a kernel", arguments)

    def _check(self, name, arguments):
        if any(torch.is_tensor(leaf) and leaf.is_cpu for leaf in tree_leaves(arguments)):
            raise RuntimeError(f"{name} reads a host tensor")


PLANTED = {
    None: lambda queries, host: queries,
    "sync": lambda queries, host: queries * queries.max().item(),
    "copy to the host": lambda queries, host: queries.cpu(),
    "host tensor": lambda queries, host: queries * host.to(queries.device),
}


def launches_in_graphs(name, reproducible=True, planted=None):
    """Records an architecture on the `meta` device. Raises if a capture would fail."""
    capture, host, attend = Capture(), torch.ones(1), triton_backend.TritonAttention.__call__

    with on_card() as (driver, patches):

        def record(work):
            driver.on_launch = capture.on_launch
            with capture:
                work()

        patches.setattr(graphs, "CudaRecorder", lambda: record)
        patches.setattr(
            triton_backend.TritonAttention,
            "__call__",
            lambda self, q, layer: attend(self, PLANTED[planted](q, host), layer),
        )
        kind, changes = MODELS[name]
        start_on_meta(patches, kind, TINY | changes, reproducible=reproducible)
    return capture.launches


class PeakMemory(TorchDispatchMode):
    """The most bytes that tensors made under it have held at once."""

    def __init__(self):
        super().__init__()
        self.peak, self._sizes = 0, WeakKeyDictionary()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **(keywords or {}))
        given = [leaf.untyped_storage() for leaf in tree_leaves((arguments, keywords)) if torch.is_tensor(leaf)]
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if torch.is_tensor(leaf)):
            if storage not in given:
                self._sizes[storage] = storage.nbytes()
        self.peak = max(self.peak, sum(self._sizes.values()))
        return result


def scratch_of_a_pass(kind, shape, tokens=2048, context=131_072):
    """The bytes that the largest pass takes, and those that the default pool's sizing expects."""
    memory = PeakMemory()

    def record(work):
        with memory:
            work()

    with on_card() as (_, patches):
        patches.setattr(graphs, "CudaRecorder", lambda: record)
        patches.setattr(graphs, "graph_sizes", lambda most: [most])
        shape = shape | {"num_hidden_layers": 2, "max_position_embeddings": context}
        model = start_on_meta(patches, kind, shape, kv_tokens=context, step_tokens=tokens)
    return memory.peak, sizing._pass_bytes(model, tokens, context, uses_kernels=True)


def late_work(name, warms_up=True, **settings):
    """What is compiled or tuned after `Engine()` has returned: at a first start, and at one with cached tilings."""
    kind, changes = MODELS[name]
    model, late, timings = tiny_model(kind, **changes), [], count()
    with TemporaryDirectory() as cache:
        for _ in range(2):
            with on_card() as (driver, patches):
                patches.setenv("TRITON_CACHE_DIR", cache)
                patches.setattr(tiling, "_is_worth_tuning", lambda weight: True)
                # The winner differs from each size to the next.
                patches.setattr(
                    tiling, "milliseconds", lambda _, d=driver: d.compiled.append("tuning") or next(timings) % 5
                )
                with nullcontext() if warms_up else patch.object(runner.ModelRunner, "_warm_up"):
                    engine = Engine(model, vocabulary := Vocabulary(), tokenizer=numerals(), **SETTINGS | settings)
                assert driver.compiled or not warms_up
                driver.compiled.clear()
                _serve_all_kinds_of_pass(engine, vocabulary)
                late += driver.compiled
    return late


def _serve_all_kinds_of_pass(engine, vocabulary):
    """Passes of one row, of multiples of 16 and of neither; a build, a probe, and contexts of one split and of two."""
    with engine:
        vocabulary.publish(text(ids(1, 100)))
        for length in (1, 16, 33, 100, 1100):
            engine.generate(ids(length, length), tenant="a", max_tokens=2, reuse="off")
        requests = [engine.submit(ids(number, 3), tenant=str(number), max_tokens=2) for number in range(20)]
        blended = engine.generate([7, *ids(1, 100), *ids(2, 40)], tenant="b", reuse="blend", max_tokens=3)
        assert blended.usage.moved_tokens
        assert all(request.result().tokens for request in requests)
