"""`dedup demo`: three tenants share published text on a small model, and keep their private text apart."""

import argparse
import re
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from rich.table import Table

import corpora
from dedup import DedupError, Planner, Vocabulary
from dedup.arranging.families import SystemPrompt, find_families
from dedup.requests.options import REUSE_MODES, Reuse
from dedup.vocabulary.licences import find_licences
from service.commands.options import DEFAULT_MODEL, Subcommands, add_command, add_engine, open_engine, open_model
from service.commands.output import terminal

if TYPE_CHECKING:
    from gpu import Engine, Reply

COLUMNS = 100
LICENCE_CHARACTERS = 6_000  # Long enough to matter, and short enough for two cores.
REPLY_TOKENS = 24
# What each tenant writes before and after the licence. The questions are ones that the default model answers sensibly
# under `off`. Never choose them by what `blend` gets right: the demo would then flatter it.
QUESTIONS = {
    "acme": (
        "We want to ship a library inside our desktop app. It comes with this text:",
        "Must we keep the copyright notices?",
    ),
    "globex": (
        "Our scanner flagged a dependency of the billing service last night, and the release is on hold until "
        "somebody has read its terms. They follow in full.",
        "Can we make copies of the package?",
    ),
    "initech": ("Found in the vendor folder:", "What is the purpose of this document?"),
}
AGENT_USERS = {"ada": "billing", "bo": "uploader", "chen": "search", "dara": "ledger"}


class DemoRequest(NamedTuple):
    """One tenant's request in the demo."""

    tenant: str
    messages: list[dict[str, str]]
    tools: list[dict[str, Any]] | None = None


def register(commands: Subcommands) -> None:
    parser = add_command(commands, "demo", "show three tenants sharing text on a real model, and sharing no secret")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a chat model's name or folder (default: %(default)s)")
    add_engine(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    out = terminal.console()
    out.width = min(out.width, COLUMNS)
    out.print(f"Loading {options.model}. The first start on a machine also compiles kernels.")
    vocabulary = Vocabulary()
    model = open_model(options)
    engine = open_engine(options, vocabulary, model)
    planner = Planner(vocabulary, model.name_or_path)

    out.print("\n1. The operator publishes shared text. Its KV is computed once, for all tenants.", style="bold")
    requests = _publish(vocabulary, planner)
    names = {chunk.id: chunk.name or "" for chunk in vocabulary.chunks()}
    rows = []
    for chunk_id, name in names.items():
        before, started = engine.stats().kv_bytes, time.perf_counter()
        built = engine.warm(chunk_id, blend=name == "licence")  # Only the licence is moved.
        size = terminal.mebibytes(engine.stats().kv_bytes - before)
        rows.append((name, chunk_id[:12], built, f"{time.perf_counter() - started:.2f} s", size))
    out.print(terminal.table(("chunk", "ID", ">tokens built", ">time", ">KV"), rows))

    out.print("\n2. Three tenants ask about the licence. Each prompt becomes a cord.", style="bold")
    for tenant, messages, tools in requests:
        out.print(f"{tenant}: {QUESTIONS[tenant][1]}")
        out.print(" ", terminal.outline(planner.plan(messages, tenant=tenant, tools=tools), names))

    out.print("\n3. `off` reuses nothing, `exact` reuses the prefix, and `blend` the licence too.", style="bold")
    for mode in REUSE_MODES:
        out.print(_answers(engine, requests, mode), "")
    out.print("`exact` answers as `off` does. `blend` is approximate: its answers can differ, and can be worse.")

    out.print("\n4. Private text is reused for its own tenant, and for nobody else.", style="bold")
    out.print(_isolation(engine))

    out.print("\n5. An agent puts each user's folder ahead of its fixed text. Arranging moves it behind.", style="bold")
    out.print("The fixed text is learned from three users and published. Then a fourth user starts the agent.")
    out.print(_arranging(engine, planner))
    out.print("That is a first request. Over a long conversation the saving is a far smaller share.")


def _publish(vocabulary: Vocabulary, planner: Planner) -> list[DemoRequest]:
    """Publish a licence and two system prompts, and return each tenant's request that uses them."""
    licence = _choose_licence(find_licences())
    vocabulary.publish(licence, "licence")
    desk = {"role": "system", "content": corpora.system_prompt("licence-desk")}
    vocabulary.publish(desk["content"], "help desk prompt")
    agent, tools = {"role": "system", "content": corpora.system_prompt("code-review")}, corpora.tools("repository")
    planner.publish_opening([agent], "code review prompt and tools", tools=tools)
    requests = []
    for tenant, (before, after) in QUESTIONS.items():
        question = {"role": "user", "content": f"{before}\n\n{licence}\n{after}"}
        system, offered = (agent, tools) if tenant == "initech" else (desk, None)
        requests.append(DemoRequest(tenant, [system, question], offered))
    return requests


def _choose_licence(licences: Mapping[str, str]) -> str:
    """The text nearest to the wanted length. The system's own licences go before those of installed packages."""
    if not licences:
        raise DedupError("found no licence text on this machine, in the system's folders or in installed packages")
    fitting = [name for name, text in licences.items() if len(text) < 2 * LICENCE_CHARACTERS] or list(licences)
    name = min(fitting, key=lambda name: ("/" in name, abs(len(licences[name]) - LICENCE_CHARACTERS)))
    return licences[name][: 2 * LICENCE_CHARACTERS]


def _answers(engine: "Engine", requests: list[DemoRequest], mode: Reuse) -> Table:
    rows, computed, seconds, memory = [], 0, 0.0, 0
    for request in requests:
        engine.forget(request.tenant)  # Otherwise it would reuse its own prompt from the previous mode.
        reply, added = _generate(engine, request, mode, REPLY_TOKENS)
        tokens, wait = reply.usage.computed_tokens, reply.first_token_seconds
        rows.append((request.tenant, tokens, f"{wait:.2f} s", terminal.mebibytes(added), _first_sentence(reply)))
        computed, seconds, memory = computed + tokens, seconds + wait, memory + added
    rows.append(("all", computed, f"{seconds:.2f} s", terminal.mebibytes(memory), ""))
    return terminal.table((f"{mode:7}", ">computed", ">first token", ">private KV", "answer's first sentence"), rows)


def _first_sentence(reply: "Reply") -> str:
    first, *rest = re.split(r"(?<=\D[.!?]) ", " ".join(reply.text.split()))  # The "1." of a list ends no sentence.
    return f"{first}…" if reply.finish_reason == "length" and not rest else first


def _isolation(engine: "Engine") -> Table:
    memo = [{"role": "user", "content": corpora.private_memo()}]
    for tenant in QUESTIONS:
        engine.forget(tenant)
    rows = []
    for tenant, event in (("acme", "sends a memo"), ("acme", "sends it again"), ("globex", "sends the same memo")):
        reply, _ = _generate(engine, DemoRequest(tenant, memo), "blend", 1)
        cached, computed, wait = reply.usage.cached_tokens, reply.usage.computed_tokens, reply.first_token_seconds
        rows.append((f"{tenant} {event}", cached, computed, f"{wait:.2f} s", "hit" if cached else "miss"))
    return terminal.table(("", ">cached", ">computed", ">first token", ""), rows)


def _arranging(engine: "Engine", planner: Planner) -> Table:
    tools = corpora.tools("repository")
    *known, new = (
        DemoRequest(user, [{"role": "system", "content": corpora.agent_prompt(user, project, "2026-03-02")}], tools)
        for user, project in AGENT_USERS.items()
    )
    [family] = find_families([SystemPrompt(user, messages, tools) for user, messages, _ in known], len(known))
    engine.warm(planner.publish_opening(family.messages, "coding agent", tools=family.tools))
    messages = [*new.messages, {"role": "user", "content": "Why does the build fail?"}]
    arranged, rows = planner.arrange(messages, tenant=new.tenant, tools=tools), []
    for how, request, moved in (
        ("as sent", new._replace(messages=messages), 0),
        ("arranged", DemoRequest(new.tenant, arranged.messages, arranged.tools), arranged.moved_lines),
    ):
        engine.forget(new.tenant)
        reply, _ = _generate(engine, request, "exact", 1)
        usage, wait = reply.usage, f"{reply.first_token_seconds:.2f} s"
        rows.append((how, moved, usage.cached_tokens, usage.computed_tokens, wait))
    return terminal.table(("", ">lines moved", ">cached", ">computed", ">first token"), rows)


def _generate(engine: "Engine", chat: DemoRequest, mode: Reuse, max_tokens: int) -> "tuple[Reply, int]":
    """The reply, and the peak number of bytes of KV that the request added to the pool."""
    before = peak = engine.stats().kv_bytes
    request = engine.submit(chat.messages, tenant=chat.tenant, tools=chat.tools, reuse=mode, max_tokens=max_tokens)
    while not request.done:
        engine.step()
        peak = max(peak, engine.stats().kv_bytes)
    return request.result(), peak - before
