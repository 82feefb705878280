"""The routes that erase a tenant's data and read the audit log."""

import asyncio
from typing import Any

from aiohttp import web
from pydantic import BaseModel, Field

from dedup.identity import require_name, tenant_scope
from service.http.body import json_response, validated
from service.http.openapi import DataList, RouteTable
from service.http.state import CALLER, STATE, ServerState
from service.protocol.errors import ApiError
from service.tenancy.audit_log import AuditLog
from service.tenancy.caller import Caller
from service.tenancy.chunk_access import ChunkAccess

routes = RouteTable()


class ErasureQuery(BaseModel, extra="forbid"):  # Or a misspelt field would erase the caller.
    """Whose data to erase."""

    tenant: str | None = Field(None, description="The caller by default. Only the admin may name another.")


class ErasureReceipt(BaseModel):
    """What an erasure did. Only a gateway adds the three lists, which say what became of data on its backends."""

    tenant: str
    erased: bool
    chunks_removed: int
    deleted: list[str] = []
    unreachable: list[str] = []
    still_reachable: list[str] = []


class AuditQuery(BaseModel, extra="forbid"):
    """Which page of the audit log to read."""

    after: int = Field(0, ge=0, lt=2**62, description="The last ID of the page before.")
    limit: int = Field(1000, ge=1, le=10_000)


class AuditLogEntry(BaseModel):
    """One change, and who made it."""

    id: int
    at: float
    actor: str
    action: str
    subject: str
    scope: str | None


@routes.add("DELETE /v1/data", ErasureReceipt, query=ErasureQuery)
async def erase(request: web.Request) -> web.Response:
    """Erase all that is kept for a tenant."""
    state, caller = request.app[STATE], request[CALLER]
    if request.body_exists:
        raise ApiError(400, "this route takes no body: name the tenant as ?tenant=NAME", param="tenant")
    named = validated(ErasureQuery, dict(request.query)).tenant
    tenant = caller.tenant if named is None else named
    require_name("tenant", tenant)
    if caller.is_admin and not await asyncio.to_thread(_may_have_data, state, tenant):  # A typo must not look done.
        raise ApiError(404, "there is no tenant of that name", param="tenant", code="tenant_not_found")
    receipt = await asyncio.shield(_erase(state, caller, tenant))  # A client that leaves must not leave it half done.
    return json_response(receipt)


@routes.add("GET /v1/audit", DataList[AuditLogEntry], query=AuditQuery)
async def read_audit(request: web.Request) -> web.Response:
    """Who changed what (admin)."""
    state, caller = request.app[STATE], request[CALLER]
    caller.require_admin("read the audit log")
    page = validated(AuditQuery, dict(request.query))
    log = AuditLog(state.vocabulary.database)
    return json_response({"data": await asyncio.to_thread(log.entries, page.after, page.limit)})


def _may_have_data(state: ServerState, tenant: str) -> bool:
    return state.authenticator.could_call(tenant) or bool(state.vocabulary.chunks(scope=tenant_scope(tenant)))


async def _erase(state: ServerState, caller: Caller, tenant: str) -> dict[str, Any]:
    access = ChunkAccess(state.vocabulary, caller)
    removed = await state.file_workers.run(caller.tenant, lambda: state.follower.change(lambda: access.erase(tenant)))
    remote = await state.backend.erase_remote(tenant)
    erased = await state.erase_cached(tenant)
    await state.release_chunks(caller.tenant, removed)
    return {"tenant": tenant, "erased": erased, "chunks_removed": len(removed), **remote}
