"""A KV connector for vLLM, with which requests of any `cache_salt` read one copy of each published opening.

    hooks.py       `DedupConnector`, which vLLM calls, and which turns sharing off if anything is amiss
    internals.py   all that is used of vLLM beyond its connector interface and its configuration
    scheduler/     decides which blocks are pinned, and which of them each request may hit
    worker/        copies blocks to and from host memory: those past the budget, and those that replicas exchange
    metadata.py    what the scheduler and the workers exchange in each step

Blocks come only from warm-ups, which the gateway sends. Nothing here imports `gpu`.
"""

from typing import Any


def __getattr__(name: str) -> Any:
    """vLLM finds the connector here by name. It is loaded on demand, so this package imports without vLLM or torch."""
    if name != "DedupConnector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from service.connector.hooks import DedupConnector

    return DedupConnector
