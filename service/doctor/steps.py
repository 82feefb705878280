"""Judges the steps that need no request of their own. The server names the problems, and gives their remedies."""

from collections import Counter
from collections.abc import Iterable

from dedup.corpus.report.formatting import counted
from service.doctor.facts import ReportedReplica, ServerFacts
from service.doctor.results import Advice, StepName, StepResult, StepStatus

# Any other kind of problem is the step `openings`'s.
_STEP_OF: dict[str, StepName] = {
    "backend_down": "backend",
    "not_isolated": "isolation",
    "no_connector": "connector",
    "warm_up_failed": "connector",
    "no_tokenizer": "template",
    "template_differs": "template",
    "tokenizer_differs": "template",
}
_STILL_WARMING = "Run the doctor again, or give it a longer --wait. The admin page shows the progress."


def of_gateway(facts: ServerFacts, expects_connector: bool) -> list[StepResult]:
    backend = _backend(facts)
    if not facts.healthy:
        return [backend, *skipped("no backend is up", "isolation", "connector", "template", "openings")]
    if reason := _why_no_connector(facts, expects_connector):
        connector, template, openings = not_applicable(reason, "connector", "template", "openings")
        if facts.has("no_tokenizer"):  # Routing needs it too.
            template = _template(facts)
        return [backend, _isolation(facts), connector, template, openings]
    return [backend, _isolation(facts), _connector(facts), _template(facts), _openings(facts)]


def of_other_server(facts: ServerFacts) -> list[StepResult]:
    if facts.kind == "embedded server":
        first = [
            StepResult("backend", StepStatus.OK, f"its own engine runs {facts.stats.model}"),
            *not_applicable("its engine has a cache for each tenant, which `dedup audit` can test", "isolation"),
            *not_applicable("it has no replicas", "connector", "template"),
        ]
    else:
        first = not_applicable("it runs no model", "backend", "isolation", "connector", "template")
    published = StepResult("openings", StepStatus.OK, f"{counted(facts.stats.chunk_count, 'chunk')} published")
    return [*first, _failure(facts, "openings") or published]


def skipped(reason: str, *steps: StepName) -> list[StepResult]:
    return [StepResult(step, StepStatus.SKIPPED, reason) for step in steps]


def not_applicable(reason: str, *steps: StepName) -> list[StepResult]:
    return [StepResult(step, StepStatus.NOT_APPLICABLE, reason) for step in steps]


def _backend(facts: ServerFacts) -> StepResult:
    models = {model for replica in facts.healthy for model in replica.models}
    summary = (
        f"{len(facts.healthy)} of {counted(len(facts.replicas), 'replica')} up, with {counted(len(models), 'model')}"
    )
    notes = tuple(f"{replica.url} is late in answering" for replica in facts.healthy if replica.slow)
    problems = _problems(facts, "backend")
    return StepResult("backend", StepStatus.FAILED if problems else StepStatus.OK, summary, problems, notes)


def _isolation(facts: ServerFacts) -> StepResult:
    problems = _problems(facts, "isolation") + tuple(
        Advice(f"{replica.url} refuses the probe on every route", "See that engine's log for the reason.")
        for replica in facts.healthy
        if _isolation_of(replica) == "serving no route"
    )
    ways = Counter(map(_isolation_of, facts.healthy))
    summary = ", ".join(f"{counted(number, 'replica')} {way}" for way, number in ways.items())
    notes = tuple(f"{replica.url} {warning}" for replica in facts.healthy for warning in replica.warnings)
    return StepResult("isolation", StepStatus.FAILED if problems else StepStatus.OK, summary, problems, notes)


def _isolation_of(replica: ReportedReplica) -> str:
    found = set(replica.isolation.values()) - {"absent"}
    if not found:
        return "serving no route"
    if replica.trust_group is not None:
        return "reserved for a trust group"
    if found == {"salted"}:
        return "keeping salts apart"
    return "with the cache turned off" if found <= {"salted", "uncached"} else "not known to keep salts apart"


def _why_no_connector(facts: ServerFacts, expects_connector: bool) -> str | None:
    if not expects_connector:
        return "left out by --no-connector"
    # The gateway watches every replica that may run one, once it has that model's tokenizer and has seen salts work.
    if not (facts.warming or facts.has("no_tokenizer") or facts.has("not_isolated")):
        return "only vLLM runs the connector, and no replica is one"
    return None


def _connector(facts: ServerFacts) -> StepResult:
    if failure := _failure(facts, "connector"):
        return failure
    if silent := [one for one in facts.warming if not one.has_answered]:
        if facts.has("nothing_published"):
            return StepResult("connector", StepStatus.SKIPPED, "the gateway looks for it once a chunk is published")
        waits = (
            Advice(f"{url} has not answered a warm-up yet", _STILL_WARMING) for url in _urls(s.url for s in silent)
        )
        return StepResult("connector", StepStatus.SKIPPED, "no answer yet", tuple(waits))
    if not facts.warming:
        need = "a replica that keeps salts apart" if facts.has("not_isolated") else "the model's tokenizer"
        return StepResult("connector", StepStatus.SKIPPED, f"the gateway needs {need} to look for it")
    running = _urls(one.url for one in facts.warming)
    notes = tuple(f"{r.url} is not warmed, so it shares nothing" for r in facts.healthy if r.url not in running)
    return StepResult("connector", StepStatus.OK, f"it answers on {counted(len(running), 'replica')}", notes=notes)


def _template(facts: ServerFacts) -> StepResult:
    if failure := _failure(facts, "template"):
        return failure
    if any(one.same_template for one in facts.warming):
        return StepResult("template", StepStatus.OK, "the gateway and vLLM render a chat into the same tokens")
    if any(one.holds_any for one in facts.warming):
        return StepResult("template", StepStatus.NOT_APPLICABLE, "the token IDs agree, but no chat could be rendered")
    return StepResult("template", StepStatus.SKIPPED, "it is compared once a connector has answered")


def _openings(facts: ServerFacts) -> StepResult:
    if failure := _failure(facts, "openings"):
        return failure
    answered = [one for one in facts.warming if one.has_answered]
    if waiting := [one for one in answered if one.is_under_way]:
        waits = tuple(
            Advice(f"{one.url} has {counted(one.chunks['waiting'], 'chunk')} to go", _STILL_WARMING) for one in waiting
        )
        return StepResult("openings", StepStatus.SKIPPED, "warm-ups are under way", waits)
    if not answered:
        return StepResult("openings", StepStatus.SKIPPED, "no connector has answered")
    held, total = min(one.chunks.get("held", 0) for one in answered), sum(answered[0].chunks.values())
    replicas = counted(len(_urls(one.url for one in answered)), "replica")
    if held < total or not total:  # An earlier step has the reason.
        return StepResult("openings", StepStatus.SKIPPED, f"only {held:,} of {counted(total, 'chunk')} could be warmed")
    return StepResult("openings", StepStatus.OK, f"{counted(held, 'chunk')} warm on {replicas}")


def _failure(facts: ServerFacts, step: StepName) -> StepResult | None:
    problems = _problems(facts, step)
    return StepResult(step, StepStatus.FAILED, counted(len(problems), "problem"), problems) if problems else None


def _problems(facts: ServerFacts, step: StepName) -> tuple[Advice, ...]:
    return tuple(one.advice for one in facts.stats.problems if _STEP_OF.get(one.kind, "openings") == step)


def _urls(urls: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(urls))
