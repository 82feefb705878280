"""`dedup vocab`: publishes, lists, imports and removes chunks, and manages groups."""

import argparse
import json
import sys
import warnings
from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from dedup import Chunk, DedupError, Planner, Vocabulary, VocabularyError
from dedup.files import STDIN, read_text
from dedup.identity import PUBLIC, SHORTEST_ID, require_scope
from dedup.outline import Outline
from dedup.planning.rendering import opening_of
from dedup.requests.chat import Chat, EngineName, Json
from dedup.text.template import ChatTemplate
from dedup.vocabulary import MAX_CHUNK_CHARACTERS, ChunkTable
from dedup.vocabulary.exchange import Approval, Step, export_lines, import_file
from dedup.vocabulary.licences import find_licences
from dedup.vocabulary.undo import UndoLog
from service.commands import build
from service.commands.options import (
    DEFAULT_DB,
    Subcommands,
    add_action,
    add_command,
    add_db,
    add_encoding,
    open_vocabulary,
)
from service.commands.output import terminal
from service.commands.support.prompt_file import (
    add_engine,
    chat_in,
    for_engine,
    holds_conversation,
    read_prompt,
    request_in,
)
from service.tenancy.audit_log import audited, command_line_actor

_ID_HELP = "an ID, the start of one, or a name"


def register(commands: Subcommands) -> None:
    vocab = add_command(commands, "vocab", "publish, list and remove shared text")
    add_db(vocab)
    actions = vocab.add_subparsers(required=True, metavar="ACTION")
    action = partial(add_action, actions)

    parser = action("add", "publish files, all or none, and print their IDs", add)
    parser.add_argument("files", nargs="*", metavar="FILE", help="text; - is standard input")
    parser.add_argument("--licences", "--licenses", action="store_true", help="publish this machine's licence texts")
    parser.add_argument("--name", help="for one file (default: the file's name)")
    parser.add_argument("--scope", default=PUBLIC, help="public (the default), group:NAME or tenant:NAME")
    parser.add_argument("--replace", action="store_true", help="remove the scope's other chunks of the same name")
    parser.add_argument("--opening", action="store_true", help="the text is the very start of prompts")
    parser.add_argument(
        "--tokenizer",
        metavar="MODEL",
        help="with --opening: render the system prompt and tools of each request body for this model",
    )
    parser.add_argument("--with-turns", action="store_true", help="publish the user's and assistant's turns too")
    add_engine(parser)
    add_encoding(parser)

    parser = action("list", "list the chunks", list_chunks)
    parser.add_argument("--scope", help="only those of this scope")
    parser.add_argument("--tenant", help="only those that this tenant may use")
    parser.add_argument("--json", action="store_true", help="print JSON")

    action("show", "print a chunk's text", show).add_argument("id", metavar="ID", help=_ID_HELP)
    action("remove", "remove chunks, all or none", remove).add_argument("ids", nargs="+", metavar="ID", help=_ID_HELP)
    action("export", "print the chunks and groups as JSON Lines", export)

    parser = action("import", "apply the candidates of `analyze`, or what `export` printed, all or none", import_)
    parser.add_argument("file", metavar="CANDIDATES")
    parser.add_argument("--all", action="store_true", help="publish the withheld candidates too")
    parser.add_argument("--approve", nargs="+", action="extend", default=[], metavar="ID", help="publish these of them")
    for kind, which in (("unused", "the log never used"), ("superseded", "a new edition replaces")):
        summary = f"remove the chunks that {which}"
        parser.add_argument(f"--remove-{kind}", dest="remove", action="append_const", const=kind, help=summary)
    parser.add_argument("--dry-run", action="store_true", help="show what would change, and change nothing")
    add_encoding(parser)
    action("undo", "take the last import back", undo)
    build.register(actions)

    parser = action("group", "list the groups, or change one's members", group)
    parser.add_argument("change", nargs="?", default="list", choices=("list", "add", "remove"))
    parser.add_argument("group", nargs="?", metavar="GROUP")
    parser.add_argument("tenants", nargs="*", metavar="TENANT")


def add(options: argparse.Namespace) -> None:
    if not options.files and not options.licences:
        raise DedupError("name the files to publish, or give --licences")
    if options.name and (len(options.files) != 1 or options.licences):
        raise DedupError("--name is for exactly one file")
    if options.tokenizer and (not options.opening or options.licences):
        raise DedupError("--tokenizer goes with --opening and files of messages")
    if (options.with_turns or options.engine) and not options.tokenizer:
        raise DedupError(f"{'--for' if options.engine else '--with-turns'} goes with --opening and --tokenizer")
    require_scope(options.scope)
    names = [options.name or (None if file == STDIN else Path(file).name) for file in options.files]
    if options.replace and len(set(names)) < len(names):
        raise DedupError("two of the files have the same name, so one would replace the other")
    published = (_add_openings if options.tokenizer else _add_texts)(options, names)
    if options.scope.startswith("group:"):
        with open_vocabulary(options) as vocabulary:
            if options.scope.removeprefix("group:") not in vocabulary.groups():
                warnings.warn(f"{options.scope} has no members yet: `dedup vocab group add` adds them", stacklevel=1)
    for chunk_id, name in published:
        print(f"{chunk_id}  {name or ''}".rstrip())


def _add_texts(options: argparse.Namespace, names: list[str | None]) -> list[tuple[str, str | None]]:
    texts = []
    for name, file in zip(names, options.files, strict=True):
        if not (text := read_text(file, MAX_CHUNK_CHARACTERS, options.encoding)):
            raise DedupError(f"{file} is empty")
        if options.opening and holds_conversation(request_in(text, file) or {}):
            raise DedupError(f"{file} holds messages: give --tokenizer MODEL, whose template renders them")
        texts.append((name, text))
    if options.licences:
        texts += find_licences().items()
    details = {"scope": options.scope, "opening": options.opening, "replace": options.replace}
    with open_vocabulary(options, create=True) as vocabulary, _logged(vocabulary):
        return [(vocabulary.publish(text, name, **details), name) for name, text in texts]


def _add_openings(options: argparse.Namespace, names: list[str | None]) -> list[tuple[str, str | None]]:
    bodies = [_opening_body(file, options) for file in options.files]
    with open_vocabulary(options, create=True) as vocabulary:
        template = Planner(vocabulary, options.tokenizer).encoder.template

        openings = [_opening(body, file, template, options) for body, file in zip(bodies, options.files, strict=True)]
        details = {"scope": options.scope, "template": template.fingerprint, "replace": options.replace}
        with _logged(vocabulary):
            return [
                (vocabulary.publish(text, name, opening=True, outline=outline, **details), name)
                for name, (text, outline) in zip(names, openings, strict=True)
            ]


def _opening(body: Json, file: str, template: ChatTemplate, options: argparse.Namespace) -> tuple[str, Outline | None]:
    def read(engine: EngineName) -> Chat:
        chat = chat_in(body, file, engine)
        return chat if options.with_turns else replace(chat, messages=chat.system_messages())

    own = read("embedded")  # Requests are arranged before any engine reads them.
    text = for_engine(lambda engine: opening_of(read(engine), template), options.engine, file)
    return text, Outline.of_opening(own.messages, own.tools)


def _opening_body(file: str, options: argparse.Namespace) -> Json:
    """The body with a file's system prompt and tools. Its turns are private, unless the operator says otherwise."""
    if not isinstance(body := read_prompt(file, options.encoding), dict):
        if not isinstance(body.prompt, str):
            raise DedupError(f"{file} holds neither text nor messages")
        return {"messages": [{"role": "system", "content": body.prompt}], "tools": body.tools}
    chat = chat_in(body, file, "embedded")
    if options.with_turns or len(system := chat.system_messages()) == len(chat.messages):
        return body
    if not system and not chat.tools:
        raise DedupError(f"{file} has no system prompt and no tools. --with-turns publishes its user's turns")
    print(f"{file}: the turns after the system prompt are left out. --with-turns publishes them.", file=sys.stderr)
    return body


def list_chunks(options: argparse.Namespace) -> None:
    with open_vocabulary(options) as vocabulary:
        chunks = vocabulary.chunks(scope=options.scope, tenant=options.tenant)
    if options.json:
        details = [asdict(chunk) for chunk in chunks]
        for fields in details:
            fields["characters"] = len(fields.pop("text"))
            fields["arranges"] = fields.pop("outline") is not None
        print(json.dumps(details, indent=1))
    elif chunks:
        rows = [(c.id[:12], c.scope, "opening" if c.opening else "text", len(c.text), c.name or "") for c in chunks]
        terminal.console().print(terminal.table(("ID", "scope", "kind", ">characters", "name"), rows))
    else:
        print("No chunks. `dedup vocab add` publishes some.", file=sys.stderr)


def show(options: argparse.Namespace) -> None:
    with open_vocabulary(options) as vocabulary:
        text = _find(vocabulary, options.id).text
    if sys.stdout.isatty():
        print(terminal.visible(text))
    else:
        sys.stdout.buffer.write(text.encode())


def remove(options: argparse.Namespace) -> None:
    with open_vocabulary(options) as vocabulary, _logged(vocabulary):
        chunks = dict.fromkeys(_find(vocabulary, wanted) for wanted in options.ids)
        for chunk in chunks:
            vocabulary.remove(chunk.id)
    for chunk in chunks:
        print(f"removed {chunk.id[:12]}  {chunk.name or ''}".rstrip())


def export(options: argparse.Namespace) -> None:
    with open_vocabulary(options) as vocabulary:
        for line in export_lines(vocabulary):
            print(line)


def import_(options: argparse.Namespace) -> None:
    approval = Approval(options.all, options.approve)
    if options.file != STDIN and not Path(options.file).exists():
        raise DedupError(f"can't read {options.file}: there is no such file")
    leave_no_file = options.dry_run and not Path(options.db or DEFAULT_DB).exists()
    with (
        Vocabulary() if leave_no_file else open_vocabulary(options, create=True) as vocabulary,
        nullcontext() if options.dry_run else _logged(vocabulary),
    ):
        details = {"remove": options.remove or (), "preview": options.dry_run, "encoding": options.encoding}
        steps = import_file(vocabulary, options.file, approval, **details)
    _print_steps(steps, options.dry_run)


def _print_steps(steps: list[Step], preview: bool) -> None:
    for step in steps:
        if step.action not in ("keep", "unused"):
            action = "leave" if step.action == "superseded" else step.action
            print(terminal.visible(f"{action:9}{step.chunk_id[:12]:14}{step.name or ''}  {step.note}".rstrip()))
    counts = Counter(step.action for step in steps)
    print(
        f"{'A dry run: ' if preview else ''}{counts['publish']:,} published, {counts['remove']:,} removed, "
        f"{counts['keep']:,} there already, {counts['withhold']:,} withheld."
    )
    if counts["withhold"]:
        print("Read the withheld texts in the file or the report; --approve ID... or --all publishes them.")
    for kind in ("superseded", "unused"):
        if count := counts[kind]:
            chunks, them = ("chunk stays", "it") if count == 1 else ("chunks stay", "them")
            print(f"{count:,} {kind} {chunks} published; --remove-{kind} removes {them}.")


def undo(options: argparse.Namespace) -> None:
    with open_vocabulary(options) as vocabulary, _logged(vocabulary):
        restored, removed = UndoLog(vocabulary.database).undo_import()
    print(f"{restored:,} restored, {removed:,} removed.")


def group(options: argparse.Namespace) -> None:
    if options.change != "list" and not options.tenants:
        raise DedupError(f"usage: dedup vocab group {options.change} GROUP TENANT...")
    if options.change == "add" and (options.group.startswith("group:") or any("," in name for name in options.tenants)):
        raise DedupError("give the group's name without 'group:', and the tenants with spaces between them")
    with open_vocabulary(options, create=options.change == "add") as vocabulary:
        if options.change != "list":
            change = vocabulary.add_member if options.change == "add" else vocabulary.remove_member
            with _logged(vocabulary):
                for tenant in options.tenants:
                    change(options.group, tenant)
        for name, tenants in vocabulary.groups().items():
            if options.group in (None, name):
                print(f"{name}: {', '.join(tenants)}")


def _logged(vocabulary: Vocabulary) -> AbstractContextManager[None]:
    return audited(vocabulary, command_line_actor())


def _find(vocabulary: Vocabulary, wanted: str) -> Chunk:
    by_prefix = len(wanted) >= SHORTEST_ID
    found = ChunkTable(vocabulary.database).find(wanted, by_prefix=by_prefix) if wanted.isprintable() else []
    if not found:
        raise VocabularyError(f"no chunk has the name {wanted!r} or an ID that starts so")
    if len(found) > 1:
        raise VocabularyError(f"{wanted!r} fits several chunks: {', '.join(chunk.id[:12] for chunk in found)}")
    return found[0]
