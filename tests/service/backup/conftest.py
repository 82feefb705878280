import shutil
from contextlib import closing

import pytest

from dedup import Vocabulary
from dedup.vocabulary.backup import back_up
from service.tenancy.accounts import Accounts
from service.tenancy.modes import Modes
from service.tenancy.salts import Salts
from tests.service.gateway.conftest import gateway, start_mock
from tests.service.sharing.conftest import server, site
from tests.support import ids, text

__all__ = ["gateway", "server", "site", "start_mock"]


@pytest.fixture(scope="session")
def originals(tmp_path_factory):
    """A vocabulary with something in every table that an export leaves out, its backup, and its keys."""
    folder = tmp_path_factory.mktemp("originals")
    with closing(Accounts(db := folder / "dedup.db")) as accounts:
        keys = {name: accounts.add(name, "test") for name in ("admin", "acme", "bolt")}
    with Vocabulary(db) as vocabulary:
        vocabulary.publish(text(ids(1, 2000)), "shared", opening=True)
        vocabulary.publish(text(ids(2, 100)), "own", scope="tenant:acme")
        Salts(vocabulary).for_tenant("acme")
        Modes(vocabulary).set("bolt", "shadow", "test")
    back_up(db, folder / "backup.db")
    return folder, keys


@pytest.fixture
def filled(originals, db):
    """Fills `db`, and returns its keys."""
    folder, keys = originals
    shutil.copy(folder / "dedup.db", db)
    return keys


@pytest.fixture
def backup(originals, filled, tmp_path):
    return shutil.copy(originals[0] / "backup.db", tmp_path / "backup.db")
