"""`dedup plan`: shows a prompt's cord, as sent and as arranged, and the chunks that are predicted to go with it."""

import argparse
import json
from collections.abc import Mapping
from functools import partial

from rich.console import Console

from dedup import Arrangement, Cord, Forecast, Planner
from dedup.corpus.report.formatting import counted
from dedup.planning.rendering import PromptArguments, prompt_of
from dedup.requests.chat import EngineName, Json
from service.commands.options import MODEL_HELP, Subcommands, add_command, add_db, add_encoding, open_vocabulary
from service.commands.output import terminal
from service.commands.support.prompt_file import add_engine, chat_in, for_engine, read_prompt


def register(commands: Subcommands) -> None:
    parser = add_command(commands, "plan", "show which parts of a prompt are shared")
    parser.add_argument("file", metavar="FILE", help="text, or the JSON body of a request; - is standard input")
    parser.add_argument("--tokenizer", required=True, metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--tenant", default="default", help="whose group and private chunks count too")
    parser.add_argument("--full", action="store_true", help="don't abridge long shared parts")
    parser.add_argument("--json", action="store_true", help="print the cord and the predictions as JSON")
    add_engine(parser)
    add_encoding(parser)
    add_db(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    given = read_prompt(options.file, options.encoding)
    with open_vocabulary(options) as vocabulary:
        planner = Planner(vocabulary, options.tokenizer, history_tokens=0)

        def plan(request: PromptArguments | Json, engine: EngineName) -> Cord:
            if isinstance(request, dict):
                request = prompt_of(chat_in(request, options.file, engine), planner.encoder.template)
            return planner.plan(**request._asdict(), tenant=options.tenant)

        cord, arrangement = for_engine(partial(plan, given), options.engine, options.file), Arrangement({})
        if isinstance(given, dict):
            arrangement = planner.arrange(given, tenant=options.tenant)
        arranged = plan(arrangement.body, options.engine or "embedded") if arrangement.changed else None
        forecast = planner.predict(cord, tenant=options.tenant)
        named = [s.chunk for each in (cord, arranged) if each for s in each.segments if s.chunk]
        named += [prediction.chunk for prediction in (*forecast.next, *forecast.together)]
        names = {chunk: vocabulary.get(chunk).name or chunk[:12] for chunk in named}
        unused_classifiers = planner.predictor.table(planner.catalog.listing()).foreign_classifiers
        is_empty = len(vocabulary) == 0
        published = planner.catalog.for_tenant(options.tenant)
    if options.json:
        written = cord.to_dict() | forecast.to_dict()
        if arranged:
            written["arranged"] = arrangement.report() | {"body": arrangement.body, "cord": arranged.to_dict()}
        print(json.dumps(written))
        return
    out = terminal.console()
    show = partial(_print_cord, out, planner, names, options.full)
    if arranged:
        out.rule("As sent")
        show(cord)
        out.rule("Arranged, for a tenant whose policy has arrange = true")
        show(arranged)
        before, after = (published.longest_prefix(each.tokens)[1] for each in (cord, arranged))
        tools = " and reorders the tools" * arrangement.reordered_tools
        out.print(
            f"Arranging moves {counted(arrangement.moved_lines, 'line')}{tools}. "
            f"The published prefix, which any engine can reuse exactly, goes from {before:,} to {after:,} tokens."
        )
    else:
        show(cord)
    if is_empty:
        out.print("The vocabulary is empty: publish text with `dedup vocab add`.")
    _print_forecast(out, forecast, names)
    if unused_classifiers:
        out.print("Predictions from text that were learned with another tokenizer are left out.", style="dim")


def _print_cord(out: Console, planner: Planner, names: Mapping[str, str], full: bool, cord: Cord) -> None:
    out.print(terminal.coloured_prompt(cord, names, planner.decode, full), soft_wrap=True, end="\n\n")
    rows = [
        (s.start, s.stop, s.stop - s.start, *((names[s.chunk], s.chunk[:12], s.offset) if s.chunk else ("(literal)",)))
        for s in cord.segments
    ]
    out.print(terminal.table((">start", ">stop", ">tokens", "chunk", "ID", ">offset"), rows))
    shared = sum(s.stop - s.start for s in cord.segments if s.chunk)
    out.print(f"\n{shared:,} of {len(cord.tokens):,} tokens are shared ({100 * shared // len(cord.tokens)}%).")


def _print_forecast(out: Console, forecast: Forecast, names: Mapping[str, str]) -> None:
    rows = [
        (when, f"{probability:.0%}", names[chunk], chunk[:12], source)
        for when, predictions in (("in the next request", forecast.next), ("with such a prompt", forecast.together))
        for chunk, probability, source in predictions
    ]
    if rows:
        out.print("", terminal.table(("predicted", ">probability", "chunk", "ID", "by"), rows))
    if forecast.kinds:
        kinds = ", ".join(f"{kind} {probability:.0%}" for kind, probability in forecast.kinds.items())
        out.print(f"\nText that comes with these chunks: {kinds}.")
