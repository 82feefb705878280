"""Predictions on this machine's source files and on logs of traffic, and the time that they add to a plan."""

import argparse
from pathlib import Path

from benchmarks.common import MODEL, hardware
from benchmarks.prediction import latency, licences, traffic

PARTS = ("latency", "licences", "traffic")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.prediction", description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="a folder with traffic/")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--tokenizer", default=MODEL)
    options = parser.parse_args()
    logs = sorted((options.data / "traffic").glob("*.jsonl*")) if options.data else []
    if options.data and not logs:
        parser.error(f"{options.data} has no logs in traffic/")
    print(hardware())
    if "latency" in options.only:
        print("", *latency.report(), sep="\n", flush=True)
    if "licences" in options.only:
        print("", *licences.report(options.tokenizer), sep="\n", flush=True)
    if "traffic" in options.only:
        for log in logs:
            print("", *traffic.report(log, options.tokenizer), sep="\n", flush=True)
        if not logs:
            print("\ntraffic is not measured: it needs the data folder")


if __name__ == "__main__":
    main()
