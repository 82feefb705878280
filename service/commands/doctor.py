"""`dedup doctor`: checks each step from a running server to a shared hit, and says what to do where one fails."""

import argparse
import asyncio
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import asdict

from service.commands.options import Subcommands, add_command
from service.commands.output.terminal import visible
from service.doctor.results import StepResult, StepStatus, verdict

DEFAULT_WAIT_SECONDS = 60
# As for `dedup audit`. A server that can't be examined is an error, and gives 1.
_EXIT_CODES = {StepStatus.OK: 0, StepStatus.FAILED: 3, StepStatus.SKIPPED: 4}
_VERDICTS = {
    StepStatus.OK: "All is well.",
    StepStatus.FAILED: "Mend what has failed, from the top, and run the doctor again.",
    StepStatus.SKIPPED: "Nothing has failed, but not every step could be checked.",
}
_INDENT = " " * 20


def register(commands: Subcommands) -> None:
    parser = add_command(commands, "doctor", "check a running server, from its backends to a shared cache hit")
    parser.epilog = "Exit codes: 0 all is well, 1 the server can't be examined, 3 a step failed, 4 a step was skipped."
    parser.add_argument("url", metavar="URL", help="where `dedup serve` listens, such as http://127.0.0.1:8000")
    parser.add_argument("--key-file", metavar="FILE", help="holds the admin key (default: the key in $DOCTOR_KEY)")
    parser.add_argument(
        "--wait",
        type=_seconds,
        default=DEFAULT_WAIT_SECONDS,
        metavar="SECONDS",
        help="for probes and warm-ups that are under way (default: %(default)s)",
    )
    parser.add_argument("--no-connector", action="store_true", help="vLLM is meant to run without the connector")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    results = asyncio.run(_examine(options))
    if options.json:
        print(json.dumps({"status": verdict(results), "steps": list(map(asdict, results))}, indent=1))
    else:
        print(f"\n{_VERDICTS[verdict(results)]}")
    return _EXIT_CODES[verdict(results)] if results[0].status is StepStatus.OK else 1


async def _examine(options: argparse.Namespace) -> list[StepResult]:
    from service.audit.client.address import travels_unencrypted
    from service.doctor.client import DoctorClient, read_admin_key, server_root
    from service.doctor.runner import examine

    def on_wait() -> None:
        print(f"Waiting up to {options.wait} s for probes and warm-ups…", file=sys.stderr)

    root, key, results = server_root(options.url), read_admin_key(options.key_file, os.environ), []
    if key and travels_unencrypted(root):
        print("warning: the key travels unencrypted, since the URL is not HTTPS", file=sys.stderr)
    async with DoctorClient(root, key) as client:
        async for result in examine(client, options.wait, not options.no_connector, on_wait):
            results.append(result)
            if not options.json:
                print(visible("\n".join(_lines(result))), flush=True)
    return results


def _lines(result: StepResult) -> Iterator[str]:
    status = result.status.upper() if result.status is StepStatus.FAILED else result.status
    yield f"{status:<9}{result.step:<11}{result.summary}"
    for remedy in dict.fromkeys(problem.remedy for problem in result.problems):  # Once, however many replicas need it.
        yield from (_INDENT + problem.message for problem in result.problems if problem.remedy == remedy)
        yield f"{_INDENT}To do: {remedy}"
    yield from (f"{_INDENT}Note: {note}" for note in result.notes)


def _seconds(text: str) -> int:
    if not text.isdecimal() or len(text) > 6:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of seconds, below a million")
    return int(text)
