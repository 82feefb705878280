import os
from contextlib import ExitStack
from importlib.util import find_spec

import pytest

from benchmarks.vllm_sharing.model import VLLM_ENVIRONMENT, write_model
from dedup import Vocabulary
from service.tenancy.salts import Salts
from tests.service.sharing.support import Server
from tests.support import numerals


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), numerals())


@pytest.fixture(scope="session")
def vllm_config(model_folder):
    if find_spec("vllm") is None:
        pytest.skip("needs vLLM, which .ci/vllm installs")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in VLLM_ENVIRONMENT.items():
            patch.setenv(name, value)
        from tests.service.connector.engine import base_config

        yield base_config(model_folder)


@pytest.fixture
def server(vllm_config, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture
def vocabulary(tmp_path):
    with Vocabulary(tmp_path / "dedup.db") as opened:
        yield opened


@pytest.fixture
def salts(vocabulary):
    return Salts(vocabulary)


@pytest.fixture
def start(vllm_config, vocabulary, salts, monkeypatch):
    """Starts an engine. At the end each must be idle, with only its pinned blocks in use."""
    from tests.service.connector.engine import Engine

    monkeypatch.setattr("service.connector.scheduler.warmup.PUBLICATION_WAIT_SECONDS", 0)
    monkeypatch.setattr("service.connector.scheduler.startup.started_at", lambda: float("inf"))
    monkeypatch.setattr("service.connector.scheduler.scheduler.BUSY_FILE_SECONDS", 60)  # Outlasts a slow writer.
    monkeypatch.delenv("DEDUP_SHARED_STATE", raising=False)
    with ExitStack() as engines:

        def start(**settings):
            settings.setdefault("db", os.fspath(vocabulary.database.path))
            engine = Engine(vllm_config, salts, **settings)
            engines.callback(engine.close)
            engines.callback(engine.check_balance)
            return engine

        yield start
