import numpy as np
import pytest

from dedup import Vocabulary
from gpu import Tiers
from tests.gpu.support import always_load_from_tiers, check_idle, engine_of, tiny_model
from tests.gpu.tiers import POOL


@pytest.fixture(scope="session")
def model():
    return tiny_model()


@pytest.fixture
def uniform_interpreter(monkeypatch):
    """Triton's interpreter multiplies with BLAS, which rounds a row by its place in the tile. A GPU does not."""
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: (a[:, :, None].astype(dtype) * b[None]).sum(1))


@pytest.fixture
def vocabulary():
    return Vocabulary()


@pytest.fixture
def new_engine(model, vocabulary):
    """Makes engines, and checks their accounts when the test ends."""
    made = []

    def make(model=model, **settings):
        made.append(engine_of(model, vocabulary, **settings))
        return made[-1]

    yield make
    for engine in made:
        check_idle(engine)
        engine.close()


@pytest.fixture
def spilling(new_engine, tmp_path):
    """Makes engines with a tier, which always load: a tiny model would be faster to compute."""

    def make(place, tiers=None, **settings):
        chosen = {"host_tokens": 4096} if place == "host" else {"disk": tmp_path / "kv", "private_on_disk": True}
        engine = new_engine(tiers=Tiers(**chosen | (tiers or {})), **{"kv_tokens": POOL} | settings)
        always_load_from_tiers(engine)
        return engine

    return make


@pytest.fixture
def engine(new_engine):
    return new_engine()
