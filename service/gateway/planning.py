"""Plans the prompts that are relayed, to route them. If planning fails or is slow, the request goes on without."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from dedup import Cord, DedupError, Planner, PromptError
from dedup.planning.opening_use import OpeningUse, cord_matches
from dedup.planning.published import Published
from service.gateway.prompts import Reading
from service.gateway.routing import Opening
from service.http.state import ServerState
from service.protocol.request import Json
from service.savings.ledger import AsSent, ReplyReuse
from service.tenancy.caller import Caller

QUICK_BYTES = 16 * 2**10  # Of a parsed body. Its plan takes a few milliseconds at most, as a thread's turn may too.
_log = logging.getLogger(__name__)


class PlanInput(NamedTuple):
    """What is planned. With `keep`, it enters the tenant's history."""

    caller: Caller
    reading: Reading
    body: Json
    keep: bool


@dataclass(frozen=True)
class PromptPlan:
    """A relayed prompt's cord, and the published opening that it starts with."""

    cord: Cord  # Of the longest prompt, if there are several.
    opening: Opening | None
    use: OpeningUse
    arranged: "PromptPlan | None" = None  # In shadow mode, the plan that it would have if it were arranged.

    @property
    def hit(self) -> int:
        """The prompt's tokens that lie in the opening. An engine always computes a prompt's last token."""
        return min(self.opening.length, len(self.cord.tokens) - 1) if self.opening else 0

    def tokens_beyond(self, other: "PromptPlan") -> int:
        return len(self.cord.tokens) - len(other.cord.tokens)


PlanTask = asyncio.Task[PromptPlan]


class PlanRunner:
    """Runs plans as background tasks with a time limit, and counts those that fail."""

    def __init__(self, state: ServerState) -> None:
        self._state, self._metrics = state, state.metrics
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self, model: str, request: PlanInput, tries_arranging: bool, is_quick: bool) -> PlanTask | None:
        """Start to plan a request. The task ends within `plan_seconds`, unless its thread is stuck.

        A plan that `is_quick` is made on the event loop if it can't have to wait, since a thread would cost it more.
        """
        if (planner := self._state.backend.planners.get(model)) is None:
            self._metrics.add("unplanned", "no_tokenizer")
            return None
        task = asyncio.create_task(self._run(planner, request, tries_arranging, is_quick))
        self._tasks.add(task)
        task.add_done_callback(self._on_done)
        return task

    async def result(self, task: PlanTask | None) -> PromptPlan | None:
        """Wait at most `plan_seconds` for a plan."""
        if task is None:
            return None
        await asyncio.wait([task], timeout=self._state.settings.plan_seconds)
        return finished(task)

    def count_reuse(self, reuse: ReplyReuse, plan: PromptPlan | None, as_sent: Callable[[], PlanInput] | None) -> None:
        """Count a reply's savings. Where arranging may have a part in them, the request is first planned as sent."""
        if plan is None or as_sent is None or self._state.savings.own_prefix(reuse) == reuse.prefix_tokens:
            self._state.count_reuse(reuse)
            return
        planner = self._state.backend.planners[reuse.place.model]

        async def count() -> None:
            found = None
            with suppress(DedupError):  # A template may refuse it as it was sent.
                sent = await self._state.workers.run(reuse.tenant, lambda: _plan(planner, as_sent()))
                found = AsSent(sent.use.length, plan.tokens_beyond(sent))
            self._state.count_reuse(reuse._replace(as_sent=found))

        self._tasks.add(task := asyncio.create_task(count()))
        task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _run(self, planner: Planner, request: PlanInput, tries_arranging: bool, is_quick: bool) -> PromptPlan:
        state, tenant, policy = self._state, request.caller.tenant, request.caller.policy
        is_inline = is_quick and not policy.profile and state.workers.is_idle_for(tenant)
        if is_inline and (published := planner.catalog.ready_for(tenant)) is not None:
            plan = _plan_among(published, planner, request)
            state.metrics.record_plan(tenant, plan.cord, plan.use)
            return plan
        work = partial(_plan_both_ways if tries_arranging else _plan, planner, request)
        with state.retention.keeping(tenant, policy.retention_seconds):  # It may outlast its request.
            async with state.memory.using(tenant), asyncio.timeout(state.settings.plan_seconds):
                plan = await state.workers.run(tenant, work)
                state.metrics.record_plan(tenant, plan.cord, plan.use)
        return plan

    def _on_done(self, task: PlanTask) -> None:
        self._tasks.discard(task)
        if task.cancelled() or (error := task.exception()) is None:
            return
        cause = "slow" if isinstance(error, TimeoutError) else "prompt" if isinstance(error, PromptError) else "fault"
        self._metrics.add("unplanned", cause)
        if cause == "fault":
            _log.error("the planner failed, so a request was relayed without a plan", exc_info=error)


def finished(task: PlanTask) -> PromptPlan | None:
    """The task's plan if it has already succeeded, and otherwise None."""
    return task.result() if task.done() and not task.cancelled() and task.exception() is None else None


def _plan(planner: Planner, request: PlanInput) -> PromptPlan:
    caller, reading, body, keep = request
    plan = partial(planner.plan, tenant=caller.tenant, salt=caller.salt(body), keep=keep, profile=caller.policy.profile)
    cords = (plan(**prompt._asdict()) for prompt in reading.prompts(body, planner.encoder.template))
    return _with_opening(max(cords, key=lambda cord: len(cord.tokens)), planner.catalog.for_tenant(caller.tenant))


def _plan_among(published: Published, planner: Planner, request: PlanInput) -> PromptPlan:
    """The same for a request with one prompt and no profile, without a look at the file."""
    caller, reading, body, keep = request
    (prompt,) = reading.prompts(body, planner.encoder.template)
    return _with_opening(planner.plan_among(published, prompt, caller.tenant, caller.salt(body), keep), published)


def _plan_both_ways(planner: Planner, request: PlanInput) -> PromptPlan:
    """The plan of the prompt as it was sent, with what arranging would make of it. That leaves no history."""
    plan, arranged = _plan(planner, request), request.reading.arrange(planner, request.body, request.caller.tenant)
    other = _plan(planner, request._replace(body=arranged.body, keep=False)) if arranged.changed else plan
    return replace(plan, arranged=other)


def _with_opening(cord: Cord, published: Published) -> PromptPlan:
    chunk, length = published.longest_prefix(cord.tokens)
    use = OpeningUse.of(cord.tokens, chunk, length, published, cord_matches(cord))
    return PromptPlan(cord, Opening(length, chunk.scope) if chunk else None, use)
