import pytest
from aiohttp.test_utils import TestServer

from service.accounts import Accounts
from service.http.app import create_app
from service.settings import Settings
from tests.support import numerals


@pytest.fixture
def db(tmp_path):
    """The server's file. An engine that is to see the server's chunks takes `Vocabulary(db)`."""
    return tmp_path / "dedup.db"


@pytest.fixture
def accounts(db):
    accounts = Accounts(db)
    yield accounts
    accounts.close()


@pytest.fixture
def add_tenant(accounts):
    """Returns the new key, before or after `serve`. The name "admin" gives the admin's."""
    return lambda name: accounts.add(name, "test")


@pytest.fixture
def serve(aiohttp_client, db):
    """A client of a new server on loopback. `defaults` and `tenants` are dicts, as in the settings file."""

    async def start(engine=None, *, planner_tokenizer=None, **settings):
        settings = Settings.model_validate({"model": "tiny", "db": db, **settings})
        app = create_app(settings, engine, planner_tokenizer or numerals())
        return await aiohttp_client(TestServer(app))  # A TestServer cancels the handler of a client that has left.

    return start
