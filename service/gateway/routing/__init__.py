"""Cache-aware routing: chooses which replica serves a request. It does no I/O, reads no clock and loads no torch."""

from service.gateway.routing.keys import Opening, PromptKeys
from service.gateway.routing.rendezvous import RendezvousHash
from service.gateway.routing.router import CAPACITY, Route, Router

__all__ = ["CAPACITY", "Opening", "PromptKeys", "RendezvousHash", "Route", "Router"]
