"""Which replica each request of a trace goes to."""

import heapq
import random
from collections import Counter

from benchmarks.routing.traces import Trace
from service.gateway.routing import Opening, Router, Ticket


def round_robin(trace: Trace, replicas: int) -> list[int]:
    return [number % replicas for number in range(len(trace.requests))]


def routed(trace: Trace, replicas: int, seed: int, sidecars: int = 1, by_tenant: bool = False) -> list[int]:
    """Each request, or else each tenant, meets a sidecar at random. They share only their secret, made of `seed`."""
    names = [str(replica) for replica in range(replicas)]
    routers = [Router(names, str(seed).encode(), alone=sidecars == 1) for _ in range(sidecars)]
    chance, choices = random.Random(seed), []
    running: list[tuple[float, int, Router, Ticket]] = []
    for number, request in enumerate(trace.requests):
        while running and running[0][0] <= request.start:
            _, _, router, ticket = heapq.heappop(running)
            router.end(ticket)
        router = (random.Random(f"{seed} {request.tenant}") if by_tenant else chance).choice(routers)
        route = router.choose(request.tenant, request.tenant, request.tokens, Opening(request.opening))
        heapq.heappush(running, (request.end, number, router, router.start(route, route.replicas[0])))
        choices.append(int(route.replicas[0]))
    return choices


def busiest_share(choices: list[int]) -> float:
    return max(Counter(choices).values()) / len(choices)
