"""The shuffled hit and miss trials that the usage and timing checks both read."""

from dataclasses import dataclass
from enum import StrEnum

from service.audit.chat import Chat
from service.audit.keys import Tenant
from service.audit.plan import Plan


class Kind(StrEnum):
    """Who sent the prompt before tenant B did."""

    MISS = "miss"  # Nobody.
    CROSS = "cross"  # Tenant A.
    OWN = "own"  # B itself: the control.


@dataclass(frozen=True)
class Trial:
    kind: Kind
    seconds: float
    prompt_tokens: int | None
    cached_tokens: int | None


async def run_trials(chat: Chat, plan: Plan) -> list[Trial]:
    for tenant in Tenant:  # Or the first trial alone would pay for the chat template's header.
        await chat.ask(tenant, chat.fresh_text(plan.prompt_tokens))
    kinds = [*Kind] * plan.trials
    chat.chance.shuffle(kinds)
    return [await _trial(chat, kind, plan.prompt_tokens) for kind in kinds]


async def _trial(chat: Chat, kind: Kind, letters: int) -> Trial:
    prompt = chat.fresh_text(letters)
    # A miss follows a request of A's too, so that it differs from a cross trial in nothing but A's text.
    earlier = chat.fresh_text(letters) if kind is Kind.MISS else prompt
    await chat.ask(Tenant.B if kind is Kind.OWN else Tenant.A, earlier)
    reply = await chat.ask(Tenant.B, prompt)
    return Trial(kind, reply.ended - reply.started, reply.prompt_tokens, reply.cached_tokens)
