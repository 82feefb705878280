from contextlib import ExitStack, closing

import pytest

from tests.service.sharing.support import Server, Site


@pytest.fixture
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture
def site(server, tmp_path):
    with ExitStack() as stack:
        yield lambda name: stack.enter_context(closing(Site(server.url, tmp_path / f"{name}.db")))
