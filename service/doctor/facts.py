"""What a server knows of itself. Only the fields that the doctor uses are read, so a later release may add others."""

from dataclasses import dataclass
from http import HTTPStatus
from typing import Annotated, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, ValidationError, ValidationInfo

from service.audit.client.json_fields import dig
from service.doctor.client import KEY_VARIABLE, DoctorClient, ExaminationError, ServerAnswer
from service.doctor.results import Advice

ServerKind = Literal["gateway", "embedded server", "plan-only server"]
_Model = TypeVar("_Model", bound=BaseModel)
_REFUSED = HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN
_GIVE_KEY = f"Put the admin key in {KEY_VARIABLE}, or in a file for --key-file. `dedup tenant add --admin` makes one."


def _quoted(text: str, info: ValidationInfo) -> str:
    assert isinstance(info.context, DoctorClient)
    return info.context.quote(text)


Shown = Annotated[str, AfterValidator(_quoted)]  # Text that may be printed.


class ReportedProblem(BaseModel):
    """An entry of `problems` in /admin/stats."""

    kind: str
    subject: Shown
    message: Shown
    remedy: Shown

    @property
    def advice(self) -> Advice:
        return Advice(f"{self.subject} {self.message}", self.remedy)


class ReportedStats(BaseModel):
    """/admin/stats."""

    model: Shown
    chunk_count: int
    problems: list[ReportedProblem]


class ReportedReplica(BaseModel):
    """An entry of `data` in /admin/fleet."""

    url: Shown
    healthy: bool
    slow: bool
    probing: bool
    models: dict[str, object]
    trust_group: str | None
    isolation: dict[str, str]
    warnings: list[Shown]


class ReportedWarming(BaseModel):
    """An entry of `warming` in /admin/fleet: one model on one replica that may run a connector."""

    url: Shown
    model: str
    chunks: dict[str, int]
    budget_blocks: int
    same_template: bool | None
    fault: str | None

    @property
    def has_answered(self) -> bool:
        """Whether a connector has sent a receipt. Nothing below is known without one."""
        return bool(self.budget_blocks or self.same_template is not None or self.chunks.keys() - {"waiting"})

    @property
    def holds_any(self) -> bool:
        return bool(self.chunks.keys() & {"held", "full"})  # A chunk that is `full` may be held in part.

    @property
    def is_under_way(self) -> bool:
        return self.fault is None and "waiting" in self.chunks


class ReportedFleet(BaseModel):
    """/admin/fleet."""

    data: list[ReportedReplica]
    warming: list[ReportedWarming]


@dataclass(frozen=True)
class ServerFacts:
    """One reading of the admin routes. Only a gateway has `replicas` and `warming`."""

    kind: ServerKind
    stats: ReportedStats
    replicas: list[ReportedReplica]
    warming: list[ReportedWarming]

    @property
    def healthy(self) -> list[ReportedReplica]:
        return [replica for replica in self.replicas if replica.healthy]

    @property
    def is_probing(self) -> bool:
        return any(replica.probing for replica in self.replicas)

    @property
    def is_warming(self) -> bool:
        """The warmer learns of the first chunk a moment after it is published, and counts none until then."""
        is_published = not self.has("nothing_published")
        return any(one.is_under_way or (is_published and not one.chunks and not one.fault) for one in self.warming)

    def has(self, kind: str) -> bool:
        return any(problem.kind == kind for problem in self.stats.problems)


async def identify(client: DoctorClient) -> tuple[ServerKind, str]:
    """A ready server's kind and release. Whatever else answers at the URL gets no key, unless it asks for one."""
    answer = await client.call("/openapi.json", with_key=False)
    if answer.status in _REFUSED and client.has_key:  # A proxy may guard the open routes too.
        answer = await client.call("/openapi.json")
    paths, release = dig(answer.document, "paths"), dig(answer.document, "info", "version")
    if dig(answer.document, "info", "title") != "token-dedup" or not isinstance(paths, dict):
        seen = "describes another API" if answer.status == HTTPStatus.OK else f"answers {answer.status}"
        raise ExaminationError(
            client.quote(f"{client.root} is not a token-dedup server: /openapi.json {seen}"),
            "Give the URL of `dedup serve` itself, and not that of vLLM or of a proxy that passes on only /v1.",
        )
    ready = await client.call("/ready")
    if ready.status != HTTPStatus.OK and ready.error("code") != "no_backend":  # That is the next step's to explain.
        raise _failure(client, "/ready", ready)
    generates = "/v1/completions" in paths
    kind: ServerKind = "gateway" if "/admin/fleet" in paths else "embedded server" if generates else "plan-only server"
    return kind, client.quote(str(release))


async def read_facts(client: DoctorClient, kind: ServerKind) -> ServerFacts:
    # The fleet is read first, so that each fault in it has its entry among the problems.
    fleet = await read(client, "/admin/fleet", ReportedFleet) if kind == "gateway" else None
    stats = await read(client, "/admin/stats", ReportedStats)
    return ServerFacts(kind, stats, fleet.data if fleet else [], fleet.warming if fleet else [])


async def read(client: DoctorClient, path: str, model: type[_Model], body: object = None) -> _Model:
    answer = await client.call(path, body)
    if answer.status != HTTPStatus.OK:
        raise _failure(client, path, answer)
    try:
        return model.model_validate(answer.document, context=client)
    except ValidationError:
        remedy = "Upgrade the server, or run the `dedup doctor` of its own release."
        raise ExaminationError(f"{path} answers in a form that this release does not know", remedy) from None


def _failure(client: DoctorClient, path: str, answer: ServerAnswer) -> ExaminationError:
    if answer.error("code") == "admin_only":
        return ExaminationError("The key is a tenant's, and not the admin's", _GIVE_KEY)
    if answer.status == HTTPStatus.UNAUTHORIZED and not client.has_key:
        return ExaminationError("The server needs a key", _GIVE_KEY)
    if answer.status == HTTPStatus.UNAUTHORIZED:
        remedy = "Check the key. `dedup tenant rotate --admin`, with the server's --db, makes a new one."
        return ExaminationError("The server does not know the key, or it has been revoked", remedy)
    reason = client.quote(answer.error("message") or "no reason given")
    return ExaminationError(f"{path} answers {answer.status}: {reason}", "See the server's log, and then try again.")
