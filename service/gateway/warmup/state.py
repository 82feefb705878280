"""Warms one model on one replica, and tracks which chunks it holds."""

import asyncio
import logging
from collections import Counter
from typing import Any, Literal

from dedup import PromptError
from dedup.planning.rendering import prompt_of
from dedup.requests.reader import read_chat
from dedup.text.encoder import PromptEncoder
from dedup.text.messages import Message
from dedup.tokens import MIN_RUN
from dedup.vocabulary import Database, Publication
from service.gateway.warmup.client import NO_CONNECTOR, WarmupClient, WarmupError
from service.http.problems import REMEDIES
from service.protocol.warmup import WarmupReceipt, warmup_lengths, warmup_text

_log = logging.getLogger(__name__)

_PROBE = [0]  # A prompt too short to keep, which only asks for a receipt.
_MAX_EPOCHS = 64  # Several engines may answer at one address, each with an epoch of its own.
_CHAT: list[Message] = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Is 12 × 3 even?"}]
# Its keys are in another order than vLLM's, so that a release that reorders them otherwise shows.
_SCHEMA = {"type": "object", "properties": {"b": {"type": "integer"}, "a": {"type": "integer"}}}
_TOOL = {
    "function": {"parameters": _SCHEMA, "strict": True, "description": "a × b", "name": "times"},
    "type": "function",
}
_RETRIED = {
    "unpublished": "its connector doesn't know a published text: it has another vocabulary, tokenizer or template",
    "lost": "vLLM dropped a warm-up's blocks before the connector could pin them",
}


class WarmupState:
    """The outcome of each chunk's warm-up, for one model on one replica. It sends one warm-up at a time.

    A chunk is `held`, `too_short` to match, `mismatched` in its token IDs, or left out because memory is `full`.
    Outcomes are kept by the connector's epoch, so under a new epoch every chunk is waiting again.
    """

    def __init__(self, client: WarmupClient, database: Database, encoder: PromptEncoder) -> None:
        self.client = client
        self.context: int | None = None  # The replica's context length, if it is known.
        self.epoch: str | None = None  # From the last receipt. None until the replica has answered.
        self.wake = asyncio.Event()  # Set when the next round should start at once.
        self._database = database
        self._encoder = encoder
        self._lock = asyncio.Lock()
        self._by_epoch: dict[str | None, dict[Publication, str]] = {}
        self._receipt = WarmupReceipt("", "held")  # The last one.
        self._failed: dict[Publication, str] = {}  # Why each failed in this round. The next round tries it again.
        self._same_template: bool | None = None
        self.built_tokens = 0
        self._fault: str | None = None

    @property
    def shares(self) -> bool:
        return self._receipt.shares

    @property
    def token_bytes(self) -> int | None:
        """The size of a token's KV, or 0 if the connector doesn't say. None unless a connector has answered."""
        return None if self.epoch is None or self._fault == NO_CONNECTOR else self._receipt.token_bytes

    @property
    def may_build(self) -> bool:
        """Whether other replicas may wait for this one to compute a chunk. They may until its first answer."""
        return self._fault is None and (self.shares or self.epoch is None)

    def needs(self, chunk: Publication) -> bool:
        """Whether the chunk has yet to be tried."""
        return chunk not in self._outcomes and chunk not in self._failed

    def invalidate(self) -> None:
        """Assume nothing of the replica until it answers again. If its epoch is then unchanged, nothing is resent."""
        self.epoch = self._same_template = self._fault = None
        self.wake.set()

    def keep_only(self, chunks: list[Publication]) -> None:
        """Forget the chunks that were removed, and retry those for which there may be room now."""
        live = set(chunks)
        for epoch, outcomes in self._by_epoch.items():
            self._by_epoch[epoch] = {chunk: how for chunk, how in outcomes.items() if chunk in live and how != "full"}
        self.wake.set()

    async def start_round(self) -> None:
        """Probe the replica for its epoch, and compare chat templates if that is still to be done."""
        async with self._lock:
            self._failed.clear()
            await self._send(_PROBE)
            if self._same_template is None:
                await self._compare_templates()

    async def warm(self, chunk: Publication) -> None:
        """Send the chunk's warm-up if it is needed. Other replicas' tasks call this too."""
        async with self._lock:
            if self.epoch is None:
                await self._send(_PROBE)
            if self.needs(chunk):
                await self._warm(chunk)

    def skip_if_full(self, chunks: list[Publication], index: int) -> bool:
        """If the chunk at `index` did not fit, mark the later ones `full` too, since they get memory in this order."""
        if is_full := self._outcomes.get(chunks[index]) == "full":
            self._outcomes.update(dict.fromkeys(filter(self.needs, chunks[index:]), "full"))
        return is_full

    def finish_round(self) -> None:
        """Raise if one of the chunks failed."""
        if self._failed:
            raise WarmupError(next(iter(self._failed.values())))

    def set_fault(self, fault: str | None) -> None:
        """Record why the last round failed, if it did. A fault is logged only when it is new."""
        if fault not in (None, self._fault):
            self._warn(f"can't be warmed: {fault}")
        self._fault = fault

    def status(self, chunks: list[Publication]) -> dict[str, Any]:
        """This replica's entry under `warming` in `GET /admin/fleet`."""
        return {
            "url": self.client.url,
            "model": self.client.model,
            "chunks": dict(Counter(self._outcomes.get(chunk, "waiting") for chunk in chunks)),
            "built_tokens": self.built_tokens,
            "pinned_blocks": self._receipt.pinned_blocks,
            "budget_blocks": self._receipt.budget_blocks,
            "host_blocks": self._receipt.host_blocks,
            "same_template": self._same_template,
            "fault": self._fault,
        }

    @property
    def _outcomes(self) -> dict[Publication, str]:
        return self._by_epoch.get(self.epoch, {})

    async def _warm(self, chunk: Publication) -> None:
        tokens = await self._checked_tokens(chunk)
        if isinstance(tokens, str):
            self._outcomes[chunk] = tokens
            return
        tokens = tokens[: self.context - 1] if self.context else tokens
        receipts = await self._send_prefixes(tokens)
        receipt = receipts[-1]
        if receipts[0].epoch != receipt.epoch:  # Its first checkpoints may be gone, so it is still waiting.
            return
        # Record this before the next request, whose receipt may be of an epoch that has lost these blocks.
        if receipt.outcome in _RETRIED:
            self._failed[chunk] = _RETRIED[receipt.outcome]
        elif receipt.outcome == "held" and not receipt.held_tokens:  # It is shorter than one of the replica's blocks.
            self._outcomes[chunk] = "too_short"
        else:
            self._outcomes[chunk] = receipt.outcome
        if receipt.outcome == "full":
            self._warn(
                f"has no room for all of the chunk {chunk.id[:12]} or for later ones. {REMEDIES['chunks_no_room']}"
            )
        if receipt.shares and receipt.built_tokens:
            await self._send(_PROBE)  # It is answered once the new blocks are in the remote store.

    async def _checked_tokens(self, chunk: Publication) -> list[int] | Literal["mismatched", "too_short"]:
        """The chunk's tokens, if the replica's tokenizer agrees with ours, or else why it is not warmed."""
        try:
            tokens, plain, plain_tokens = await asyncio.to_thread(self._prompt, chunk)
        except PromptError:
            return "mismatched"
        if len(tokens) < MIN_RUN:
            return "too_short"
        if await self.client.tokenize(plain) != plain_tokens:
            self._warn(f"has other token IDs for the chunk {chunk.id[:12]}, which is not warmed: check the tokenizer")
            return "mismatched"
        return tokens

    def _prompt(self, chunk: Publication) -> tuple[list[int], str, list[int]]:
        """Its tokens, and its text and tokens without the special ones, which Mistral's encoder can't read in text."""
        tokenizer, text = self._encoder.tokenizer, warmup_text(self._database, chunk, self._encoder.template.header)
        if not text:
            return [], "", []
        plain = tokenizer.decode(tokens := tokenizer.encode(text).tolist(), skip_special=True)
        return tokens, plain, tokenizer.encode(plain).tolist()

    async def _send_prefixes(self, tokens: list[int]) -> list[WarmupReceipt]:
        """Send a warm-up for each of the chunk's checkpoints, until one is not held."""
        receipts = []
        for length in warmup_lengths(len(tokens), self._receipt.checkpoint_tokens):
            receipts.append(await self._send(tokens[:length]))
            if receipts[-1].outcome != "held":
                break
        return receipts

    async def _send(self, tokens: list[int]) -> WarmupReceipt:
        receipt = await self.client.warm_up(tokens)
        if receipt.outcome == "bypassed":
            raise WarmupError(f"its connector shares nothing: {receipt.reason or 'it bypasses this adapter'}")
        if receipt.epoch not in self._by_epoch and self.epoch is not None:
            self._same_template = None
            self.wake.set()  # The chunks that this round has already passed are lost too.
        self.epoch, self._receipt = receipt.epoch, receipt
        self.built_tokens += receipt.built_tokens
        self._by_epoch[self.epoch] = self._by_epoch.pop(self.epoch, {})  # Keeps the epochs in LRU order.
        if len(self._by_epoch) > _MAX_EPOCHS:
            del self._by_epoch[next(iter(self._by_epoch))]
        return receipt

    async def _compare_templates(self) -> None:
        """Warn if the replica has another chat template: every chunk would be held, and no chat would hit one."""
        for kind, body in (("chats", {"messages": _CHAT}), ("tools", {"messages": _CHAT, "tools": [_TOOL]})):
            try:
                ours = prompt_of(read_chat(body, "chat", engine="vllm"), self._encoder.template).prompt
                self._same_template = await self.client.tokenize(body) == self._encoder.tokenizer.encode(ours).tolist()
            except (PromptError, WarmupError):  # Plain completions need no template, and plain chats no tools.
                return
            if not self._same_template:
                self._warn(f"renders {kind} into other token IDs than this gateway, so they may miss openings")
                return

    def _warn(self, what: str) -> None:
        _log.warning("%s at %s %s", self.client.model, self.client.url, what)
