"""Greedy one-message chats with the audited model, and the random text for them."""

import asyncio
import string
from collections.abc import Awaitable, Callable, Iterable

from service.audit.client import Client
from service.audit.keys import Tenant
from service.audit.reply import Reply


class Chat:
    def __init__(self, client: Client, model: str, on_reply: Callable[[], None]) -> None:
        self._client, self._model, self._on_reply = client, model, on_reply
        self.chance = client.instruments.chance

    def fresh_text(self, letters: int) -> str:
        """Letters between spaces are a token each in common tokenizers, so equal counts give equal lengths."""
        return " ".join(self.chance.choices(string.ascii_lowercase, k=letters))

    async def ask(self, tenant: Tenant, prompt: str, max_tokens: int = 1, **options: object) -> Reply:
        messages = [{"role": "user", "content": prompt}]
        body = {"model": self._model, "messages": messages, "max_tokens": max_tokens, "temperature": 0, **options}
        answer = await self._client.request(tenant, "/chat/completions", body)
        self._on_reply()
        return Reply.read(answer.document, tenant, answer.started, answer.ended)


async def together(requests: Iterable[Awaitable[Reply]]) -> list[Reply]:
    """Raises only once all have ended, so that none runs on into the next check."""
    replies = []
    for outcome in await asyncio.gather(*requests, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
        replies.append(outcome)
    return replies
