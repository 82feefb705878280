import pytest

from dedup import Vocabulary
from service.tenancy.modes import Modes
from service.tenancy.salts import Salts
from tests.service.gateway.conftest import gateway, start_mock
from tests.service.sharing.conftest import server, site
from tests.support import ids, text

__all__ = ["gateway", "server", "site", "start_mock"]


@pytest.fixture
def filled(db, add_tenant):
    """The keys of a vocabulary that has something in every table that an export leaves out."""
    keys = {name: add_tenant(name) for name in ("admin", "acme", "bolt")}
    with Vocabulary(db) as vocabulary:
        vocabulary.publish(text(ids(1, 2000)), "shared", opening=True)
        vocabulary.publish(text(ids(2, 100)), "own", scope="tenant:acme")
        Salts(vocabulary).for_tenant("acme")
        Modes(vocabulary).set("bolt", "shadow", "test")
    return keys


@pytest.fixture
def backup(dedup, filled, tmp_path):
    dedup("backup", "backup.db")
    return tmp_path / "backup.db"
