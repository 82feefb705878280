"""Routes a request to a replica, with failover."""

import asyncio
from collections import deque

import xxhash
from aiohttp import web

from dedup.planning.opening_use import OpeningUse
from dedup.requests.reader import is_translated_for_vllm
from service.gateway.backends.client import is_unreachable, never_connected, was_closed
from service.gateway.backends.pool import Suspicion
from service.gateway.backends.replica import Replica
from service.gateway.budget import Reservation
from service.gateway.context import GatewayContext, Placement
from service.gateway.endpoints import CHAT, RESPONSES, BackendUsage, Endpoint, upstream_endpoints
from service.gateway.planning import QUICK_BYTES, PlanInput, PlanTask, finished
from service.gateway.prompts import first_message
from service.gateway.proxy.final import final_body
from service.gateway.proxy.forwarder import ReplyForwarder, is_failure
from service.gateway.proxy.incoming import BackendError, receiving
from service.gateway.proxy.offload import offloaded
from service.gateway.proxy.outbound import passed_headers
from service.gateway.proxy.readers import ReplyReader
from service.gateway.proxy.request import ProxyRequest
from service.gateway.proxy.response_ids import no_such_response
from service.gateway.quota import QuotaCounter, unplanned_text
from service.gateway.routing import PromptKeys, RendezvousHash
from service.http.body import body_bytes
from service.http.drain import DrainDeadlineError
from service.http.metrics import FailureKind
from service.http.tracing.record import RECORD
from service.protocol.errors import ApiError
from service.protocol.lenient import parse_object
from service.savings.caches import Place
from service.savings.ledger import ReplyReuse

MAX_DELIVERIES = 2  # A request that kills an engine must not go on to kill them all.


class Relay:
    """One request's way through the gateway: plan it, choose a replica, and try others if that one fails."""

    def __init__(self, gateway: GatewayContext, request: web.Request, proxied: ProxyRequest, arrived_at: float) -> None:
        self._gateway, self._request, self._proxied, self._arrived_at = gateway, request, proxied, arrived_at
        self._metrics, self._record = gateway.state.metrics, request[RECORD]
        self._forwarder = ReplyForwarder(request, proxied.endpoint, proxied.salt)
        self._reservation = Reservation(gateway.reply_budget, proxied.caller.tenant)
        self._reading = gateway.reading(proxied.endpoint, proxied.model, proxied.trust)
        self._shadow: PlanTask | None = None
        self._answered = False  # A client may leave as soon as it has the last event, which is no failure.

    async def run(self) -> web.StreamResponse:
        proxied = self._proxied
        try:
            if proxied.mode != "bypass":
                with self._record.spans.child("plan"):
                    await self._plan()
            async with self._gateway.state.drain.until_deadline():
                await self._count_for_quota()
                return await self._try_replicas()
        except DrainDeadlineError as error:
            self._count_failure("error")
            if not self._forwarder.started:
                raise
            return await self._forwarder.fail(BackendError(error.status, error.message, "draining"))
        except BackendError as error:
            self._count_failure("error")
            return await self._forwarder.fail(error)
        except (asyncio.CancelledError, ConnectionError):
            if not self._answered:
                self._count_failure("disconnect")
            raise

    async def _plan(self) -> None:
        """Wait for the plan, or in shadow mode only start it."""
        proxied, planning = self._proxied, self._gateway.planning
        planned = PlanInput(proxied.caller, self._reading, proxied.body, proxied.keeps)
        if proxied.mode == "shadow":
            self._shadow = planning.start(proxied.model, planned, proxied.caller.arranges(proxied.body), is_quick=False)
        else:
            is_quick = proxied.replies == 1 and body_bytes(self._request) <= QUICK_BYTES
            proxied.plan = await planning.result(planning.start(proxied.model, planned, False, is_quick))

    async def _count_for_quota(self) -> None:
        """Count the prompt if a quota applies, with or without a plan, and however long that takes."""
        proxied, tenant = self._proxied, self._proxied.caller.tenant
        replicas = self._gateway.replicas_for(proxied.model, proxied.trust) if proxied.quota else []
        if not any(map(proxied.is_bound_by_quota, replicas)):
            return
        planner, run = self._gateway.planners.get(proxied.model), self._gateway.state.workers.run
        counter = QuotaCounter(planner.encoder if planner else None, tenant)
        if proxied.plan:
            count = len(proxied.plan.cord.tokens)
        else:
            count = await run(tenant, lambda: counter.of_prompt(self._reading, proxied.body))
        if text := await offloaded(self._request, lambda: unplanned_text(self._reading, proxied.body)):
            count += await run(tenant, lambda: counter.of_json(text))
        for replica in replicas:
            if replica.tag == proxied.pinned and replica.healthy:
                count += await self._stored_tokens(replica)
        proxied.quota_count = count
        if planner is None and not any(map(proxied.fits, replicas)):
            message = "this model's tokenizer is not loaded, and by its bytes the prompt may be past the tenant's quota"
            raise ApiError(503, message, code="no_tokenizer", retry_after=5)

    async def _stored_tokens(self, replica: Replica) -> int:
        """The tokens of the previous response and its prompt, which the backend puts before this prompt."""
        asking = replica.client.call("GET", f"{RESPONSES.path}/{self._proxied.body['previous_response_id']}")
        async with receiving(asking, replica.client, self._reservation) as reply:
            if reply.status == 404:
                raise no_such_response("previous_response_id")
            if reply.status != 200:
                raise BackendError(502, "the backend does not give the previous response", "backend_error")
            counts = RESPONSES.counts(RESPONSES.usage_in(parse_object(await reply.read_whole())) or {})
        return counts.prompt_tokens + (counts.generated or 0)

    async def _try_replicas(self) -> web.StreamResponse:
        proxied = self._proxied
        needs_chat = await offloaded(self._request, lambda: is_translated_for_vllm(proxied.body, proxied.endpoint.api))
        usable = self._usable_replicas()
        on_time = [url for url, replica in usable.items() if not replica.is_slow] or usable.keys()
        async with self._gateway.placing(proxied.model, self._keys(), on_time) as placement:
            return await self._try_in_turn(placement, usable, needs_chat)

    async def _try_in_turn(
        self, placement: Placement, usable: dict[str, Replica], needs_chat: bool
    ) -> web.StreamResponse:
        """Try the placement's replicas in order, and then the slow ones.

        One that is late to connect is passed over, but waited for in the end. If the last closes a pooled connection
        without a reply, it gets the request once more.
        """
        proxied, deliveries = self._proxied, 0
        pending, tried = deque(dict.fromkeys([*placement.replicas, *usable])), set[str]()
        while pending:
            replica = usable[url := pending.popleft()]
            if not replica.healthy or (upstream := replica.endpoint_for(proxied.endpoint, proxied.trust)) is None:
                continue  # It has changed during an earlier attempt.
            if needs_chat and replica.info.engine == "vllm":
                upstream = replica.endpoint_for(CHAT, proxied.trust) or upstream
            fresh, hasty = bool(tried), bool(pending) and url not in tried
            may_retry = bool(pending) and deliveries + 1 < MAX_DELIVERIES
            if tried or url != placement.replicas[0]:
                placement.move_to(url)
            tried.add(url)
            try:
                return await self._attempt(replica, upstream, fresh=fresh, hasty=hasty, may_retry=may_retry)
            except BackendError as error:
                self._gateway.suspect(replica, Suspicion.of(cause := error.__cause__))
                deliveries += not never_connected(cause)
                was_late = hasty and never_connected(cause) and not is_unreachable(cause)
                if was_late or (not pending and not fresh and was_closed(cause)):
                    pending.append(url)
                if self._forwarder.started or error.is_final or deliveries == MAX_DELIVERIES or not pending:
                    raise
                self._metrics.add("retries", url)
        raise _none_is_up()

    def _keys(self) -> PromptKeys:
        proxied, plan = self._proxied, self._proxied.plan
        opening = plan.opening if plan else None
        # The router keeps digests of the tokens, so a request that may leave nothing shows it only the opening.
        shown = None if proxied.keeps else opening.length if opening else 0
        tokens, root = plan.cord.tokens[:shown] if plan else (), first_message(proxied.endpoint, proxied.body)
        hashing = RendezvousHash((), self._gateway.tenants.routing_secret)
        return PromptKeys.of(hashing, proxied.caller.tenant, proxied.salt, tokens, opening, root)

    def _usable_replicas(self) -> dict[str, Replica]:
        """The replicas that can take the request, by URL. If none can, raises `ApiError` with the first reason."""
        proxied = self._proxied
        replicas = self._gateway.replicas_for(proxied.model, proxied.trust)
        if proxied.pinned and not (replicas := [replica for replica in replicas if replica.tag == proxied.pinned]):
            raise no_such_response("previous_response_id")
        if not (safe := [replica for replica in replicas if replica.endpoint_for(proxied.endpoint, proxied.trust)]):
            raise _no_safe_endpoint(replicas, proxied.endpoint)
        if not (large_enough := list(filter(proxied.fits, safe))):
            raise proxied.too_long(safe)
        if not (usable := {replica.url: replica for replica in large_enough if replica.healthy}):
            self._count_failure("error")
            raise _none_is_up()
        return usable

    async def _attempt(
        self, replica: Replica, upstream: Endpoint, *, fresh: bool, hasty: bool, may_retry: bool
    ) -> web.StreamResponse:
        outgoing = await offloaded(self._request, lambda: self._proxied.for_replica(replica, upstream))
        self._metrics.record_ignored(outgoing.ignored)
        reader, translated = outgoing.reader, upstream is not self._proxied.endpoint
        self._record.backend = replica.url
        with self._record.spans.child(f"POST {upstream.path}", replica.url + upstream.path) as trace_headers:
            headers = passed_headers(self._request.headers, self._record.id) | dict(trace_headers)
            sending = replica.client.call("POST", upstream.path, outgoing.body, headers, fresh=fresh, hasty=hasty)
            async with receiving(sending, replica.client, self._reservation) as reply:
                try:
                    response = await self._forwarder.forward(reply, reader, translated, may_retry)
                finally:
                    self._record_usage(reader, replica)
        if is_failure(response.status):
            self._count_failure("error")
        return response

    def _record_usage(self, reader: ReplyReader, replica: Replica) -> None:
        tenant, counts, first = self._proxied.caller.tenant, reader.counts, self._forwarder.first_event_at
        self._answered = reader.failed or reader.complete
        if reader.failed:
            self._count_failure("error")
        elif reader.complete:
            generated, first_token_seconds = counts.generated or 0, first and first - self._arrived_at
            self._metrics.record(tenant, counts, generated, first_token_seconds)
            self._record.add_reply(counts, generated, first_token_seconds)
            self._count_reuse(counts, replica)
            self._count_would_be_hits(counts, replica.info.match_tokens or replica.info.block_tokens or 1)

    def _count_failure(self, kind: FailureKind) -> None:
        self._metrics.failure(self._proxied.caller.tenant, kind)
        self._record.error = "backend_error" if kind == "error" else kind

    def _count_reuse(self, counts: BackendUsage, replica: Replica) -> None:
        proxied = self._proxied
        reuse = ReplyReuse(
            proxied.caller.tenant,
            counts.prompt_tokens,
            counts.cached_tokens,
            opening=proxied.plan.use if proxied.plan else OpeningUse(),
            cache=xxhash.xxh3_64_hexdigest(proxied.salt.encode()) if proxied.keeps else None,
            place=Place(replica.url, proxied.model),
        )

        def as_sent() -> PlanInput:
            assert proxied.as_sent is not None
            body = final_body(proxied.endpoint, proxied.as_sent, proxied.model, proxied.caller.policy, proxied.mode)
            return PlanInput(proxied.caller, self._reading, body, keep=False)

        self._gateway.planning.count_reuse(reuse, proxied.plan, as_sent if proxied.as_sent else None)

    def _count_would_be_hits(self, counts: BackendUsage, block: int) -> None:
        """In shadow mode, count the tokens of a published opening that the backend computed and need not have."""

        def count(task: PlanTask) -> None:
            if plan := finished(task):
                for name, tried in (("would_hit_tokens", plan), ("would_hit_arranged_tokens", plan.arranged)):
                    if tried:
                        missed = max(tried.hit // block * block - tried.tokens_beyond(plan) - counts.cached_tokens, 0)
                        self._metrics.add(name, self._proxied.caller.tenant, amount=missed)

        if self._shadow:
            self._shadow.add_done_callback(count)


def _none_is_up() -> ApiError:
    return ApiError(503, "no backend that could serve this request is up", code="no_backend", retry_after=2)


def _no_safe_endpoint(replicas: list[Replica], endpoint: Endpoint) -> ApiError:
    if all(replica.isolation[one] == "absent" for replica in replicas for one in upstream_endpoints(endpoint)):
        return ApiError(404, f"this model's backends do not serve {endpoint.path}", code="route_not_served")
    message = "this model's backends can't keep tenants' caches apart on this route: the operator's log says why"
    return ApiError(503, message, code="backend_not_isolated", retry_after=60)
