"""`dedup replay`"""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np

from dedup import DedupError, PromptError
from dedup.corpus.traffic import LoggedRequest, read_traffic
from service import terminal
from service.commands.options import (
    Subcommands,
    add_command,
    add_db,
    add_engine,
    open_engine,
    open_vocabulary,
    positive,
)

if TYPE_CHECKING:
    from gpu import Engine, Reply

_SKIPS_SHOWN = 5


def register(commands: Subcommands) -> None:
    parser = add_command(commands, "replay", "run a log through a model, and report the work and memory it took")
    parser.add_argument("log", metavar="LOG", help="a request log")
    parser.add_argument("--model", required=True, help="a Hugging Face name or a folder")
    parser.add_argument("--reuse", choices=("off", "exact", "blend"), default="exact", help="default: %(default)s")
    parser.add_argument("--repair", type=float, default=0.15, metavar="SHARE", help="for blend (default: %(default)s)")
    parser.add_argument("--limit", type=positive, metavar="N", help="only the first N requests")
    parser.add_argument("--max-tokens", type=positive, default=1, metavar="N", help="to generate for each (default: 1)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_engine(parser)
    add_db(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    requests = read_traffic(options.log)[: options.limit]
    if not requests:
        raise DedupError(f"{options.log} holds no request")
    with open_vocabulary(options) as vocabulary:
        report = replay(open_engine(options, vocabulary, repair=options.repair), requests, options)
    if options.json:
        print(json.dumps(report, indent=1))
    else:
        _print_report(report)


def replay(engine: "Engine", requests: Sequence[LoggedRequest], options: argparse.Namespace) -> dict[str, Any]:
    """One request at a time, so that a time to first token is the request's own."""
    replies: list[Reply] = []
    tenants, skipped = set(), []
    settings = {"reuse": options.reuse, "max_tokens": options.max_tokens}
    with terminal.progress() as progress:
        for request in progress.track(requests, description=f"replaying ({options.reuse})"):
            try:
                replies.append(engine.generate(request.prompt, tenant=request.tenant, tools=request.tools, **settings))
                tenants.add(request.tenant)
            except DedupError as error:
                skipped.append({"line": request.line, "reason": str(error)})
    if not replies:
        raise PromptError(f"no request could be served; line {skipped[0]['line']}: {skipped[0]['reason']}")
    stats, usages = engine.stats(), [asdict(reply.usage) for reply in replies]
    seconds = np.array([reply.first_token_seconds for reply in replies])
    return {
        "model": options.model,
        "reuse": options.reuse,
        "requests": len(replies),
        "tenants": len(tenants),
        **{field: sum(usage[field] for usage in usages) for field in usages[0]},
        "built_tokens": stats.built_tokens,
        "first_token_seconds": {
            "mean": seconds.mean(),
            "p50": np.percentile(seconds, 50),
            "p95": np.percentile(seconds, 95),
            "total": seconds.sum(),
        },
        "kv_bytes": stats.peak_tokens * stats.bytes_per_token,
        "skipped": skipped,
    }


def _print_report(report: dict[str, Any]) -> None:
    work, seconds = report["computed_tokens"] + report["built_tokens"], report["first_token_seconds"]
    rows = [
        ("requests", report["requests"], f"from {report['tenants']:,} tenants; {len(report['skipped']):,} skipped"),
        ("prompt tokens", report["prompt_tokens"], ""),
        ("cached", report["cached_tokens"], f"{report['moved_tokens']:,} of them moved"),
        ("computed", report["computed_tokens"], "for requests, probes included"),
        ("built", report["built_tokens"], "for published chunks"),
        ("computed + built", work, f"{work / report['prompt_tokens']:.1%} of the prompt tokens"),
        ("first token, median", f"{seconds['p50'] * 1000:,.0f} ms", "builds included"),
        ("first token, 95th percentile", f"{seconds['p95'] * 1000:,.0f} ms", ""),
        ("KV at its peak", terminal.mebibytes(report["kv_bytes"]), ""),
    ]
    terminal.console().print(terminal.table((f"reuse: {report['reuse']}", ">", ""), rows))
    for skip in report["skipped"][:_SKIPS_SHOWN]:
        print(terminal.visible(f"skipped line {skip['line']}: {skip['reason']}"), file=sys.stderr)
    if len(report["skipped"]) > _SKIPS_SHOWN:
        print("--json lists every skipped request", file=sys.stderr)
