import numpy as np
import pytest

from dedup import Vocabulary
from tests.gpu.support import check_idle, engine_of, tiny_model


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

    def make(**settings):
        made.append(engine_of(model, vocabulary, **settings))
        return made[-1]

    yield make
    for engine in made:
        check_idle(engine)


@pytest.fixture
def engine(new_engine):
    return new_engine()
