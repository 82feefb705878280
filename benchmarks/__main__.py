"""Runs the benchmarks one after another, each in a process of its own, and draws the manual's charts."""

import argparse
import subprocess
import sys
from pathlib import Path

from benchmarks.common import hardware

SELF_CONTAINED = (
    "first_token",
    "decoding",
    "one_copy",
    "reproducibility",
    "accelerator",
    "next_turn",
    "matching",
    "plan_route",
    "token_gap",
    "stress",
    "decode_step",
    "tiers",
    "gateway",
    "propagation",
    "failover",
    "arranging_quality",
)
CHARTED = ("traffic", "blend_quality")
ON_DATA = ("arranging", "nominations", "prediction", "residency", "routing", *CHARTED)
EVERYTHING = (*SELF_CONTAINED, *ON_DATA)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--data", type=Path, help=f"a folder with traffic/, agents/, templates/ and qa/, for {', '.join(ON_DATA)}"
    )
    parser.add_argument("--only", nargs="*", choices=EVERYTHING, help="with no names, it only draws")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="for results (default: %(default)s)")
    parser.add_argument("--charts", type=Path, default=Path("docs"), help="their folder (default: %(default)s)")
    options, failed = parser.parse_args(), []
    if options.data and not (options.data / "traffic").is_dir():
        parser.error(f"{options.data} has no folder traffic/")
    if not options.data and (named := [name for name in options.only or () if name in ON_DATA]):
        parser.error(f"{named[0]} needs --data")
    print(hardware())
    for name in EVERYTHING if options.only is None else options.only:
        print(f"\n## {name}", flush=True)
        arguments = [options.data] * (name in ON_DATA) + ["--out", options.out] * (name in CHARTED)
        if name == "gateway" and options.data:
            arguments += ["--data", options.data]
        if None in arguments:
            print("not measured: it needs --data")
        elif subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *arguments]).returncode:
            failed.append(name)
    from benchmarks.chart import draw  # It brings torch, which --help need not wait for.

    print("\ndrawn:", *draw(options.out, options.charts) or ["nothing"])
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
