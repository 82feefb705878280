"""A client's request to the gateway, and what each replica would be sent for it."""

import secrets
from dataclasses import dataclass, replace

from service.gateway.backends.probe import CACHE_OFF
from service.gateway.backends.replica import Replica, Trust
from service.gateway.endpoints import CHAT, COMPLETIONS, RESPONSES, Endpoint
from service.gateway.planning import PromptPlan
from service.gateway.prompts import reply_count
from service.gateway.proxy import outbound, refusals
from service.gateway.proxy.fields import require_relayable, scrubbed
from service.gateway.proxy.readers import ReplyReader
from service.gateway.proxy.response_ids import ResponseIds, checked_storage
from service.gateway.proxy.translation import TranslatingReader, chat_body
from service.gateway.tenants import TenantContext
from service.protocol.apis import APIS
from service.protocol.errors import ApiError
from service.protocol.request import Json
from service.protocol.transcript import Transcript
from service.protocol.validation import refusal
from service.tenancy.caller import Caller


@dataclass(frozen=True)
class UpstreamRequest:
    """What is sent to one replica, with the reader for its reply."""

    body: Json
    reader: ReplyReader
    ignored: tuple[str, ...]  # What a translation has left out.


class ProxyRequest:
    """A client's request, with its `final_body`, its salt and its plan. Raises `ApiError` if it can't be relayed."""

    def __init__(
        self, caller: Caller, tenant: TenantContext, trust: Trust, endpoint: Endpoint, body: Json, arranged: Json | None
    ) -> None:
        self.caller, self.mode, self.trust, self.endpoint = caller, tenant.mode, trust, endpoint
        self.model: str = body["model"]
        require_relayable(body)
        self.reuse = caller.reuse(body.get("reuse"))
        if self.reuse == "blend":
            raise refusal("reuse", "'blend' is not offered in front of another engine")
        narrowing, retention = caller.salt(body), caller.policy.retention_seconds
        self.salt = tenant.salt(secrets.token_hex(16) if self.reuse == "off" else narrowing, retention)
        self.keeps = self.reuse != "off" and retention != 0
        self.body, self.arranged = body, arranged
        self.as_sent: Json | None = None  # The client's body, if arranging has changed it.
        self.replies = reply_count(endpoint, body)
        self.plan: PromptPlan | None = None
        self.quota = caller.policy.quota_tokens if self.mode == "on" or tenant.is_fallback else None
        self.quota_count = 0  # The prompt's tokens as the quota counts them, which is at least the plan's count.
        self.pinned: str | None = None  # The tag of the replica that has the previous response.
        self._ids = ResponseIds(tenant.maker)
        if endpoint is RESPONSES:
            self.body = checked_storage(self.body, retention is not None)
            if (previous := body.get("previous_response_id")) is not None:
                self.body["previous_response_id"], self.pinned = self._ids.open(previous, "previous_response_id")

    def is_bound_by_quota(self, replica: Replica) -> bool:
        """Whether the quota is below the replica's own limit, so that only the gateway can enforce it."""
        own = replica.limit(self.model)
        return self.quota is not None and (own is None or self.quota < own)

    def prompt_tokens(self, replica: Replica) -> int:
        """The prompt's length on a replica after any truncation, or 0 if nothing has counted it."""
        counted, kept = len(self.plan.cord.tokens) if self.plan else 0, self.body.get("truncate_prompt_tokens")
        if self.is_bound_by_quota(replica):
            counted = self.quota_count
            if not (replica.info.is_vllm and self.endpoint in (CHAT, COMPLETIONS)):  # Others ignore the field.
                return counted
        return min(counted, kept) if type(kept) is int and kept > 0 else counted

    def fits(self, replica: Replica) -> bool:
        limit = self._limit(replica)
        if limit is None or self.prompt_tokens(replica) < limit:
            return True
        to_its_context = self.body.get("truncation") == "auto" or self.body.get("truncate_prompt_tokens") == -1
        return to_its_context and limit == replica.context(self.model)

    def too_long(self, replicas: list[Replica]) -> ApiError:
        largest = max(replicas, key=lambda replica: self._limit(replica) or 0)
        limit, length = self._limit(largest) or 0, self.prompt_tokens(largest)
        facts = (
            f"it has {length:,} tokens, which leaves no room for a reply: the maximum context "
            f"length is {limit:,} tokens, the least of the model's context, the backend's KV and the tenant's quota"
        )
        return refusals.too_long(facts, self.endpoint.prompt_field, (length, limit - 1))

    def for_replica(self, replica: Replica, upstream: Endpoint) -> UpstreamRequest:
        """Build the body for one replica: scrubbed, salted, translated if need be, and within its token limit."""
        body, reader, ignored = scrubbed(self.body, self.salt), None, tuple[str, ...]()
        if upstream is not self.endpoint:
            api = APIS[self.endpoint.path]
            parsed = replace(api.parse(self.body), arranged=self.arranged)
            transcript = Transcript(parsed, self.reuse, [len(self.plan.cord.tokens) if self.plan else 0])
            reader = TranslatingReader(self.endpoint, api.wire_format(parsed, self.model, self.body), transcript)
            body, ignored = chat_body(parsed, self.model) | {"cache_salt": self.salt}, parsed.ignored
        body = self._within_limit(body, replica, upstream)
        if hide_usage := outbound.hides_usage(upstream, body):
            body = outbound.asking_for_usage(body)
        if replica.needs_cache_off(upstream, self.trust):
            body |= CACHE_OFF
        sealing = (self._ids, replica.tag) if upstream is RESPONSES else None
        return UpstreamRequest(body, reader or ReplyReader(upstream, self.replies, hide_usage, sealing), ignored)

    def _within_limit(self, body: Json, replica: Replica, upstream: Endpoint) -> Json:
        context, prompt_tokens = replica.enforced_context(self.model), self.prompt_tokens(replica)
        is_counted = self.plan or self.is_bound_by_quota(replica)
        if is_counted and (limit := self._limit(replica)) and (context is None or limit < context):
            default = replica.info.completion_tokens if upstream is COMPLETIONS else None
            return outbound.with_token_limit(upstream, body, limit - prompt_tokens, default)
        if context and self.mode != "bypass":
            slack = outbound.SGLANG_SLACK_TOKENS if replica.info.is_sglang else 0
            return outbound.within_context(upstream, body, context, prompt_tokens, slack)
        return body

    def _limit(self, replica: Replica) -> int | None:
        return replica.limit(self.model, self.caller.policy.quota_tokens)
