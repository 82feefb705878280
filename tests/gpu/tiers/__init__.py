"""Helpers for engines with a small pool and tiers behind it."""

import pytest

from tests.support import ids

POOL, BLEND_POOL = 400, 800  # Building a movable copy takes room for each build.
places = pytest.mark.parametrize("place", ["host", "disk"])


def ask(engine, prompt, tenant="a", **options):
    return engine.generate(prompt, tenant=tenant, max_tokens=1, **options)


def wait_for_disk(engine):
    if engine._storage:
        engine._storage.flush()


def wait_for_uploads(engine):
    engine._storage.fleet._writer.submit(int).result()  # Uploads are in order.


def flush(engine):
    """Push everything out of the pool, and wait until what goes to disk is there."""
    ask(engine, ids(99, engine.context_limit - 1), "flusher", reuse="off")
    engine._store.make_room(engine.stats().capacity_tokens, None)
    wait_for_disk(engine)
    engine.stats()


def files(engine):
    wait_for_disk(engine)
    disk = engine._storage.disk
    return sorted(disk._folder.root.rglob("*.safetensors")) if disk else []
