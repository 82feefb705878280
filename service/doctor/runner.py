"""Runs the doctor's steps in order."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import replace

from service.doctor import steps
from service.doctor.client import DoctorClient, ExaminationError
from service.doctor.facts import ServerFacts, identify, read_facts
from service.doctor.results import STEPS, StepResult, StepStatus
from service.doctor.trial import run_trial

POLL_SECONDS = 0.25


async def examine(
    client: DoctorClient, wait_seconds: float, expects_connector: bool, on_wait: Callable[[], None]
) -> AsyncIterator[StepResult]:
    """A result for each of `STEPS`. It first waits for probes and warm-ups, and calls `on_wait` if it must."""

    def is_busy(facts: ServerFacts) -> bool:
        return facts.is_probing or (expects_connector and facts.is_warming)

    try:
        kind, release = await identify(client)
        facts, deadline = await read_facts(client, kind), time.monotonic() + wait_seconds
        if wait_seconds and is_busy(facts):
            on_wait()
            while is_busy(facts) and time.monotonic() < deadline:
                await asyncio.sleep(POLL_SECONDS)
                facts = await read_facts(client, kind)
    except ExaminationError as error:
        yield StepResult("server", StepStatus.FAILED, "it can't be examined", (error.advice,))
        for result in steps.skipped("the server can't be examined", *STEPS[1:]):
            yield result
        return
    yield StepResult("server", StepStatus.OK, f"token-dedup {release}, as {'an' if kind[0] == 'e' else 'a'} {kind}")
    results = steps.of_gateway(facts, expects_connector) if kind == "gateway" else steps.of_other_server(facts)
    for result in results:
        yield result
    if kind == "plan-only server":
        yield StepResult("trial", StepStatus.NOT_APPLICABLE, "it runs no model")
    elif results[-1].status is StepStatus.NOT_APPLICABLE or (kind == "gateway" and not facts.healthy):
        yield replace(results[-1], step="trial")  # For the same reason as the openings.
    else:
        yield await run_trial(client, facts)
