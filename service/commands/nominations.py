"""`dedup nominations`: reviews the openings that a server has found in its traffic, in the vocabulary's file."""

import argparse
import json
import sys
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from service.commands.options import Subcommands, add_action, add_command, add_db, open_vocabulary
from service.commands.output import terminal
from service.tenancy.audit_log import command_line_actor

if TYPE_CHECKING:
    from service.nominations.review import Nomination

_DECISIONS = {
    "approve": "publish a nominee for all tenants",
    "reject": "delete a nominee, and keep it from being nominated again",
    "undo": "take back a nominee's publication, retirement or rejection",
}


def register(commands: Subcommands) -> None:
    command = add_command(commands, "nominations", "review the openings that the server has found in its traffic")
    add_db(command)
    actions = command.add_subparsers(required=True, metavar="ACTION")
    parser = add_action(actions, "list", "list the nominees that wait for approval", list_nominees)
    parser.add_argument("--all", action="store_true", help="also those that are published, retired or rejected")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser = add_action(actions, "show", "print a nominee's figures, its difference and its text", show)
    parser.add_argument("id", metavar="ID", help="or its first characters")
    for name, summary in _DECISIONS.items():
        parser = add_action(actions, name, summary, decide)
        parser.add_argument("id", metavar="ID", help="or its first characters")
        parser.set_defaults(decision=name)


def list_nominees(options: argparse.Namespace) -> None:
    from service.nominations.review import Review  # Here, since every other command would wait for pydantic.

    with open_vocabulary(options) as vocabulary:
        listed = Review(vocabulary).listed("all" if options.all else "pending")
    if options.json:
        print(json.dumps([nomination.model_dump() for nomination in listed], indent=1))
    elif listed:
        headings = "ID", "status", "name", ">tenants", ">tokens", ">saves", "follows", "may hold"
        terminal.console().print(terminal.table(headings, map(_row, listed)))
    else:
        print(
            "No nominees." if options.all else "No nominees wait. --all lists those that were decided.", file=sys.stderr
        )
        print("One appears once enough tenants with nominate = true, three by default, send a prompt.", file=sys.stderr)


def show(options: argparse.Namespace) -> None:
    from service.nominations.decisions import Decisions
    from service.nominations.review import Review

    with open_vocabulary(options) as vocabulary:
        found = Review(vocabulary).describe(Decisions(vocabulary, command_line_actor()).find(options.id))
    senders = f", and {found.tenants:,} tenants have sent it" if found.tenants else ""
    day = datetime.fromtimestamp(found.found_at, UTC).date()
    lines = [
        f"{found.id} is {found.status}. It was found on {day}{senders}.",
        f"It has {found.tokens:,} tokens. With arranging, it saves a new tenant up to {found.saved_tokens:,} tokens.",
        f"Without arranging, a request shares only its first {found.unarranged_tokens:,} tokens.",
        *(f"It may hold {part.kind}: {part.offending}" for part in found.sensitive),
        *([f"\nIts difference from the opening that it follows:\n{found.difference}"] if found.difference else []),
        *([f"\nIts text:\n{found.text}"] if found.text else []),
    ]
    print(terminal.visible("\n".join(lines)))


def decide(options: argparse.Namespace) -> None:
    from service.nominations.decisions import Decisions
    from service.nominations.table import NomineeTable

    with open_vocabulary(options) as vocabulary:
        id_ = getattr(Decisions(vocabulary, command_line_actor()), options.decision)(options.id)
        nominee = NomineeTable(vocabulary.database).all().get(id_)
    print(f"{id_[:12]} is {nominee.status if nominee else 'forgotten, and can be nominated again'}.")


def _row(found: "Nomination") -> tuple[object, ...]:
    names = found.id[:12], found.status, found.name or ""
    kinds = ", ".join(part.kind for part in found.sensitive)
    return *names, found.tenants or "", found.tokens, found.saved_tokens, (found.follows or "")[:12], kinds
