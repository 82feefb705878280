"""Carries out a plan, one stage at a time."""

from collections.abc import Callable
from datetime import UTC, datetime
from itertools import count

from service.audit.chat import Chat
from service.audit.checks.canary import check_canary
from service.audit.checks.context import check_context
from service.audit.checks.load import check_load
from service.audit.checks.timing import check_timing
from service.audit.checks.usage import check_usage
from service.audit.client import Client
from service.audit.errors import RequestError
from service.audit.findings import Finding, Status
from service.audit.plan import CHECKS, Plan, Stage
from service.audit.report import Report
from service.audit.trials import Trial, run_trials

Progress = Callable[[str, int, int], None]


async def run_audit(client: Client, model: str, plan: Plan, progress: Progress) -> Report:
    """A request that fails ends the audit. What was found before it is still reported."""
    started_at, started = datetime.now(UTC), client.instruments.clock()
    client.allow(plan.request_bound)
    unreached = Finding(Status.COULD_NOT_RUN, "The audit had stopped.")
    findings = {check: unreached if check in plan.checks else Finding(Status.SKIPPED, "") for check in CHECKS}
    trials: list[Trial] = []
    for stage in plan.stages:
        chat = Chat(client, model, _begin(stage, progress))
        try:
            if "canary" in stage.checks:
                findings["canary"] = await check_canary(chat)
            elif "context" in stage.checks:
                findings["context"] = await check_context(chat, plan)
            elif "load" in stage.checks:
                findings["load"] = await check_load(chat)
            else:
                trials = await run_trials(chat, plan)
                if "usage" in stage.checks:
                    findings["usage"] = check_usage(trials, plan.prompt_tokens)
                if "timing" in stage.checks:
                    findings["timing"] = check_timing(trials)
        except RequestError as error:
            findings |= dict.fromkeys(stage.checks, Finding(Status.COULD_NOT_RUN, str(error)))
            break
    seconds, quote = client.instruments.clock() - started, client.keys.quote
    return Report(quote(client.root), quote(model), started_at, seconds, plan, client.sent, findings, trials)


def _begin(stage: Stage, progress: Progress) -> Callable[[], None]:
    done = count()

    def advance() -> None:
        progress(stage.name, next(done), stage.requests)

    advance()
    return advance
