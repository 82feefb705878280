"""The first stage: reads the logs once, and leaves their tokens in the workspace in order of time."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from dedup.arranging.body import FORMATS
from dedup.corpus.reading import LoggedRequest, ReadOptions, ReadSummary, Record, parse_record
from dedup.corpus.work.log import REQUEST, LoggedBody, tokens_file, tool_name
from dedup.corpus.work.runners import Runner
from dedup.corpus.work.workspace import Workspace
from dedup.errors import PromptError
from dedup.planning.rendering import prompt_of
from dedup.requests.chat import Chat, parse_arguments
from dedup.requests.reader import read_chat
from dedup.text.encoder import PromptEncoder
from dedup.text.messages import text_of
from dedup.tokens import MIN_RUN, Tokens, common_prefix

BATCH_CHARACTERS = 4_000_000
MEMO = "log"  # Nobody can time an analysis, so all tenants share one memo of tokenised text.


@dataclass(frozen=True)
class Names:
    """The names behind the numbers in the log's `tenant` and `model` columns. None stands for no name."""

    tenants: list[str | None]
    models: list[str | None]
    # Whether the log names no tenant, so that conversations take their place. They may all be one person's.
    are_conversations: bool = False


def tokenise_log(runner: Runner, records: Iterable[Record], summary: ReadSummary) -> Names:
    space = runner.space
    tenants: dict[str | None, int] = {}
    models: dict[str | None, int] = {}
    conversations: set[str] = set()
    parts = [np.empty(0, dtype=REQUEST)]
    for batch, result in enumerate(runner.map("reading", tokenise_batch, _batches(space, records))):
        summary.merge(ReadSummary.from_dict(result["summary"]))
        rows = space.load(f"batch-{batch}").copy()
        for column, numbers in (("tenant", tenants), ("model", models)):
            renumbered = [numbers.setdefault(name, len(numbers)) for name in result[column]]
            rows[column] = np.array(renumbered, dtype=np.int32)[rows[column]]
        conversations.update(result["conversations"])
        parts.append(rows)
    space.discard("batch-*")
    space.discard("records-*")
    requests = np.concatenate(parts)
    requests = requests[time_order(requests["time"])]
    has_tenants = any(name is not None and name not in conversations for name in tenants)
    if has_tenants and conversations:  # Beside real tenants, conversations would add to a text's count of them.
        names, tenants = [None if name in conversations else name for name in tenants], {}
        requests["tenant"] = np.array([tenants.setdefault(name, len(tenants)) for name in names])[requests["tenant"]]
    owners = np.rec.fromarrays([requests[column] for column in ("model", "tenant", "salt")])
    requests["owner"] = np.unique(owners, return_inverse=True)[1]
    space.save("requests", requests)
    return Names(list(tenants), list(models), bool(conversations) and not has_tenants)


def time_order(times: np.ndarray) -> np.ndarray:
    """The order of requests by time. One without a time (NaN) stays behind the one that it followed in the log."""
    dated = np.maximum.accumulate(np.where(np.isnan(times), 0, np.arange(len(times))))
    return np.argsort(np.nan_to_num(times[dated], nan=-np.inf), kind="stable")


def tokenise_batch(
    space: Workspace, batch: int, files: list[str], lines: list[int], sizes: list[int]
) -> dict[str, Any]:
    """A task: parse and tokenise one batch of records."""
    options, summary, encoder = ReadOptions(**space.settings["reading"]), ReadSummary(), space.planner.encoder
    tenants: dict[str | None, int] = {}
    models: dict[str | None, int] = {}
    rows, conversations = [], set()
    kept: dict[tuple[Any, ...], float] = {}  # For each owner and preamble, the earliest time whose body is kept.
    with (space.folder / f"records-{batch}").open("rb") as records, tokens_file(space.folder, batch).open("wb") as out:
        for file, line, size in zip(files, lines, sizes, strict=True):
            record = Record(file, line, records.read(size).decode("utf-8", "surrogatepass"))
            for request in parse_record(record, options, summary):
                try:
                    tokens, operator_length, roles = _encode(encoder, request)
                except PromptError as error:
                    summary.reject(request.file, request.line, str(error), options)
                    continue
                if request.count:
                    summary.compare_count(request.count, len(tokens))
                if request.is_conversation:
                    conversations.add(request.tenant)
                names = [tool_name(tool) for tool in request.tools or ()]
                details = json.dumps(
                    {"file": file, "line": line, "client": request.client, "roles": roles, "tools": names}
                )
                time = np.nan if request.timestamp is None else request.timestamp
                who = tenants.setdefault(request.tenant, len(tenants)), models.setdefault(request.model, len(models))
                salt = xxh3_64_intdigest(request.salt.encode()) if request.salt else 0
                preamble = xxh3_64_intdigest(tokens[:operator_length].data) if operator_length >= MIN_RUN else 0
                body = ""
                if preamble and ((key := (*who, salt, preamble)) not in kept or time < kept[key]):
                    body, kept[key] = json.dumps(_body(request)), time
                place = batch, out.tell(), len(details), len(body)
                hashes = preamble, xxh3_64_intdigest(tokens.data), *_tool_hashes(request.tools)
                rows.append((time, *who, salt, 0, len(tokens), operator_length, *place, *hashes))
                out.write(tokens.data)
                out.write((details + body).encode())
    space.save(f"batch-{batch}", np.array(rows, dtype=REQUEST))
    (space.folder / f"records-{batch}").unlink()
    return {
        "summary": summary.to_dict(),
        "tenant": list(tenants),
        "model": list(models),
        "conversations": list(conversations),
    }


def encode_chat(encoder: PromptEncoder, chat: Chat, keep: bool = True) -> Tokens:
    """A chat's tokens, as the engine that it was read for renders it."""
    if chat.engine == "embedded":
        parse_arguments(chat.messages)
    prompt, tools, variables = prompt_of(chat, encoder.template)
    return encoder.encode(prompt, tools, MEMO, keep=keep, chat_template_kwargs=variables)


def _batches(space: Workspace, records: Iterable[Record]) -> Iterator[dict[str, Any]]:
    remaining = iter(records)
    for batch in count():
        call: dict[str, Any] = {"batch": batch, "files": [], "lines": [], "sizes": []}
        with (space.folder / f"records-{batch}").open("wb") as file:
            while file.tell() < BATCH_CHARACTERS and (record := next(remaining, None)):
                call["files"].append(record.file)
                call["lines"].append(record.line)
                call["sizes"].append(file.write(record.text.encode("utf-8", "surrogatepass")))
        if not call["sizes"]:
            return
        yield call


def _encode(encoder: PromptEncoder, request: LoggedRequest) -> tuple[Tokens, int, list[tuple[int, str]]]:
    """The tokens, how many of the first are the operator's own, and where each role starts in the text."""
    prompt: Any = request.prompt
    if isinstance(prompt, str) or not prompt or not isinstance(prompt[0], dict):
        return encoder.encode(prompt, None, MEMO), 0, []
    variables = request.chat_template_kwargs
    text = encoder.template.render(prompt, request.tools, variables)
    if encoder.template.needs_own_encoding:
        tokens = encoder.encode(prompt, request.tools, MEMO, chat_template_kwargs=variables)
    else:
        tokens = encoder.encode(text, None, MEMO)
    system = list(takewhile(lambda message: message["role"] == "system", prompt))
    opening = encoder.template.opening(system, request.tools, variables)
    operator_length = common_prefix(tokens, encoder.encode(opening, None, MEMO)) if opening else 0
    return (
        tokens,
        operator_length,
        _role_starts(text, len(opening) if text.startswith(opening) else 0, prompt[len(system) :]),
    )


def _role_starts(text: str, start: int, messages: Sequence[dict[str, Any]]) -> list[tuple[int, str]]:
    """Where each message starts in the text, for display only. Role markers that a message quotes are ignored."""
    starts = []
    for message in messages:
        starts.append((start, message["role"]))
        content = text_of(message).strip()
        found = text.find(content[:64], start)
        start = found + len(content) if found >= 0 else start
    return starts


def _body(request: LoggedRequest) -> LoggedBody:
    """The body that the log holds, if that alone gives the same conversation."""
    prompt: Any = request.prompt
    if request.body and (api := request.api or "chat") in FORMATS:
        chat = read_chat(request.body, api)
        system = chat.system_messages()
        is_alike = len(chat.messages) == len(prompt) and system == prompt[: len(system)]
        if is_alike and chat.tools == (request.tools or []) and not chat.unread:
            return LoggedBody(request.body, api)
    fields = {"messages": prompt, "tools": request.tools, "chat_template_kwargs": request.chat_template_kwargs}
    return LoggedBody({name: value for name, value in fields.items() if value}, "chat")


def _tool_hashes(tools: list[dict[str, Any]] | None) -> tuple[int, int, int]:
    if not tools:
        return 0, 0, 0
    by_key = [json.dumps(tool, sort_keys=True) for tool in tools]
    as_sent, keyed, named = (
        xxh3_64_intdigest(text.encode()) for text in (json.dumps(tools), "".join(by_key), "".join(sorted(by_key)))
    )
    return as_sent, keyed, named
