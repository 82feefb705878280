"""`dedup replay`"""

import argparse
import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np

from dedup import DedupError, PromptError
from dedup.blending import DEFAULT_REPAIR
from dedup.corpus.reading import LoggedRequest, ReadSummary, parse_record, read_records
from dedup.corpus.report.words import counted
from dedup.corpus.tokenising import time_order
from dedup.corpus.usable import require_usable
from service import terminal
from service.commands.options import (
    Subcommands,
    add_command,
    add_db,
    add_engine,
    add_reading,
    open_engine,
    open_vocabulary,
    positive,
    reading_options,
)

if TYPE_CHECKING:
    from gpu import Engine, Reply

_UNNAMED_TENANT = "(none)"


def register(commands: Subcommands) -> None:
    parser = add_command(commands, "replay", "run a log through a model, and report the work and memory it took")
    parser.add_argument("log", metavar="LOG", help="a request log")
    parser.add_argument("--model", required=True, help="a Hugging Face name or a folder")
    parser.add_argument("--reuse", choices=("off", "exact", "blend"), default="exact", help="default: %(default)s")
    parser.add_argument(
        "--repair", type=float, default=DEFAULT_REPAIR, metavar="SHARE", help="for blend (default: %(default)s)"
    )
    parser.add_argument("--limit", type=positive, metavar="N", help="only the first N requests")
    parser.add_argument("--max-tokens", type=positive, default=1, metavar="N", help="to generate for each (default: 1)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_engine(parser)
    add_db(parser)
    add_reading(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    reading, summary = reading_options(options), ReadSummary()
    records = read_records([options.log], reading, summary)
    logged = [request for record in records for request in parse_record(record, reading, summary)]
    require_usable(len(logged), summary, reading)
    order = time_order(np.array([request.timestamp for request in logged], dtype=np.float64))
    requests = [logged[number] for number in order[: options.limit]]
    with open_vocabulary(options) as vocabulary:
        report = replay(open_engine(options, vocabulary, repair=options.repair), requests, summary, options)
    if options.json:
        print(json.dumps(report, indent=1))
    else:
        _print_report(report)
    terminal.report_bad_records(report["skipped_count"], report["skipped"])


def replay(
    engine: "Engine", requests: Sequence[LoggedRequest], summary: ReadSummary, options: argparse.Namespace
) -> dict[str, Any]:
    """One request at a time, so that a time to first token is the request's own."""
    replies: list[Reply] = []
    tenants = set()
    settings = {"reuse": options.reuse, "max_tokens": options.max_tokens}
    with terminal.progress() as progress:
        for request in progress.track(requests, description=f"replaying ({options.reuse})"):
            tenant = request.tenant or _UNNAMED_TENANT
            try:
                replies.append(engine.generate(request.prompt, tenant=tenant, tools=request.tools, **settings))
                tenants.add(tenant)
            except DedupError as error:
                summary.reject(request.file, request.line, str(error), reading_options(options))
    skipped = [{"file": bad.file, "line": bad.line, "reason": bad.reason} for bad in summary.bad]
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
        "skipped_count": summary.bad_count,
        "skipped": skipped,
    }


def _print_report(report: dict[str, Any]) -> None:
    work, seconds = report["computed_tokens"] + report["built_tokens"], report["first_token_seconds"]
    rows = [
        (
            "requests",
            report["requests"],
            f"from {counted(report['tenants'], 'tenant')}; {report['skipped_count']:,} skipped",
        ),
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
