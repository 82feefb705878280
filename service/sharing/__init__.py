"""State that several sidecars share through Valkey or Redis. Importing this loads neither the client nor aiohttp."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from aiohttp import web

__all__ = ["attach"]


def attach(app: "web.Application") -> None:
    """Keep the server's file and rate limits in step with those of all that have the same `shared_state`."""
    from service.sharing.sidecar import Sidecar

    Sidecar(app).attach()
