"""A KV connector for vLLM that supplies published openings to requests of any salt. Never imports `gpu`."""

from typing import Any


def __getattr__(name: str) -> Any:
    """vLLM finds the connector here by name. The gateway imports this package too, and must not load vLLM or torch."""
    if name != "DedupConnector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from service.connector.hooks import DedupConnector

    return DedupConnector
