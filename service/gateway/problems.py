"""Finds what is wrong with a gateway's replicas, from its health checks, probes and warm-ups."""

from collections.abc import Iterator

from dedup.corpus.report.formatting import counted
from service.gateway.backends.replica import Replica
from service.gateway.control import ControlPlane
from service.gateway.warmup.client import NO_CONNECTOR
from service.http.problems import Problem, ProblemKind
from service.protocol.request import Json

_UNHELD: dict[str, tuple[ProblemKind, str]] = {
    "mismatched": ("tokenizer_differs", "for which it has other token IDs than this gateway"),
    "too_short": ("chunks_too_short", "under 64 tokens or under one block"),
    "full": ("chunks_no_room", "for which it has no room"),
}


def fleet_problems(gateway: ControlPlane) -> Iterator[Problem]:
    for replica in gateway.replicas:
        yield from _of_replica(replica)
    for model in gateway.models():
        if model not in gateway.planners:
            yield Problem.of("no_tokenizer", model, "has no tokenizer here, so its requests are only relayed")
    for warming in gateway.warmer.status():
        yield from _of_warm_ups(warming)


def _of_replica(replica: Replica) -> Iterator[Problem]:
    paths = [route.path for route, found in replica.isolation.items() if found in ("pooled", "unverified")]
    if not replica.healthy:
        yield Problem.of("backend_down", replica.url, f"takes no requests: {replica.problem}")
    elif paths and replica.settings.trust_group is None:
        message = f"is not known to keep tenants' caches apart on {', '.join(paths)}, so tenants are refused there"
        yield Problem.of("not_isolated", replica.url, message)


def _of_warm_ups(warming: Json) -> Iterator[Problem]:
    subject = f"{warming['model']} at {warming['url']}"
    if warming["fault"] == NO_CONNECTOR:
        yield Problem.of("no_connector", subject, "runs no connector, so each tenant computes published text itself")
    elif warming["fault"]:
        yield Problem.of("warm_up_failed", subject, f"can't be warmed: {warming['fault']}")
    if warming["same_template"] is False:
        yield Problem.of("template_differs", subject, "renders chats otherwise than this gateway, so they may miss")
    for state, (kind, reason) in _UNHELD.items():
        if count := warming["chunks"].get(state):
            yield Problem.of(kind, subject, f"lacks {counted(count, 'chunk')} {reason}")
