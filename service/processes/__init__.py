"""One gateway in several processes behind one port.

*Workers* do what is costly: they authenticate, parse, plan and relay. The *supervisor* keeps all that there must be
only one of: the port, rate limits and queues, the routers, health checks, warm-ups, metrics and the shared state.
A request asks it twice, for a place in the queue and for a replica, and its stream never passes through it.
"""
