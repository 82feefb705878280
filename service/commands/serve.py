"""The `dedup serve` command."""

import argparse
import json
import os
import shlex
import sys
import warnings
from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING

from dedup import DedupError, ShortChunkWarning, Vocabulary
from service.commands.options import (
    MODEL_HELP,
    POOL_HELP,
    UNCALIBRATED,
    Subcommands,
    add_calibration,
    add_command,
    add_db,
    add_reproducible,
    add_tolerance,
    blocks_beside,
    find_calibration,
    open_engine,
    open_model,
    positive,
)
from service.commands.output.terminal import visible
from service.config.defaults import DEFAULT_MODEL
from service.tenancy.accounts import LOCAL, Accounts

if TYPE_CHECKING:
    from gpu import Engine
    from service.config.settings import Settings

MAX_STALL = 2.5  # How much longer one tenant's prefill may make another's wait between tokens.
_ENGINE_FLAGS = (
    *("kv_tokens", "seats", "host_tokens", "disk", "speculation"),
    *("device", "dtype", "reproducible", "tolerance", "calibration", "spot_checks"),
)
_FOR_AN_ENGINE = (
    *(flag for flag in _ENGINE_FLAGS if flag != "kv_tokens"),
    *("cuda_graphs", "merge_seconds", "disk_bytes", "private_on_disk"),
)
_FLAGS = (
    "model",
    "tokenizer",
    "backends",
    "model_aliases",
    "workers",
    "db",
    "host",
    "port",
    "access_log",
    *_ENGINE_FLAGS,
)


def register(commands: Subcommands) -> None:
    parser = add_command(commands, "serve", "serve a model, other engines or plans alone to many tenants over HTTP")
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--model", help=f"{MODEL_HELP} (default: {DEFAULT_MODEL})")
    what.add_argument(
        "--tokenizer",
        metavar="MODEL",
        help="serve plans and chunks only, without loading torch; with --backend, its tokenizer",
    )
    parser.add_argument(
        "--backend",
        dest="backends",
        action="extend",
        nargs="+",
        metavar="URL",
        help="relay to OpenAI-compatible engines, without loading torch",
    )
    add_db(parser, follows_server=False)
    parser.add_argument(
        "--alias",
        dest="model_aliases",
        action="append",
        metavar="NAME=MODEL",
        help="with --backend: serve MODEL to requests for NAME, which may be a pattern such as claude-*",
    )
    parser.add_argument(
        "--workers", metavar="N", help="with --backend: processes that relay, or auto for one a core (default: 1)"
    )
    parser.add_argument("--host", help="beyond loopback, needs tenants (default: 127.0.0.1)")
    parser.add_argument("--port", type=int, metavar="N", help="0 picks a free one (default: 8000)")
    parser.add_argument("--kv-tokens", type=positive, metavar="N", help=f"{POOL_HELP}, or each backend's")
    parser.add_argument("--seats", type=positive, metavar="N", help="the most requests in one pass (default: 64)")
    parser.add_argument("--host-tokens", type=int, metavar="N", help="KV in host memory, behind the pool (default: 0)")
    parser.add_argument("--disk", metavar="DIR", help="for blocks, or false (default: `vocab build`'s, if any)")
    parser.add_argument(
        "--speculation", type=float, metavar="SHARE", help="of the pool, for predicted chunks (default: 0)"
    )
    parser.add_argument("--device", help="such as cpu or cuda:0 (default: CUDA if there is one)")
    parser.add_argument("--dtype", help="float32, bfloat16 or float16 (default: bfloat16 on CUDA, else float32)")
    add_reproducible(parser, default=None)
    add_tolerance(parser)
    add_calibration(parser)
    parser.add_argument(
        "--spot-checks", type=float, metavar="SHARE", help="of blended requests, also computed in full (default: 0)"
    )
    parser.add_argument("--access-log", metavar="FILE", help="a line of JSON for each request, or - to print them")
    parser.add_argument("--config", metavar="FILE", help="settings and tenants' policies, in TOML")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    # Imported here, since every other command would wait for aiohttp and pydantic.
    from dedup.text.repository import open_repository
    from service.app import create_app
    from service.config.settings import load_settings
    from service.http import server
    from service.http.authentication import is_keyless
    from service.http.state import STATE
    from service.processes.sizing import worker_count

    settings = load_settings({flag: getattr(options, flag) for flag in _FLAGS}, os.environ, options.config)
    with closing(Accounts(settings.db if settings.db.exists() else None)) as accounts:
        keyless = is_keyless(settings, accounts)
        _warn_of_unused_policies(settings, {LOCAL} if keyless else set(accounts.valid_keys()))
    runs_a_model = settings.tokenizer is None and not settings.backends
    if not runs_a_model and (unused := [name for name in _FOR_AN_ENGINE if name in settings.model_fields_set]):
        warnings.warn(f"this server runs no model, so it ignores {', '.join(unused)}", stacklevel=1)
    if settings.workers != 1 and not settings.backends:
        raise DedupError("workers needs backends: only a gateway can run as several processes")
    if runs_a_model:
        _refuse_foreign_blocks(settings)
    if settings.backends and any(p.reuse == ("blend",) for p in (settings.defaults, *settings.tenants.values())):
        warnings.warn('a gateway does not blend, so a policy with reuse = ["blend"] allows no request', stacklevel=1)
    with ExitStack() as stack:
        listener = stack.enter_context(server.bind(settings.host, settings.port))
        urls = ", ".join(backend.url for backend in settings.backends)
        print(
            visible(f"Probing {urls}" if urls else f"Loading {settings.tokenizer or settings.model}"), file=sys.stderr
        )
        engine = None
        if runs_a_model:  # The engine and the planner load one commit, even if the branch moves in between.
            settings = settings.model_copy(update={"model": str(open_repository(settings.model, "model"))})
            engine = stack.enter_context(_engine(settings, stack.enter_context(Vocabulary(settings.db)), stack))
        if (workers := worker_count(settings)) > 1:
            from service.processes.supervisor import Supervisor

            supervisor = Supervisor(settings, workers)
            app, serve = supervisor.app, supervisor.serve
        else:
            app = create_app(settings, engine)
            serve = partial(server.serve, app)
        server.start_logging()
        warnings.simplefilter("ignore", ShortChunkWarning)  # It holds a tenant's words, and the response has it.

        def greet() -> None:
            model = next(iter(app[STATE].backend.models()), "MODEL")
            print(_greeting(settings, model, *listener.getsockname()[:2], keyless=keyless), flush=True)

        server.run(serve(listener, greet))


def _engine(settings: "Settings", vocabulary: Vocabulary, stack: ExitStack) -> "Engine":
    chosen = argparse.Namespace(**settings.model_dump())
    if calibration := find_calibration(chosen):
        print(visible(f"Reading blend's calibration from {calibration}"), file=sys.stderr)
    model = open_model(chosen)  # Before the import, since it sets the environment that torch reads as it loads.
    from gpu import Tiers

    disk = settings.disk
    if disk is None and (built := blocks_beside(settings.db)).is_dir():
        disk = built
        print(visible(f"Keeping blocks in {built}"), file=sys.stderr)
    fleet = None
    if settings.shared_state and settings.share_blocks:
        from service.sharing.blocks import Blocks  # Needs an extra.

        fleet = stack.enter_context(closing(Blocks(settings.shared_state)))
    tiers = Tiers(
        disk=disk or None, fleet=fleet, **settings.model_dump(include={"host_tokens", "disk_bytes", "private_on_disk"})
    )
    passed_on = settings.model_dump(include={"tolerance", "spot_checks", "cuda_graphs", "speculation", "seats"})
    engine = open_engine(
        chosen, vocabulary, model, max_stall=MAX_STALL, tiers=tiers, calibration=calibration, **passed_on
    )
    if not engine.is_calibrated and any("blend" in p.reuse for p in (settings.defaults, *settings.tenants.values())):
        print(UNCALIBRATED, file=sys.stderr)
    return engine


def _refuse_foreign_blocks(settings: "Settings") -> None:
    """Refuse a disk tier that belongs to another vocabulary.

    The engine deletes the blocks of unpublished chunks, so a misspelt `db` would otherwise cost a whole build.
    """
    is_new = not settings.db.exists() and not settings.shared_state
    if is_new and settings.disk and any(settings.disk.expanduser().glob("blocks-*/*.safetensors")):
        raise DedupError(
            f"{settings.disk} holds another vocabulary's blocks, since {settings.db} does not exist: "
            "give that one as --db, or choose another folder"
        )


def _warn_of_unused_policies(settings: "Settings", tenants: set[str]) -> None:
    if settings.tenant_header is None and settings.shared_state is None:
        for name in sorted(settings.tenants.keys() - tenants):
            warnings.warn(f"the settings have a policy for {name!r}, which is no tenant yet", stacklevel=1)
        for name in sorted(set(settings.reference_tenants) - tenants):
            warnings.warn(f"reference_tenants has {name!r}, which is no tenant yet", stacklevel=1)


def _greeting(settings: "Settings", model: str, host: str, port: int, *, keyless: bool) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    messages = [{"role": "user", "content": "Say hello."}]
    path, body = (
        ("/v1/plan", {"prompt": "Say hello."})
        if settings.tokenizer and not settings.backends
        else ("/v1/chat/completions", {"model": model, "messages": messages, "max_tokens": 32})
    )
    by_header = settings.tenant_header and not settings.proxy_key
    identity = f"{settings.tenant_header}: NAME" if by_header else "Authorization: Bearer $KEY"
    headers = "-H 'Content-Type: application/json'" + ("" if keyless else f' -H "{identity}"')
    note = "\nThere are no tenants, so it asks for no key. `dedup tenant add NAME` changes that." if keyless else ""
    return visible(
        f"Listening on {url}, with the admin page at {url}/admin{note}\nTry:\n\n"
        f"  curl {url}{path} {headers} -d {shlex.quote(json.dumps(body))}\n"
    )
