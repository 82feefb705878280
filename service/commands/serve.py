"""`dedup serve`"""

import argparse
import asyncio
import json
import os
import shlex
import sys
import warnings
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

from dedup import ShortChunkWarning, Vocabulary
from service.accounts import LOCAL, Accounts
from service.commands.options import (
    DEFAULT_MODEL,
    Subcommands,
    add_command,
    add_db,
    add_reproducible,
    add_tolerance,
    open_engine,
    positive,
)
from service.terminal import visible

if TYPE_CHECKING:
    from service.settings import Settings

MAX_STALL = 2.5  # How much longer one tenant's prefill may make another's wait between tokens.
_FLAGS = ("model", "tokenizer", "db", "host", "port", "kv_tokens", "device", "dtype", "reproducible", "tolerance")


def register(commands: Subcommands) -> None:
    parser = add_command(commands, "serve", "serve a model, or plans alone, to many tenants over HTTP")
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--model", help=f"a Hugging Face name or a folder (default: {DEFAULT_MODEL})")
    what.add_argument("--tokenizer", metavar="MODEL", help="serve plans and chunks only, without loading torch")
    add_db(parser)
    parser.add_argument("--host", help="beyond loopback, needs tenants (default: 127.0.0.1)")
    parser.add_argument("--port", type=int, metavar="N", help="0 picks a free one (default: 8000)")
    parser.add_argument("--kv-tokens", type=positive, metavar="N", help="the pool's size (default: 32768)")
    parser.add_argument("--device", help="such as cpu or cuda:0 (default: CUDA if there is one)")
    parser.add_argument("--dtype", help="float32, bfloat16 or float16 (default: bfloat16 on CUDA, else float32)")
    add_reproducible(parser, default=None)
    add_tolerance(parser)
    parser.add_argument("--config", metavar="FILE", help="settings and tenants' policies, in TOML")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    # Imported here, since every other command would wait for aiohttp and pydantic.
    from service.http import server
    from service.http.app import create_app
    from service.http.authentication import is_keyless
    from service.settings import load_settings

    settings = load_settings({flag: getattr(options, flag) for flag in _FLAGS}, os.environ, options.config)
    with closing(Accounts(settings.db if settings.db.exists() else None)) as accounts:
        keyless = is_keyless(settings, accounts)
        _warn_of_unused_policies(settings, {LOCAL} if keyless else set(accounts.valid_keys()))
    with ExitStack() as stack:
        listener = stack.enter_context(server.bind(settings.host, settings.port))
        print(visible(f"Loading {settings.tokenizer or settings.model}"), file=sys.stderr)
        engine = None
        if settings.tokenizer is None:
            vocabulary = stack.enter_context(Vocabulary(settings.db))
            chosen = argparse.Namespace(**settings.model_dump())
            passed_on = settings.model_dump(include={"tolerance", "cuda_graphs"})
            engine = stack.enter_context(open_engine(chosen, vocabulary, max_stall=MAX_STALL, **passed_on))
        app = create_app(settings, engine)
        server.start_logging()
        warnings.simplefilter("ignore", ShortChunkWarning)  # It holds a tenant's words, and the response has it.
        greeting = _greeting(settings, *listener.getsockname()[:2], keyless=keyless)
        asyncio.run(server.serve(app, listener, lambda: print(greeting, flush=True)))


def _warn_of_unused_policies(settings: "Settings", tenants: set[str]) -> None:
    if settings.tenant_header is None:
        for name in sorted(settings.tenants.keys() - tenants):
            warnings.warn(f"the settings have a policy for {name!r}, which is no tenant yet", stacklevel=1)


def _greeting(settings: "Settings", host: str, port: int, *, keyless: bool) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    messages = [{"role": "user", "content": "Say hello."}]
    path, body = (
        ("/v1/plan", {"prompt": "Say hello."})
        if settings.tokenizer
        else ("/v1/chat/completions", {"model": settings.model, "messages": messages, "max_tokens": 32})
    )
    identity = f"{settings.tenant_header}: NAME" if settings.tenant_header else "Authorization: Bearer $KEY"
    headers = "-H 'Content-Type: application/json'" + ("" if keyless else f' -H "{identity}"')
    note = "\nThere are no tenants, so it asks for no key. `dedup tenant add NAME` changes that." if keyless else ""
    return visible(
        f"Listening on {url}, with the admin page at {url}/admin{note}\nTry:\n\n"
        f"  curl {url}{path} {headers} -d {shlex.quote(json.dumps(body))}\n"
    )
