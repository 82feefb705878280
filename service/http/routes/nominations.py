"""The admin's routes for the openings that the server has found in its own traffic."""

from collections.abc import Callable
from typing import Literal

from aiohttp import web
from pydantic import BaseModel

from service.http.body import json_response, validated
from service.http.openapi import DataList, RouteTable
from service.http.state import CALLER, STATE
from service.nominations.decisions import DecidedError, Decisions, UnknownNomineeError
from service.nominations.review import Nomination, Review
from service.nominations.table import NomineeStatus, NomineeTable
from service.protocol.errors import ApiError

routes = RouteTable()


class NominationFilter(BaseModel, extra="forbid"):
    """The query that chooses which nominees to list."""

    status: Literal[NomineeStatus, "all"] = "pending"


class Decided(BaseModel):
    """A nominee's new status. It is null if the nominee is forgotten, and so can be found again."""

    id: str
    status: NomineeStatus | None


@routes.add("GET /v1/nominations", DataList[Nomination], query=NominationFilter)
async def list_nominations(request: web.Request) -> web.Response:
    """List the openings that were found in traffic (admin)."""
    state, caller = request.app[STATE], request[CALLER]
    caller.require_admin("see nominations")
    status = validated(NominationFilter, dict(request.query)).status
    await state.finish_observing()
    listed = await state.file_workers.run(caller.tenant, lambda: Review(state.vocabulary).listed(status))
    response = json_response({"data": [nomination.model_dump() for nomination in listed]})
    response.headers["Cache-Control"] = "no-store"
    return response


@routes.add("POST /v1/nominations/{id}/approve", Decided)
async def approve(request: web.Request) -> web.Response:
    """Publish a nominee for all tenants (admin)."""
    return await _decide(request, Decisions.approve)


@routes.add("POST /v1/nominations/{id}/reject", Decided)
async def reject(request: web.Request) -> web.Response:
    """Delete a nominee, and keep it from being nominated again (admin)."""
    return await _decide(request, Decisions.reject)


@routes.add("POST /v1/nominations/{id}/undo", Decided)
async def undo(request: web.Request) -> web.Response:
    """Take back a nominee's publication, retirement or rejection (admin)."""
    return await _decide(request, Decisions.undo)


async def _decide(request: web.Request, decide: Callable[[Decisions, str], str]) -> web.Response:
    state, caller = request.app[STATE], request[CALLER]
    caller.require_admin("decide on nominations")

    def change() -> Decided:
        id_ = decide(Decisions(state.vocabulary, caller.actor), request.match_info["id"])
        nominee = NomineeTable(state.vocabulary.database).all().get(id_)
        return Decided(id=id_, status=nominee.status if nominee else None)

    try:
        decided = await state.file_workers.run(caller.tenant, lambda: state.follower.change(change))
    except UnknownNomineeError as error:
        raise ApiError(404, str(error), code="nominee_not_found") from None
    except DecidedError as error:
        raise ApiError(409, str(error), code="nominee_decided") from None
    if decided.status == "rejected":
        await state.release_chunks(caller.tenant, [decided.id])
    return json_response(decided)
