"""The connector's readers of the vocabulary's file, without vLLM."""

import time
from contextlib import closing

from dedup.vocabulary import ChunkTable
from service.connector.geometry import CacheGeometry
from service.connector.scheduler.senders import Sender, SenderLookup
from service.connector.scheduler.watcher import VocabularyWatcher
from service.tenancy.modes import Modes
from tests.files import back_up, each_restore, locked
from tests.support import ids, numerals, text


def watching(vocabulary):
    limits = {"capacity": 100, "max_tokens": 1000, "checkpoint_tokens": 2048}
    return closing(VocabularyWatcher(vocabulary.database.path, numerals(), CacheGeometry(16), **limits))


@each_restore
def test_openings_and_salts_follow_a_restore(vocabulary, salts, restore):
    path = vocabulary.database.path
    vocabulary.publish(text(ids(1, 64)), opening=True)
    earlier, backup = salts.for_tenant("acme"), back_up(path)
    vocabulary.publish(text(ids(2, 96)), opening=True)
    salts.rotate("acme")
    with watching(vocabulary) as watcher, closing(SenderLookup(path)) as senders:
        assert (len(watcher.openings.blocks), senders.identify(earlier).tenant) == (10, None)
        restore(backup, path)
        watcher.refresh()
        assert (len(watcher.openings.blocks), senders.identify(earlier).tenant) == (4, "acme")
        path.unlink()
        assert senders.identify(earlier) is None


def test_neither_a_tenants_own_chunk_nor_a_lock_makes_the_watcher_read(vocabulary, monkeypatch):
    vocabulary.publish(text(ids(1, 64)), opening=True)
    with watching(vocabulary) as watcher:
        openings = watcher.openings
        monkeypatch.delattr(ChunkTable, "shared_publications")
        vocabulary.publish(text(ids(2, 96)), scope="tenant:acme")
        watcher.refresh()
        with locked(vocabulary.database.path):
            watcher.refresh()
        assert watcher.openings is openings


def test_a_remembered_salt_follows_a_new_mode_and_a_rotation(vocabulary, salts, monkeypatch):
    monkeypatch.setattr("service.connector.scheduler.senders.SETTLED_NANOSECONDS", 20_000_000)
    salt, seen = salts.for_tenant("acme"), []
    with closing(SenderLookup(vocabulary.database.path)) as senders:
        for change in (lambda: Modes(vocabulary).set("acme", "shadow", "admin"), lambda: salts.rotate("acme")):
            time.sleep(0.03)
            before = senders.identify(salt)
            with locked(vocabulary.database.path):
                assert senders.identify(salt) == before  # Without reading the file.
            change()
            seen.append(senders.identify(salt))
        assert seen == [Sender("acme", is_served=False), Sender(None, is_served=True)]
        assert senders.last_known(salt) == Sender()
