"""The arguments that several subcommands take, and the vocabulary, model and engine that they name."""

import argparse
import os
import sys
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from dedup import DedupError, Vocabulary, VocabularyError
from dedup.blend.calibration import read_calibrations
from dedup.blend.rules import DEFAULT_TOLERANCE
from dedup.corpus.reading import ReadOptions
from dedup.files import encoding_name
from dedup.requests.narrowing import NARROWING_FIELDS

if TYPE_CHECKING:
    from gpu import Engine

Subcommands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"  # noqa: SLF001 - It has no public name.

MODEL_HELP = "a Hugging Face name, NAME@REVISION, or a folder"
POOL_HELP = "the pool's size (default: what fits on a GPU, else 32768)"
UNCALIBRATED = "This model has no calibration, so blend is cautious and saves little: `dedup calibrate` makes one"
DEFAULT_DB = "dedup.db"
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_command(commands: Subcommands, name: str, summary: str) -> argparse.ArgumentParser:
    return commands.add_parser(name, help=summary, description=summary[0].upper() + summary[1:] + ".")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def add_db(parser: argparse.ArgumentParser, *, follows_server: bool = True) -> None:
    """Add --db. With `follows_server` it defaults to the server's setting, so that changes reach the server's file."""
    parser.add_argument("--db", metavar="FILE", help=f"the vocabulary (default: DEDUP_DB, or {DEFAULT_DB})")
    parser.set_defaults(follows_server=follows_server)


def add_action(
    actions: Subcommands, name: str, summary: str, run: Callable[[argparse.Namespace], None]
) -> argparse.ArgumentParser:
    """An action of a command that has --db, which may then stand before the action or after it."""
    parser = add_command(actions, name, summary)
    parser.add_argument("--db", metavar="FILE", default=argparse.SUPPRESS, help="the vocabulary")
    parser.set_defaults(run=run)
    return parser


def open_vocabulary(options: argparse.Namespace, create: bool = False) -> Vocabulary:
    """Open --db. Without `create`, a missing default gives an empty vocabulary, and a missing --db is an error."""
    path = Path(options.db or DEFAULT_DB)
    if create or path.exists():
        return Vocabulary(path)
    if options.db:
        raise VocabularyError(f"the vocabulary {path} does not exist: `dedup vocab add` creates it")
    return Vocabulary()


def blocks_beside(db: str | Path) -> Path:
    """Where `dedup vocab build` writes by default, and where a server then looks."""
    return Path(f"{db}.blocks")


def calibration_beside(db: str | Path) -> Path:
    """Where `dedup calibrate` writes by default, and where the commands that blend then look."""
    return Path(f"{db}.calibration.json")


def find_calibration(options: argparse.Namespace) -> Path | None:
    """The operator's file, if any. It is checked here, so that a bad one is refused before the model is loaded."""
    path = (
        Path(options.calibration).expanduser() if options.calibration else calibration_beside(options.db or DEFAULT_DB)
    )
    if not options.calibration and not path.exists():
        return None
    read_calibrations(path)
    return path


def add_calibration(parser: argparse.ArgumentParser) -> None:
    summary = "a file from `dedup calibrate` (default: the one beside the vocabulary, if any)"
    parser.add_argument("--calibration", metavar="FILE", help=summary)


def add_reading(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading logs")
    for what in ("tenant", "time", "prompt", "model"):
        group.add_argument(f"--{what}-field", metavar="FIELD", help=f"where the {what} is (default: detected)")
    group.add_argument("--date-order", choices=("dmy", "mdy"), help="for dates such as 01/02/2024")
    group.add_argument("--strict", action="store_true", help="stop at the first bad record")
    group.add_argument(
        "--narrow-by",
        type=_narrowing_fields,
        default=NARROWING_FIELDS,
        metavar="FIELDS",
        help=f"as the server's policy narrow_by, or none (default: {','.join(NARROWING_FIELDS)})",
    )
    add_encoding(group)


def _narrowing_fields(text: str) -> tuple[str, ...]:
    named = () if text == "none" else tuple(dict.fromkeys(text.replace(",", " ").split()))
    if unknown := [name for name in named if name not in NARROWING_FIELDS]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(NARROWING_FIELDS)}")
    return named


def add_encoding(parser: argparse._ActionsContainer) -> None:
    summary = "of the files read, such as cp1251 or shift_jis (default: detected)"
    parser.add_argument("--encoding", type=_encoding, metavar="NAME", help=summary)


def _encoding(name: str) -> str:
    try:
        return encoding_name(name)
    except DedupError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def reading_options(options: argparse.Namespace) -> ReadOptions:
    return ReadOptions(**{field.name: getattr(options, field.name) for field in fields(ReadOptions)})


def add_engine(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--kv-tokens", type=positive, metavar="N", help=POOL_HELP)
    parser.add_argument("--device", help="such as cpu or cuda:0 (default: CUDA if there is one)")
    parser.add_argument("--dtype", help="float32, bfloat16 or float16 (default: bfloat16 on CUDA, else float32)")
    add_reproducible(parser, default=True)


def add_reproducible(parser: argparse.ArgumentParser, default: bool | None) -> None:
    summary = "the same bits cold or warm, alone or in any batch (default: on)"
    parser.add_argument("--reproducible", action=argparse.BooleanOptionalAction, default=default, help=summary)


def add_tolerance(parser: argparse._ActionsContainer) -> None:
    summary = f"the KL divergence from a full prefill that blend aims to stay within (default: {DEFAULT_TOLERANCE})"
    parser.add_argument("--tolerance", type=float, metavar="KL", help=summary)


def open_model(options: argparse.Namespace) -> Any:
    # torch's threads spin while they wait, which is ruinous once another process takes one of their cores.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    from transformers.utils import logging

    from gpu.model.loading import load_model

    if Path(options.model).is_dir() or not sys.stderr.isatty():  # A download that someone watches keeps its bar.
        logging.disable_progress_bar()
    return load_model(options.model, options.device, options.dtype, options.reproducible)


def open_engine(options: argparse.Namespace, vocabulary: Vocabulary, model: Any = None, **settings: Any) -> "Engine":
    model = open_model(options) if model is None else model
    from gpu import Engine

    return Engine(model, vocabulary, kv_tokens=options.kv_tokens, reproducible=options.reproducible, **settings)
