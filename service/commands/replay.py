"""`dedup replay`: runs a request log through the engine, and reports the work and memory that it took."""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from dedup import DedupError, Planner, PromptError, Vocabulary
from dedup.blend.rules import DEFAULT_TOLERANCE, require_tolerance
from dedup.corpus.reading import LoggedRequest, ReadSummary, parse_record, read_records
from dedup.corpus.tokenising import time_order
from dedup.corpus.usable import require_usable
from dedup.hashing import BLOCK, prefix_keys
from dedup.requests.options import REUSE_MODES
from service.commands.options import (
    MODEL_HELP,
    UNCALIBRATED,
    Subcommands,
    add_calibration,
    add_command,
    add_db,
    add_engine,
    add_reading,
    add_tolerance,
    find_calibration,
    open_engine,
    open_model,
    open_vocabulary,
    positive,
    reading_options,
)
from service.commands.output import terminal
from service.commands.output.replay_summary import print_report

if TYPE_CHECKING:
    from gpu import Engine, Reply
    from service.commands.support.comparison import Comparison

_UNNAMED_TENANT = "(none)"


def register(commands: Subcommands) -> None:
    parser = add_command(commands, "replay", "run a log through a model, and report the work and memory it took")
    parser.add_argument("log", metavar="LOG", help="a request log")
    parser.add_argument("--model", required=True, help=MODEL_HELP)
    parser.add_argument(
        "--reuse", choices=REUSE_MODES, help="default: blend with --tolerance, --repair or --compare alone; else exact"
    )
    parser.add_argument(
        "--compare", action="store_true", help="beside an isolated prefix cache: what is saved, and how replies change"
    )
    parser.add_argument("--arrange", action="store_true", help="move private lines behind the published openings")
    quality = parser.add_mutually_exclusive_group()
    add_tolerance(quality)
    quality.add_argument(
        "--repair", type=float, metavar="SHARE", help="recompute a fixed share of what is moved instead"
    )
    add_calibration(parser)
    parser.add_argument("--limit", type=positive, metavar="N", help="only the first N requests")
    parser.add_argument("--max-tokens", type=positive, default=1, metavar="N", help="to generate for each (default: 1)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_engine(parser)
    add_db(parser)
    add_reading(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    sets_quality = options.tolerance is not None or options.repair is not None
    options.reuse = options.reuse or ("blend" if sets_quality or (options.compare and not options.arrange) else "exact")
    if sets_quality and options.reuse != "blend":
        raise DedupError(f"--tolerance and --repair are for blend, and do nothing with --reuse {options.reuse}")
    options.tolerance = DEFAULT_TOLERANCE if options.tolerance is None else options.tolerance
    require_tolerance(options.tolerance)
    summary = ReadSummary()
    requests = read_in_time_order(options, summary)
    with open_vocabulary(options) as vocabulary:
        blending = {"tolerance": options.tolerance, "repair": options.repair, "calibration": find_calibration(options)}
        model, comparison = open_model(options), None
        engine = open_engine(options, vocabulary, model, **blending)
        if options.reuse == "blend" and options.repair is None and not engine.is_calibrated:
            print(UNCALIBRATED, file=sys.stderr)
        if options.compare:
            from service.commands.support.comparison import Comparison

            comparison = Comparison(model, engine, open_engine(options, Vocabulary(), model))
        planner = Planner(vocabulary, engine.tokenizer) if options.arrange else None
        report = replay(engine, planner, comparison, requests, summary, options)
    if options.json:
        print(json.dumps(report, indent=1))
    else:
        print_report(report)
    terminal.report_encodings(report["encodings"])
    terminal.report_bad_records(report["skipped_count"], report["skipped"])


def read_in_time_order(options: argparse.Namespace, summary: ReadSummary) -> list[LoggedRequest]:
    """The first --limit requests of the log."""
    reading = reading_options(options)
    records = read_records([options.log], reading, summary)
    logged = [request for record in records for request in parse_record(record, reading, summary)]
    require_usable(len(logged), summary, reading)
    order = time_order(np.array([request.timestamp for request in logged], dtype=np.float64))
    return [logged[number] for number in order[: options.limit]]


def replay(
    engine: "Engine",
    planner: Planner | None,
    comparison: "Comparison | None",
    requests: Sequence[LoggedRequest],
    summary: ReadSummary,
    options: argparse.Namespace,
) -> dict[str, Any]:
    """Run the requests and return the report. They run one at a time, so that none delays another's first token.

    With a `planner`, they are arranged first.
    """
    replies: list[Reply] = []
    served: list[LoggedRequest] = []
    settings, arranged = {"reuse": options.reuse, "max_tokens": options.max_tokens}, 0
    with terminal.progress() as progress:
        for request in progress.track(requests, description=f"replaying ({options.reuse})"):
            tenant = tenant_of(request)
            sent = _arranged(planner, request) if planner else request
            try:
                replies.append(engine.generate(**sent.arguments(tenant), **settings))
            except DedupError as error:
                summary.reject(request.file, request.line, str(error), reading_options(options))
                continue
            served.append(sent)
            arranged += sent is not request
            if comparison:
                comparison.add(request, sent, tenant, replies[-1])
    skipped = [{"file": bad.file, "line": bad.line, "reason": bad.reason} for bad in summary.bad]
    if not replies:
        raise PromptError(f"no request could be served; line {skipped[0]['line']}: {skipped[0]['reason']}")
    stats, usages = engine.stats(), [asdict(reply.usage) for reply in replies]
    seconds = np.array([reply.first_token_seconds for reply in replies])
    return {
        "model": options.model,
        "reuse": options.reuse,
        "tolerance": options.tolerance if options.reuse == "blend" and options.repair is None else None,
        "requests": len(replies),
        "arranged_requests": arranged if planner else None,
        "tenants": len(set(map(tenant_of, served))),
        **{field: sum(usage[field] for usage in usages) for field in usages[0]},
        "built_tokens": stats.built_tokens,
        "first_token_seconds": {
            "mean": seconds.mean(),
            "p50": np.percentile(seconds, 50),
            "p95": np.percentile(seconds, 95),
            "total": seconds.sum(),
        },
        "kv_bytes": stats.peak_tokens * stats.bytes_per_token,
        "narrowing": {"fields": sorted(summary.narrowed_by), "missed_tokens": _missed_by_salts(served, options.model)},
        "notes": dict(sorted(summary.notes.items())),
        "skipped_count": summary.bad_count,
        "skipped": skipped,
        "encodings": summary.listed_encodings(),
        **({"comparison": comparison.report()} if comparison else {}),
    }


def tenant_of(request: LoggedRequest) -> str:
    return _UNNAMED_TENANT if request.is_conversation else request.tenant or _UNNAMED_TENANT


def _arranged(planner: Planner, request: LoggedRequest) -> LoggedRequest:
    """The request itself if nothing moves."""
    prompt: Any = request.prompt
    if isinstance(prompt, str) or not prompt or not isinstance(prompt[0], dict):
        return request
    arrangement = planner.arrange(prompt, tools=request.tools, tenant=tenant_of(request))
    return replace(request, prompt=arrangement.messages, tools=arrangement.tools) if arrangement.changed else request


def _missed_by_salts(requests: Sequence[LoggedRequest], model: str) -> int:
    """The tokens that would have hit in a tenant's own cache of unlimited size, had no salt narrowed it."""
    caches = {(tenant_of(request), request.salt) for request in requests}
    if len(caches) == len({tenant for tenant, _ in caches}):
        return 0
    encoder, blocks = Planner(Vocabulary(), model).encoder, set()
    for request in requests:
        tokens = encoder.encode(
            request.prompt, request.tools, _UNNAMED_TENANT, chat_template_kwargs=request.chat_template_kwargs
        )
        blocks |= {
            (tenant_of(request), key, request.salt) for key in prefix_keys(tokens, 0)[BLOCK - 1 :: BLOCK].tolist()
        }
    return (len(blocks) - len({block[:2] for block in blocks})) * BLOCK
