"""`dedup calibrate`: fits the scale from blend's estimate to a model's measured KL divergence, and stores it."""

import argparse
import json
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from corpora import calibration as shipped
from dedup import DedupError, PromptError, Vocabulary
from dedup.blend.calibration import CAUTIOUS_SCALE, Measurement, find_scale, fit_scale, read_calibrations, store_scale
from dedup.blend.rules import DEFAULT_TOLERANCE, require_tolerance
from dedup.corpus.reading import LoggedRequest, ReadSummary
from service.commands.options import (
    DEFAULT_DB,
    MODEL_HELP,
    Subcommands,
    add_command,
    add_db,
    add_engine,
    add_reading,
    add_tolerance,
    calibration_beside,
    open_model,
    open_vocabulary,
    positive,
    reading_options,
)
from service.commands.output import terminal
from service.commands.replay import read_in_time_order, tenant_of

if TYPE_CHECKING:
    from gpu.engine.calibrating import CalibratingEngine, Measured

DEFAULT_LIMIT, HELD_OUT_EVERY = 120, 3
_ENOUGH_REQUESTS = 20
_FIRST_SCALE = 0.25  # Only where the fit starts: low enough that the first request is left with an error to measure.


class _Case(NamedTuple):
    kind: str
    arguments: dict[str, Any]
    logged: LoggedRequest | None = None


def register(commands: Subcommands) -> None:
    parser = add_command(commands, "calibrate", "measure blend's error on a model, so that its tolerance holds")
    parser.add_argument("log", nargs="?", metavar="LOG", help="a request log (default: prompts that ship with dedup)")
    parser.add_argument("--model", required=True, help=MODEL_HELP)
    add_tolerance(parser)
    summary = f"the requests to run, of which about a third are held out (default: {DEFAULT_LIMIT})"
    parser.add_argument("--limit", type=positive, default=DEFAULT_LIMIT, metavar="N", help=summary)
    parser.add_argument("--out", metavar="FILE", help=f"where to store it (default: {calibration_beside(DEFAULT_DB)})")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_engine(parser)
    add_db(parser)
    add_reading(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    tolerance = DEFAULT_TOLERANCE if options.tolerance is None else options.tolerance
    require_tolerance(tolerance)
    out, summary = Path(options.out or calibration_beside(options.db or DEFAULT_DB)), ReadSummary()
    if out.exists():
        read_calibrations(out)  # Now, and not after the measuring.
    elif not out.parent.is_dir():
        raise DedupError(f"can't write {out}: its folder does not exist")
    logged = read_in_time_order(options, summary) if options.log else []
    with ExitStack() as stack:
        vocabulary = stack.enter_context(open_vocabulary(options) if logged else Vocabulary())
        if not logged:
            vocabulary.publish_many(shipped.published_texts())
        model = open_model(options)  # First, since it sets the environment that torch reads as it loads.
        from gpu.engine.calibrating import CalibratingEngine

        settings = {"kv_tokens": options.kv_tokens, "reproducible": options.reproducible}
        engine = stack.enter_context(CalibratingEngine(model, vocabulary, **settings))

        def skip(request: LoggedRequest, error: DedupError) -> None:
            summary.reject(request.file, request.line, str(error), reading_options(options))

        cases = [_Case("log", each.arguments(tenant_of(each)), each) for each in logged]
        report = calibrate(engine, cases or list(islice(_shipped_cases(engine), options.limit)), tolerance, skip)
    report = {"model": options.model, "prompts": "log" if logged else "shipped", **report}
    more = "give a longer log" if 0 < len(logged) < options.limit else "raise --limit"
    _warn_if_rash(report, find_scale(engine.fingerprint, out if out.exists() else None), more, out)
    store_scale(out, engine.fingerprint, **report)
    if options.json:
        print(json.dumps(report | {"fingerprint": engine.fingerprint, "file": str(out)}, indent=1))
    else:
        _print_report(report, more, out)
    terminal.report_encodings(summary.listed_encodings())
    terminal.report_bad_records(summary.bad_count, [bad._asdict() for bad in summary.bad])


def calibrate(
    engine: "CalibratingEngine",
    cases: Sequence[_Case],
    tolerance: float,
    skip: Callable[[LoggedRequest, DedupError], None],
) -> dict[str, Any]:
    """Each request is blended at the scale fitted so far, so the fit is best where the tolerance will put requests."""
    fitting, held_out = _split(cases)
    measurements: list[Measurement] = []

    def measure(stage: str, chosen: Sequence[_Case]) -> Iterator[tuple[str, "Measured"]]:
        with terminal.progress() as progress:
            for case in progress.track(chosen, description=stage):
                unscaled_tolerance = tolerance / (fit_scale(measurements) or _FIRST_SCALE)
                try:
                    yield case.kind, engine.measure(**case.arguments, unscaled_tolerance=unscaled_tolerance)
                except DedupError as error:
                    if case.logged is None:
                        raise PromptError(
                            f"this model can't take the shipped prompts, so give a log: {error}"
                        ) from None
                    skip(case.logged, error)

    for kind, measured in measure("fitting", fitting):
        if measured.unscaled_kl:
            measurements.append(Measurement(kind, measured.unscaled_kl, measured.measured_kl))
    if (scale := fit_scale(measurements)) is None:
        raise DedupError(
            f"blend moved nothing in the {len(fitting):,} requests to fit on, so there is no error to measure: "
            "publish the text that they share, or raise --limit"
        )
    by_kind: dict[str, list[Measured]] = {}
    for kind, measured in measure("checking", held_out):
        by_kind.setdefault(kind, []).append(measured)
    checked = {kind: _figures(results, scale, tolerance) for kind, results in sorted(by_kind.items())}
    return {"scale": scale, "tolerance": tolerance, "fitted_requests": len(measurements), "held_out": checked}


def _warn_if_rash(report: dict[str, Any], replaced: float | None, more: str, out: Path) -> None:
    """A few requests carry most of the error, so a small sample tends to miss them, and fits too low a scale."""
    if (count := report["fitted_requests"]) < _ENOUGH_REQUESTS:
        message = f"a scale fitted on {count} requests is often several times too low: {more}."
        if report["scale"] < (replaced or CAUTIOUS_SCALE):
            message += (
                f" Blend will repair less than at {replaced or CAUTIOUS_SCALE:.3g}, until you refit or delete {out}."
            )
        warnings.warn(message, stacklevel=1)


def _shipped_cases(engine: "CalibratingEngine") -> Iterator[_Case]:
    tokenizer = engine.tokenizer
    for number, (kind, message, reply_start) in enumerate(shipped.prompts()):
        text = f"{message}\n"
        if tokenizer.chat_template:
            messages = [{"role": "user", "content": message}]
            text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        yield _Case(kind, {"prompt": text + reply_start, "tenant": str(number), "stop": [".", "\n"], "keep": False})


def _split(cases: Sequence[_Case]) -> tuple[list[_Case], list[_Case]]:
    """Whole tenants are held out, since one tenant's requests are alike. With too few, the last requests are."""
    tenants = list(dict.fromkeys(case.arguments["tenant"] for case in cases))
    if len(tenants) < HELD_OUT_EVERY:
        cut = len(cases) - len(cases) // HELD_OUT_EVERY
        return list(cases[:cut]), list(cases[cut:])
    held = set(tenants[HELD_OUT_EVERY - 1 :: HELD_OUT_EVERY])
    fitting, held_out = ([c for c in cases if (c.arguments["tenant"] in held) == is_held] for is_held in (False, True))
    return fitting, held_out


def _figures(results: Sequence["Measured"], scale: float, tolerance: float) -> dict[str, float]:
    """The divergences are of the requests that were blended. The others would only dilute them."""
    blended = [result for result in results if result.usage.moved_tokens]
    measured = np.array([result.measured_kl for result in blended])
    return {
        "requests": len(results),
        "blended_requests": len(blended),
        "estimated_kl": scale * sum(result.unscaled_kl for result in blended) / max(len(blended), 1),
        "measured_kl": float(measured.sum()) / max(len(blended), 1),
        "past_three_times": int(np.count_nonzero(measured > 3 * tolerance)),
        "prompt_tokens": sum(result.usage.prompt_tokens for result in results),
        "computed_tokens": sum(result.usage.computed_tokens for result in results),
    }


def _print_report(report: dict[str, Any], more: str, out: Path) -> None:
    console, tolerance, held_out = terminal.console(), report["tolerance"], report["held_out"]
    console.print(f"Scale {report['scale']:.3g}, fitted on {report['fitted_requests']:,} blended requests.")
    headings = "held out", ">requests", ">blended", ">estimated KL", ">measured KL"
    columns = *headings, f">KL over {3 * tolerance:g}", ">of prompt computed"
    rows = [
        (
            *(kind, row["requests"], row["blended_requests"], f"{row['estimated_kl']:.4f}"),
            *(
                f"{row['measured_kl']:.4f}",
                row["past_three_times"],
                f"{row['computed_tokens'] / row['prompt_tokens']:.0%}",
            ),
        )
        for kind, row in held_out.items()
    ]
    if rows:
        console.print(terminal.table(columns, rows))
    if not any(row["blended_requests"] for row in held_out.values()):
        console.print(f"No held-out request was blended, so the scale is unchecked: {more}.")
    elif any(row["measured_kl"] > tolerance for row in held_out.values()):
        console.print(f"Held-out requests measured past the tolerance of {tolerance:g}: {more}, or use exact.")
    console.print(terminal.visible(f"Stored in {out}. A server reads it when it starts."))
