"""The interface between the HTTP layer and whatever generates replies."""

from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import replace
from typing import Protocol

from aiohttp import web
from prometheus_client.core import Metric

from dedup import Planner
from dedup.requests.chat import Chat
from dedup.requests.reader import Api
from service.config.settings import Policy
from service.http.openapi import RouteTable
from service.http.problems import Problem
from service.protocol.conversation import whole_chat
from service.protocol.normalise import normalised_tools
from service.protocol.request import Json
from service.savings.caches import Place


class ChunkCache(Protocol):
    """A KV cache in which the admin can prefill and pin published chunks. `gpu.Engine` is one."""

    def warm(self, chunk_id: str, /, *, pin: bool = False) -> int: ...

    def unpin(self, chunk_id: str, /) -> None: ...


class Backend(Protocol):
    """What a server is in front of: the embedded engine, other engines (the gateway), or nothing (plan-only).

    The defaults are those of a backend that holds no KV. Methods marked "Blocks" are called from a worker thread.
    """

    planners: dict[str, Planner]  # By model name. A gateway adds to it as it discovers models.
    routes: Sequence[RouteTable] = ()  # Served beside the routes that every server has.
    errors: tuple[type[Exception], ...] = ()  # Its own failures, which are answered with status 500.

    async def lifespan(self, app: web.Application) -> AsyncIterator[None]:
        """Start before the first request, yield, and stop after the last: an aiohttp cleanup context."""
        yield

    def models(self) -> list[str]:
        return list(self.planners)

    def read_chat(self, body: Json, api: Api, policy: Policy, keep_tool_order: bool = False) -> Chat:
        """A body's whole conversation, as this backend's model would be given it. Blocks."""
        chat = whole_chat(body, api)
        return replace(chat, tools=normalised_tools(chat.tools, keep_tool_order)) if policy.normalise else chat

    def require_alive(self) -> None:
        """Raise `ApiError` if only a restart can help."""
        return

    def require_ready(self) -> None:
        """Raise `ApiError` if traffic should go to another server for now."""
        return

    async def apply_limits(self, tenant: str) -> None:
        """Enforce the tenant's KV quota and reserve from now on. Called before each of its requests."""
        return

    async def forget(self, tenant: str) -> bool:
        """Drop the tenant's KV, on erasure or when its retention time ends. Returns whether all of it is gone."""
        return True

    def host_bytes(self, tenant: str) -> int:
        """The host memory that `forget` would free, beside that of the planners."""
        return 0

    def has_reserve(self, tenant: str) -> bool:
        """Whether KV is reserved for the tenant, which is then never evicted."""
        return False

    async def evict(self, tenant: str) -> None:
        """Drop the records of an idle tenant that `forget` keeps. Its next request must restore them."""
        return

    async def erase_remote(self, tenant: str) -> Json:
        """Make the tenant's KV on other engines unreachable. Returns fields for the erasure's receipt."""
        return {}

    def refresh(self) -> None:
        """Take in changes to the vocabulary, and free the KV of removed chunks. Blocks."""
        return

    def chunk_cache(self) -> ChunkCache:
        """The cache to warm and pin chunks in. Raises `ApiError` if this process has none."""

    def pinned_chunks(self) -> frozenset[str]:
        return frozenset()

    def kv_stats(self) -> tuple[Json | None, dict[str, int]]:
        """The KV pool's statistics, and each tenant's cached tokens. Blocks."""
        return None, {}

    def shared_token_bytes(self, place: Place) -> int | None:
        """The size of a token's KV in a place that shares openings, or 0 if that is unknown. Otherwise None."""
        return None

    def warm_up_tokens(self) -> int:
        """The tokens that other engines have computed to hold published chunks."""
        return 0

    def problems(self) -> Iterable[Problem]:
        return ()

    def blend_stats(self) -> Json | None:
        """Whether blend is calibrated, and what each tenant's spot checks have measured."""
        return None

    def kv_metrics(self) -> Iterable[Metric]:
        """The same for Prometheus. Blocks."""
        return ()
