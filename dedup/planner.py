"""Prompts in, cords out."""

import threading
from collections.abc import Sequence
from typing import Any

from dedup.catalog import Catalog
from dedup.cord import Cord, Segment
from dedup.errors import CordError, DedupError, is_number, require_int
from dedup.identity import PUBLIC, history_id, require_name
from dedup.matching.history import History
from dedup.matching.scan import Match, Scanner
from dedup.per_tenant import PerTenant, require_salt
from dedup.prediction.forecast import Forecast
from dedup.prediction.predictor import DEFAULT_LEAST, DEFAULT_LIMIT, Predictor
from dedup.text.encoder import Prompt, PromptEncoder
from dedup.text.loading import TokenizerSource, load_tokenizer
from dedup.text.messages import Message, Tool
from dedup.token_ids import checked_token_ids
from dedup.tokens import MIN_RUN, TokenChunk, TokenRun
from dedup.vocabulary import Vocabulary


class _LockedHistory(History[TokenChunk]):
    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self.lock = threading.Lock()


class Planner:
    """Finds, in a tenant's prompt, the published chunks that it may use and the runs that it has sent before.

    `tokenizer` is a Hugging Face name, a folder or a loaded tokenizer. Each tenant's history, and its memo of
    tokenised text, hold up to `history_tokens` each; 0 keeps nothing. A prompt may have `max_prompt_tokens`.
    Safe between threads.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        tokenizer: TokenizerSource,
        *,
        history_tokens: int = 262_144,
        max_prompt_tokens: int = 1_048_576,
    ) -> None:
        if not isinstance(vocabulary, Vocabulary):
            raise DedupError(f"vocabulary must be a Vocabulary, not {type(vocabulary).__name__}")
        require_int("history_tokens", history_tokens, 0)
        require_int("max_prompt_tokens", max_prompt_tokens, 1)
        self._vocabulary = vocabulary
        self._history_tokens = history_tokens
        self._encoder = PromptEncoder(load_tokenizer(tokenizer), max_prompt_tokens, "max_prompt_tokens", history_tokens)
        self._catalog = Catalog(vocabulary, self._encoder.tokenizer, self._encoder.template.header)
        self._histories = PerTenant(lambda: _LockedHistory(history_tokens), history_tokens)
        self._predictor = Predictor(vocabulary, self._catalog)

    def plan(
        self,
        prompt: Prompt,
        *,
        tenant: str,
        tools: Sequence[Tool] | None = None,
        salt: str | None = None,
        keep: bool = True,
        profile: bool = False,
    ) -> Cord:
        """The cord of a string (used as it is), of chat messages or of token IDs, in time linear in its length.

        No 64 consecutive literal tokens of it occur in one chunk that the tenant may use. Its literal runs then
        enter the tenant's history, of which each `salt` has its own. Without `keep`, history is left out.
        With `keep` and `profile`, its published chunks enter the tenant's profile, for `predict`.
        """
        run = TokenRun(self._encoder.encode(prompt, tools, tenant, salt, keep))
        matches: list[Match[Any]] = self._catalog.for_tenant(tenant).match(run)
        if keep and self._history_tokens:
            segments = self._with_history(run, matches, tenant, salt)
        else:
            segments = _segments(matches, len(run))
        if keep and profile:
            self._predictor.observe(tenant, salt, run.tokens, segments)
        return Cord(run.tokens, segments, self._encoder.tokenizer.fingerprint)

    def predict(
        self,
        cord: Cord,
        *,
        tenant: str,
        salt: str | None = None,
        profile: bool = False,
        limit: int = DEFAULT_LIMIT,
        least: float = DEFAULT_LEAST,
    ) -> Forecast:
        """The chunks that are likely in the tenant's next request, and those that go with this prompt.

        Each part has up to `limit` of the chunks that the tenant may use, of probability `least` or more. It reads
        what the vocabulary has learned and, with `profile`, the tenant's own profile.
        """
        if not isinstance(cord, Cord):
            raise CordError(f"predict takes the Cord that plan returns, not {type(cord).__name__}")
        if cord.tokenizer not in (None, self._encoder.tokenizer.fingerprint):
            raise CordError("the cord was planned with another tokenizer")
        require_name("a tenant", tenant)
        require_salt(salt)
        require_int("limit", limit, 0)
        if not isinstance(profile, bool):
            raise DedupError(f"profile must be True or False, not {profile!r}")
        if not is_number(least) or not 0 <= least <= 1:
            raise DedupError(f"least must be a probability from 0 to 1, not {least!r}")
        return self._predictor.predict(
            tenant, salt, cord.tokens, cord.segments, profile=profile, limit=limit, least=least
        )

    def publish_opening(
        self,
        messages: Sequence[Message],
        name: str | None = None,
        *,
        tools: Sequence[Tool] | None = None,
        scope: str = PUBLIC,
        replace: bool = False,
    ) -> str:
        """Publish all that the chat template writes for `messages` and `tools` before the next user's words."""
        template = self._encoder.template
        text = template.opening(messages, tools)
        return self._vocabulary.publish(
            text, name, scope=scope, opening=True, template=template.fingerprint, replace=replace
        )

    def decode(self, tokens: Sequence[int] | Any) -> str:
        """The text of some tokens, special ones included."""
        tokenizer = self._encoder.tokenizer
        return tokenizer.decode(checked_token_ids(tokens, tokenizer.id_count).tolist()) if len(tokens) else ""

    def forget(self, tenant: str) -> None:
        """Drop all that this planner remembers of a tenant's prompts."""
        self._encoder.forget(tenant)
        self._histories.forget(tenant)
        self._predictor.forget(tenant)

    def _with_history(self, run: TokenRun, published: list[Match[Any]], tenant: str, salt: str | None) -> list[Segment]:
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
