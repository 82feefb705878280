"""The `dedup` command. A subcommand imports torch only if it runs a model."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import metadata

from dedup import DedupError, ShortChunkWarning
from service.commands import (
    analyze,
    audit,
    backup,
    calibrate,
    demo,
    doctor,
    nominations,
    plan,
    replay,
    serve,
    tenant,
    vocab,
)
from service.commands.output.terminal import visible
from service.config.file import configured_db


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="dedup", description="Compute and store the text that tenants share once, and let none learn of another."
    )
    parser.add_argument("--version", action="version", version=f"token-dedup {metadata.version('token-dedup')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (demo, analyze, vocab, nominations, plan, replay, calibrate, serve, doctor, tenant, backup, audit):
        command.register(commands)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal may lack a character of a prompt.
        sys.stdout.reconfigure(errors="backslashreplace")
    options = parser.parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", ShortChunkWarning)
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {visible(str(message))}", file=sys.stderr)
            if getattr(options, "follows_server", False) and options.db is None:
                options.db = configured_db(os.environ)
            status: int | None = options.run(options)
        sys.stdout.flush()
    except DedupError as error:
        print(f"error: {visible(str(error))}", file=sys.stderr)
        return 1
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        print(
            "error: this runs a model, which needs torch: use the image `embedded`, or `pip install .`", file=sys.stderr
        )
        return 1
    except BrokenPipeError:  # As in `dedup vocab list | head`.
        _drop_output()
        return 141
    except OSError as error:
        print(f"error: {error.strerror or error}", file=sys.stderr)
        _drop_output()
        return 1
    except KeyboardInterrupt:
        return 130
    return status or 0


def _drop_output() -> None:
    """Or Python would fail again as it flushes on exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
