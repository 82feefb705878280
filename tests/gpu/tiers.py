"""Helpers for engines with a small pool and tiers behind it."""

import pytest

from tests.support import ids

POOL = 400
places = pytest.mark.parametrize("place", ["host", "disk"])


def ask(engine, prompt, tenant="a", **options):
    return engine.generate(prompt, tenant=tenant, max_tokens=1, **options)


def flush(engine):
    """Push everything out of the pool, and wait until what goes to disk is there."""
    ask(engine, ids(99, engine.context_limit - 1), "flusher", reuse="off")
    engine._shop.store.make_room(POOL, None)
    engine._wait_for_disk()
    engine.stats()


def files(engine):
    engine._wait_for_disk()
    disk = engine._storage.disk
    return sorted(disk._folder.root.rglob("*.safetensors")) if disk else []
