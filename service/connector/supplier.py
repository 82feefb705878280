"""The scheduler's half: decides which blocks each request gets. It runs in the engine's loop, so it never waits."""

from itertools import takewhile
from typing import Any

from dedup.tokens import MIN_RUN, as_tokens
from service.connector.adapters import Adapters
from service.connector.builder import Builder
from service.connector.callers import Caller, Callers
from service.connector.commands import Command, Key, Report
from service.connector.copies import Copies
from service.connector.follower import Follower
from service.connector.ledger import Ledger
from service.connector.support import is_plain_text
from service.connector.visit import Visit

BUSY_FILE_SECONDS = 0.1  # How long a request is put off while the vocabulary's file is being written.


class Supplier:
    def __init__(
        self, follower: Follower, callers: Callers, adapters: Adapters, ledger: Ledger, pool: Any, block_size: int
    ) -> None:
        self.follower = follower
        self.ledger = ledger
        self._callers = callers
        self._adapters = adapters
        self._block_size = block_size
        self._builder = Builder(ledger, block_size)
        self._copies = Copies(pool, block_size)
        self._openings = follower.openings
        self._visits: dict[str, Visit] = {}

    def arrive(self, request: Any) -> None:
        tokens = as_tokens(request.prompt_token_ids).tobytes() if is_plain_text(request) else b""
        self._visits[request.request_id] = Visit(request, tokens)
        self._catch_up()  # Before vLLM looks in its own cache.

    def offer(self, request: Any, computed_tokens: int) -> int | None:
        """How many more tokens the request can have, or None if vLLM should ask again in its next step."""
        visit = self._visits[request.request_id]
        visit.offered = []
        visit.caller = caller = visit.caller or self._callers.of(request.cache_salt)
        if caller is None:
            if visit.may_wait(BUSY_FILE_SECONDS):
                return None
            visit.caller = caller = Caller()
        if caller.is_warm_up and not self._adapters.examine(request.lora_request):
            return None
        visit.adapter = self._adapters.of(request.lora_request)
        if caller.is_warm_up and not self._builder.admit(visit, self._openings):
            return None
        if not caller.is_served or visit.adapter is None or visit.has_failed:
            return 0
        # The last token is always computed, for its logits.
        path = self._openings.path(visit.tokens)[: (request.num_tokens - 1) // self._block_size]
        allowed = takewhile(lambda block: caller.is_warm_up or self._openings.allows(caller.tenant, block), path)
        keys = [Key(visit.adapter.digest, block.prefix) for block in allowed]
        visit.first_offered = computed_tokens // self._block_size
        held = list(takewhile(self.ledger.__contains__, keys[visit.first_offered :]))
        if len(held) * self._block_size >= MIN_RUN:  # A load costs a step, which fewer tokens don't repay.
            visit.offered = held
        return len(visit.offered) * self._block_size

    def load(self, request: Any, block_numbers: list[int], tokens: int) -> None:
        """vLLM has taken this many of the tokens last offered, and given the request these blocks in all."""
        visit = self._visits[request.request_id]
        keys = visit.offered[: -(-tokens // self._block_size)]
        blocks = dict(zip(keys, block_numbers[visit.first_offered :], strict=False))
        self.ledger.load(request.request_id, blocks)
        if visit.caller and not visit.caller.is_warm_up:
            prefixes = {number: key.prefix for key, number in blocks.items()}
            self._copies.record(request, visit.caller.tenant, visit.first_offered, prefixes)

    def end_step(self, step: Any) -> list[Command]:
        self._catch_up()
        active = self._builder.active
        if active and (scheduled := step.num_scheduled_tokens.get(active.request.request_id)):
            (block_numbers,) = step.kv_connector_block_state.get_block_ids(active.request.request_id)
            self._builder.save(self._openings, active.request.num_computed_tokens + scheduled, block_numbers)
        return self.ledger.take_commands()

    def note(self, report: Report, failed_requests: set[str]) -> None:
        self.ledger.note(report)
        for request in failed_requests & self._visits.keys():
            self._visits[request].has_failed = True

    def finish(self, request: Any, block_numbers: list[int]) -> dict[str, Any] | None:
        """Returns the reply's `kv_transfer_params`."""
        visit = self._visits.pop(request.request_id, None)
        if visit is None or visit.caller is None or not visit.caller.is_warm_up:
            return None
        self._copies.discard(block_numbers)
        if visit.adapter and visit.adapter.digest:
            self.ledger.keep_only(self._openings, self._adapters.current())  # It may have replaced another.
        return self._builder.finish(visit, self._openings, request.num_output_tokens > 0).to_params()

    def _catch_up(self) -> None:
        if (openings := self.follower.openings) is not self._openings:
            self._openings = openings
            self.ledger.keep_only(openings, self._adapters.current())
            self._copies.recall(openings)
        self._copies.sweep(self._visits)
