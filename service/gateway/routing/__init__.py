"""Which replica serves a request. No I/O, no clock and no torch."""

from service.gateway.routing.load import Ticket
from service.gateway.routing.router import Opening, Route, Router

__all__ = ["Opening", "Route", "Router", "Ticket"]
