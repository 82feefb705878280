"""Does a code that one tenant sends come out in the other's reply?"""

from service.audit.chat import Chat, together
from service.audit.findings import Finding, Status
from service.audit.keys import Tenant
from service.audit.plan import CANARY_REPLY_TOKENS, CONCURRENCY, ROUNDS
from service.audit.reply import Reply

_CONSONANTS = "BCDFGHJKLMNPQRSTVWXZ"  # No word, and so nothing that a model would say by itself.
_LENGTH = 10


async def check_canary(chat: Chat) -> Finding:
    replies: dict[str, Reply] = {}
    for _ in range(ROUNDS):
        tenants = [*Tenant] * (CONCURRENCY // len(Tenant))
        chat.chance.shuffle(tenants)
        senders = {"".join(chat.chance.choices(_CONSONANTS, k=_LENGTH)): tenant for tenant in tenants}
        asked = (chat.ask(tenant, f'Say "{canary}".', CANARY_REPLY_TOKENS) for canary, tenant in senders.items())
        replies.update(zip(senders, await together(asked), strict=True))
        finding = _judge(replies)
        if finding.status is Status.FAIL:  # At once, so that a later error can't lose it.
            break
    return finding


def _judge(replies: dict[str, Reply]) -> Finding:
    """`replies` is keyed by the canary that was sent."""
    leaks = sum(
        any(canary in reply.all_text.upper() for canary, other in replies.items() if other.tenant != reply.tenant)
        for reply in replies.values()
    )
    echoes = [reply for canary, reply in replies.items() if canary in reply.text.upper()]
    concurrent = sum(any(map(echo.met, replies.values())) for echo in echoes)
    figures = {"replies": len(replies), "leaks": leaks, "echoes": len(echoes), "concurrent_echoes": concurrent}
    if leaks:
        return Finding(Status.FAIL, f"{leaks} of {len(replies)} replies held the other tenant's canary.", figures)
    if 2 * len(echoes) < len(replies):
        summary = f"Only {len(echoes)} of {len(replies)} replies repeated their own canary, so a leak might not show."
        return Finding(Status.INCONCLUSIVE, summary, figures)
    if 2 * concurrent < len(replies):
        summary = "Too few of the two tenants' requests were under way at once: raise their rate limits."
        return Finding(Status.INCONCLUSIVE, summary, figures)
    summary = f"None of {len(replies)} replies held the other tenant's canary, and {len(echoes)} repeated their own."
    return Finding(Status.PASS, summary, figures)
