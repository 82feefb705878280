"""From a caller's prompt or cord to checked tokens and the published text in them. Needs no lock and no device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from dedup import Cord, CordError, DedupError, PromptError, Segment
from dedup.blend.rules import require_tolerance
from dedup.identity import history_prefix, is_history_id
from dedup.matching.scan import Match
from dedup.planning.opening_use import OpeningUse
from dedup.planning.planner import CordPlanner
from dedup.planning.published import Published, PublishedChunk
from dedup.requests.options import REUSE_MODES, Reuse
from dedup.text.encoder import Prompt
from dedup.tokens import TokenRun
from dedup.vocabulary import Listing, scopes_of
from gpu.options import RequestOptions


@dataclass(frozen=True)
class ProcessedPrompt:
    """A prompt as the engine takes it. Nothing here depends on what is in the pool."""

    tenant: str
    salt: str | None
    reuse: Reuse
    keep: bool  # Whether it may stay cached.
    run: TokenRun
    opening: PublishedChunk | None = None  # The chunk whose built form starts as the prompt does.
    opening_length: int = 0
    matches: Sequence[Match[PublishedChunk]] = ()
    tolerance: float | None = None  # The request's own, which counts only where it is below the engine's.

    def still_usable(self, listing: Listing) -> "ProcessedPrompt":
        """Without the chunks that were withdrawn while it waited."""
        scopes = scopes_of(self.tenant, listing.groups)

        def usable(chunk: PublishedChunk) -> bool:
            return chunk.scope in scopes and chunk.key in listing.chunks.get(chunk.scope, ())

        kept = replace(self, matches=[match for match in self.matches if usable(match.chunk)])
        return kept if self.opening and usable(self.opening) else replace(kept, opening=None, opening_length=0)


class InputProcessor:
    """Turns a prompt or a cord into checked tokens and their matches with published chunks."""

    def __init__(self, planner: CordPlanner, id_count: int) -> None:
        self._encoder, self._catalog, self._id_count = planner.encoder, planner.catalog, id_count

    def can_build(self, chunk: PublishedChunk) -> bool:
        """Some tokenizers have a few more IDs than their model."""
        return self._encoder.tokenizer.id_count <= self._id_count or chunk.built_tokens().max() < self._id_count

    def process(self, prompt: Prompt | Cord, tenant: str, options: RequestOptions) -> ProcessedPrompt:
        tools, variables, reuse, salt = options.tools, options.chat_template_kwargs, options.reuse, options.salt
        if reuse not in REUSE_MODES:
            raise DedupError(f"reuse must be 'off', 'exact' or 'blend', not {reuse!r}")
        if options.tolerance is not None:
            require_tolerance(options.tolerance)
        if isinstance(prompt, Cord):
            if tools or variables:
                raise PromptError("a cord already holds its tools and chat_template_kwargs: give them to the planner")
            if prompt.tokenizer not in (None, self._encoder.tokenizer.fingerprint):
                raise CordError("the cord was planned with another tokenizer than this model's")
            run = TokenRun(self._encoder.encode(prompt.tokens, None, tenant, salt, keep=False))
            published = self._catalog.for_tenant(tenant, wait=True)
            matches = _verified(prompt.segments, run, published, tenant)
        else:
            run = TokenRun(self._encoder.encode(prompt, tools, tenant, salt, options.keep, variables))
            published = self._catalog.for_tenant(tenant) if reuse != "off" else Published(())
            matches = published.match(run) if reuse == "blend" else []
        if reuse == "off":
            return ProcessedPrompt(tenant, salt, reuse, options.keep, run)
        movable = [match for match in matches if reuse == "blend" and self.can_build(match.chunk)]
        opening, length = published.longest_prefix(run.tokens)
        return ProcessedPrompt(tenant, salt, reuse, options.keep, run, opening, length, movable, options.tolerance)

    def opening_use(self, prompt: ProcessedPrompt) -> OpeningUse:
        """For the server's figures. Only `blend` has matched the whole prompt so far."""
        published = self._catalog.for_tenant(prompt.tenant) if prompt.reuse != "off" else Published(())

        def matched() -> Iterator[tuple[str, int]]:
            for match in prompt.matches or published.match(prompt.run):
                yield match.chunk.id, match.stop - match.start

        return OpeningUse.of(prompt.run.tokens, prompt.opening, prompt.opening_length, published, matched())


def _verified(
    segments: Sequence[Segment], prompt: TokenRun, published: Published, tenant: str
) -> list[Match[PublishedChunk]]:
    """A cord's published segments, each checked for scope and tokens.

    History segments are only checked for their owner: the engine matches its own history, which knows what is resident.
    """
    matches = []
    own_history = history_prefix(tenant)
    for number, segment in enumerate(segments):
        if segment.chunk is None or segment.chunk.startswith(own_history):
            continue
        if is_history_id(segment.chunk):
            raise CordError(f"segment {number} is from a history outside this tenant's scope: plan it for this tenant")
        chunk = published.get(segment.chunk)
        if chunk is None:  # One message for all three, or it would tell what other scopes hold.
            raise CordError(
                f"segment {number} names the chunk {segment.chunk[:64]!r}, which is unknown, removed or outside this "
                "tenant's scope: the cord is stale or forged, so plan it again"
            )
        end = segment.offset + segment.stop - segment.start
        if prompt.bytes_at(segment.start, segment.stop) != chunk.bytes_at(segment.offset, end):
            raise CordError(f"segment {number} is forged: its tokens differ from those of chunk {chunk.id[:12]}")
        matches.append(Match(segment.start, segment.stop, chunk, segment.offset))
    return matches
