"""Any kind of prompt to checked token IDs."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from dedup.errors import PromptError, require_unicode
from dedup.identity import require_name
from dedup.per_tenant import PerTenant, require_salt
from dedup.text.messages import Message, Tool
from dedup.text.template import ChatTemplate
from dedup.text.tokenizer import PieceMemo, Tokenizer
from dedup.token_ids import checked_token_ids
from dedup.tokens import Tokens

Prompt = str | Sequence[Message] | Sequence[int] | Tokens

MAX_PROMPT_CHARACTERS = 16_000_000


class PromptEncoder:
    """Remembers up to `memo_tokens` of each tenant's text, so that a next turn is tokenised only where new."""

    def __init__(
        self, loaded_tokenizer: Any, max_tokens: int, limit_cause: str, memo_tokens: int, id_count: int | None = None
    ) -> None:
        self.tokenizer = Tokenizer(loaded_tokenizer)
        self.template = ChatTemplate(loaded_tokenizer)
        self._max_tokens = max_tokens
        self._limit = f"the limit of {max_tokens:,} tokens ({limit_cause})"
        self._max_characters = min(max_tokens * self.tokenizer.longest_token * 2, MAX_PROMPT_CHARACTERS)
        self._id_count = id_count or self.tokenizer.id_count
        self._memos = PerTenant(lambda: PieceMemo(memo_tokens), memo_tokens)

    def encode(
        self, prompt: Prompt, tools: Sequence[Tool] | None, tenant: str, salt: str | None = None, keep: bool = True
    ) -> Tokens:
        require_name("a tenant", tenant)
        require_salt(salt)
        memo = self._memos.get(tenant, salt) if keep else None
        ids: Any = prompt
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            ids = self._encode_messages(prompt, tools, memo)
        elif tools:
            raise PromptError("tools need a prompt that is a list of messages")
        elif isinstance(prompt, str):
            ids = self._encode_text(prompt, memo)
        elif isinstance(prompt, list | tuple):
            self._require_length(len(prompt))
        tokens = checked_token_ids(ids, self._id_count)
        self._require_length(len(tokens))
        return tokens

    def count(self, prompt: Prompt, tools: Sequence[Tool] | None, tenant: str) -> int:
        """The prompt's length, past the limit on tokens too. Keeps nothing."""
        unlimited = copy.copy(self)
        unlimited._max_tokens = unlimited._max_characters = MAX_PROMPT_CHARACTERS
        unlimited._limit = f"the limit of {MAX_PROMPT_CHARACTERS:,} tokens"
        return len(unlimited.encode(prompt, tools, tenant, keep=False))

    def forget(self, tenant: str) -> None:
        self._memos.forget(tenant)

    def _encode_messages(self, messages: Sequence[Any], tools: Sequence[Tool] | None, memo: PieceMemo | None) -> Any:
        if len(messages) > self._max_tokens:
            raise PromptError(f"the prompt has {len(messages):,} messages, past {self._limit}")
        text = self.template.render(messages, tools)
        if self.template.needs_own_encoding:
            self._require_text(text)
            return self.template.encode(messages, tools)
        return self._encode_text(text, memo)

    def _encode_text(self, text: str, memo: PieceMemo | None) -> Tokens:
        self._require_text(text)
        tokens = self.tokenizer.encode(text, memo, self._max_tokens)
        if len(tokens) > self._max_tokens:
            raise PromptError(f"the prompt has at least {len(tokens):,} tokens, past {self._limit}")
        return tokens

    def _require_text(self, text: str) -> None:
        if len(text) > self._max_characters:
            raise PromptError(
                f"the prompt has {len(text):,} characters, past {self._limit} or of {self._max_characters:,} characters"
            )
        require_unicode(text, "the prompt", PromptError)

    def _require_length(self, count: int) -> None:
        if count > self._max_tokens:
            raise PromptError(f"the prompt has {count:,} tokens, past {self._limit}")
