"""What the checks use of a chat completion."""

from dataclasses import dataclass
from typing import Self

from service.audit.documents import dig, first_count, strings
from service.audit.errors import RequestError
from service.audit.keys import Tenant

_CACHED_TOKENS = (
    "usage.prompt_tokens_details.cached_tokens",
    "usage.prompt_cache_hit_tokens",
    "usage.cache_read_input_tokens",
    "timings.cache_n",
)
_GENERATED_TEXT = ("reasoning_content", "reasoning", "content")


@dataclass(frozen=True)
class Reply:
    tenant: Tenant
    started: float
    ended: float
    text: str
    all_text: str  # Every string in the body, since a leak need not be in the message.
    logprobs: tuple[float, ...]
    prompt_tokens: int | None
    cached_tokens: int | None

    @classmethod
    def read(cls, document: object, tenant: Tenant, started: float, ended: float) -> Self:
        message, scored = dig(document, "choices", 0, "message"), dig(document, "choices", 0, "logprobs", "content")
        if not isinstance(message, dict):
            raise RequestError("the server's answer is not a chat completion: it has no choices[0].message")
        logprobs = [dig(token, "logprob") for token in scored] if isinstance(scored, list) else []
        return cls(
            tenant,
            started,
            ended,
            text="".join(part for name in _GENERATED_TEXT for part in strings(message.get(name))),
            all_text="\n".join(strings(document)),
            logprobs=tuple(float(value) for value in logprobs if isinstance(value, int | float)),
            prompt_tokens=first_count(document, "usage.prompt_tokens"),
            cached_tokens=first_count(document, *_CACHED_TOKENS),
        )

    def met(self, other: "Reply") -> bool:
        """Whether two tenants had these under way at once, which a rate limit can prevent."""
        return self.tenant != other.tenant and self.started < other.ended and other.started < self.ended
