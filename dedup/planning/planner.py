"""The planner's core, which the library and the engine share: it turns a prompt into a cord."""

import threading
from collections.abc import Sequence
from typing import Any

from dedup.arranging.arranger import Arranger
from dedup.identity import PUBLIC, history_id
from dedup.matching.history import History
from dedup.matching.scan import Match, Scanner
from dedup.outline import Outline
from dedup.planning.catalog import Catalog
from dedup.planning.cord import Cord, Segment
from dedup.planning.published import Published
from dedup.planning.rendering import PromptArguments
from dedup.text.encoder import Prompt, PromptEncoder
from dedup.text.messages import Message, TemplateKwargs, Tool
from dedup.tokens import MIN_RUN, TokenChunk, TokenRun, Tokens, checked_token_ids
from dedup.vocabulary import Vocabulary


class _LockedHistory(History[TokenChunk]):
    """A tenant's history, with the lock that its concurrent requests share."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self.lock = threading.Lock()


class CordPlanner:
    """Tokenises a tenant's prompt, and matches it against published chunks and that tenant's history. Thread-safe."""

    def __init__(self, vocabulary: Vocabulary, encoder: PromptEncoder, history_tokens: int = 0) -> None:
        self.encoder = encoder
        self.catalog = Catalog(vocabulary, encoder.tokenizer, encoder.template.header)
        self.arranger = Arranger(vocabulary.database, self.catalog.listing, encoder.template)
        self._vocabulary = vocabulary
        self._history_tokens = history_tokens
        self.tenants = encoder.tenants  # One registry, for the encoder's state and for all that is built on it.
        self._histories = self.tenants.per_tenant(lambda: _LockedHistory(history_tokens), history_tokens)

    def plan(
        self,
        prompt: Prompt,
        *,
        tenant: str,
        tools: Sequence[Tool] | None = None,
        chat_template_kwargs: TemplateKwargs | None = None,
        salt: str | None = None,
        keep: bool = True,
    ) -> Cord:
        """The prompt's cord. With `keep`, the history of this tenant and salt is matched, and then extended."""
        tokens = self.encoder.encode(prompt, tools, tenant, salt, keep, chat_template_kwargs)
        return self._cord_of(tokens, self.catalog.for_tenant(tenant), tenant, salt, keep)

    def plan_among(
        self, published: Published, prompt: PromptArguments, tenant: str, salt: str | None, keep: bool
    ) -> Cord:
        """The same for a caller that already has the tenant's chunks from the catalog. It does not touch the file."""
        tokens = self.encoder.encode(prompt.prompt, prompt.tools, tenant, salt, keep, prompt.chat_template_kwargs)
        return self._cord_of(tokens, published, tenant, salt, keep)

    def refresh(self, tenant: str) -> None:
        """Free the chunks that were removed from a tenant's scopes now, rather than at its next plan."""
        self.catalog.refresh(tenant)
        self.arranger.outlines.drop_stale(tenant)

    def publish_opening(
        self,
        messages: Sequence[Message],
        name: str | None = None,
        *,
        tools: Sequence[Tool] | None = None,
        chat_template_kwargs: TemplateKwargs | None = None,
        scope: str = PUBLIC,
        replace: bool = False,
    ) -> str:
        """Publish all that the chat template writes for `messages` and `tools` before the next user's words."""
        template = self.encoder.template
        text = template.opening(messages, tools, chat_template_kwargs)
        outline = Outline.of_opening(messages, tools)
        return self._vocabulary.publish(
            text, name, scope=scope, opening=True, template=template.fingerprint, replace=replace, outline=outline
        )

    def decode(self, tokens: Sequence[int] | Any) -> str:
        """The text of some tokens, special ones included."""
        tokenizer = self.encoder.tokenizer
        return tokenizer.decode(checked_token_ids(tokens, tokenizer.id_count).tolist()) if len(tokens) else ""

    def forget(self, tenant: str) -> None:
        """Drop all that this planner remembers of a tenant's prompts."""
        self.tenants.forget(tenant)

    def _cord_of(self, tokens: Tokens, published: Published, tenant: str, salt: str | None, keep: bool) -> Cord:
        run = TokenRun(tokens)
        matches: list[Match[Any]] = published.match(run)
        if keep and self._history_tokens:
            segments = self._with_history(run, matches, tenant, salt)
        else:
            segments = _segments(matches, len(run))
        return Cord(run.tokens, segments, self.encoder.tokenizer.fingerprint)

    def _with_history(self, run: TokenRun, published: list[Match[Any]], tenant: str, salt: str | None) -> list[Segment]:
        """Match the gaps between the published matches against the history, and add what is still literal to it."""
        history = self._histories.get(tenant, salt)
        with history.lock:
            matches = Scanner(history, run).fill_gaps(published, 0, len(run))
            for match in matches:
                if type(match.chunk) is TokenChunk:
                    history.touch(match.chunk)
            segments = _segments(matches, len(run))
            for segment in segments:
                if segment.chunk is None and segment.stop - segment.start >= MIN_RUN:
                    start, stop = segment.start, min(segment.stop, segment.start + history.capacity)
                    history.add(TokenChunk(history_id(tenant, run.bytes_at(start, stop)), run.tokens[start:stop]))
        return segments


def _segments(matches: Sequence[Match[Any]], length: int) -> list[Segment]:
    segments, covered = [], 0
    for match in matches:
        if match.start > covered:
            segments.append(Segment(covered, match.start))
        segments.append(Segment(match.start, match.stop, match.chunk.id, match.offset))
        covered = match.stop
    if covered < length:
        segments.append(Segment(covered, length))
    return segments
