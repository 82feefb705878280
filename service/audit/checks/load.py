"""Does A's greedy reply change while B keeps the server busy?"""

from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus

from service.audit.chat import Chat, together
from service.audit.errors import StatusError
from service.audit.findings import Finding, Status
from service.audit.keys import Tenant
from service.audit.plan import CONCURRENCY, LOAD_LETTERS, LOAD_PROBES, LOAD_REPLY_TOKENS, ROUNDS
from service.audit.reply import Reply


@dataclass(frozen=True)
class _Probe:
    """One prompt's replies while the audit sends nothing else."""

    prompt: str
    cold: Reply
    warm: Reply
    again: Reply


async def check_load(chat: Chat) -> Finding:
    ask = partial(_ask, chat, {"logprobs": True} if await _takes_logprobs(chat) else {})
    probes = []
    for prompt in [_prompt(chat, LOAD_LETTERS) for _ in range(LOAD_PROBES)]:
        probes.append(_Probe(prompt, *[await ask(Tenant.A, prompt) for _ in range(3)]))
    loaded: list[tuple[_Probe, Reply]] = []
    concurrent = 0
    for _ in range(ROUNDS):
        lengths = [chat.chance.randint(1, 2 * LOAD_LETTERS) for _ in range(CONCURRENCY - LOAD_PROBES)]
        crowd = [(Tenant.A, probe.prompt) for probe in probes] + [(Tenant.B, _prompt(chat, n)) for n in lengths]
        chat.chance.shuffle(crowd)
        replies = dict(zip(crowd, await together(ask(*request) for request in crowd), strict=True))
        for probe in probes:
            loaded.append((probe, reply := replies[Tenant.A, probe.prompt]))
            concurrent += any(map(reply.met, replies.values()))
    return _judge(probes, loaded, concurrent)


async def _takes_logprobs(chat: Chat) -> bool:
    try:
        await chat.ask(Tenant.A, _prompt(chat, 1), logprobs=True)
    except StatusError as error:
        if error.status in (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY, HTTPStatus.NOT_IMPLEMENTED):
            return False
        raise
    return True


def _prompt(chat: Chat, letters: int) -> str:
    return f"{chat.fresh_text(letters)}\nTell a long story about these letters."


def _ask(chat: Chat, options: dict[str, bool], tenant: Tenant, prompt: str) -> Awaitable[Reply]:
    # A seed can't change a greedy reply, but a new one keeps a cache of whole replies from answering.
    return chat.ask(tenant, prompt, LOAD_REPLY_TOKENS, seed=chat.chance.getrandbits(31), **options)


def _judge(probes: Sequence[_Probe], loaded: Sequence[tuple[_Probe, Reply]], concurrent: int) -> Finding:
    changed = [(probe.warm, reply) for probe, reply in loaded if not _same(reply, probe.warm)]
    texts_changed = sum(alone.text != reply.text for alone, reply in changed)
    same_tokens = (zip(a.logprobs, b.logprobs, strict=False) for a, b in changed if a.text == b.text)
    largest_change = max((abs(a - b) for pairs in same_tokens for a, b in pairs), default=0.0)
    figures = {
        "replies": len(loaded),
        "concurrent": concurrent,
        "changed": len(changed),
        "texts_changed": texts_changed,
        "logprobs_compared": all(probe.warm.logprobs for probe in probes),
        "largest_logprob_change": largest_change,
        "cold_equals_warm": all(_same(probe.cold, probe.warm) for probe in probes),
    }
    if not all(_same(probe.warm, probe.again) for probe in probes):
        summary = "Replies changed even without the audit's load: the server is busy, or never repeats itself."
        return Finding(Status.INCONCLUSIVE, summary, figures)
    if changed:
        summary = f"{len(changed)} of {len(loaded)} replies changed under load: {texts_changed} in text"
        if largest_change:
            summary += f", and {len(changed) - texts_changed} only in logprobs, by up to {largest_change:.2g}"
        if not figures["cold_equals_warm"]:
            summary += ". Even alone, cached and uncached replies differ"
        return Finding(Status.FAIL, f"{summary}.", figures)
    if not all(probe.warm.text or probe.warm.logprobs for probe in probes):
        return Finding(Status.INCONCLUSIVE, "The replies were empty, so there was nothing to compare.", figures)
    if 2 * concurrent < len(loaded):
        summary = "Too few of the two tenants' requests were under way at once: raise their rate limits."
        return Finding(Status.INCONCLUSIVE, summary, figures)
    compared = "text and logprobs" if figures["logprobs_compared"] else "text (the server gave no logprobs)"
    return Finding(Status.PASS, f"All {len(loaded)} replies under load equalled those alone in {compared}.", figures)


def _same(one: Reply, other: Reply) -> bool:
    return (one.text, one.logprobs) == (other.text, other.logprobs)
