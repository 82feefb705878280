"""The router's time, and the tokens that simulated replicas compute behind it."""

import argparse
from pathlib import Path

from benchmarks.common import hardware
from benchmarks.routing import overhead
from benchmarks.routing.comparison import compare
from benchmarks.routing.traces import from_log, from_mooncake
from benchmarks.traffic.slices import LOGS

MOONCAKE = "mooncake-conversation.jsonl.xz"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.routing", description=__doc__)
    parser.add_argument("data", type=Path, help=f"a folder with traffic/ and {MOONCAKE}")
    parser.add_argument("--secrets", type=int, default=50, help="how many to try on each log (default: %(default)s)")
    parser.add_argument("--out", type=Path, help="a folder for a copy of the figures")
    options, lines = parser.parse_args(), []
    logs = {name: options.data / "traffic" / f"{name}.jsonl.xz" for name in LOGS}
    if missing := [log for log in logs.values() if not log.exists()]:
        parser.error(f"{missing[0]} does not exist")
    if options.secrets < 1:
        parser.error("--secrets must be at least 1")

    def show(*new: str) -> None:
        lines.extend(new)
        print(*new, sep="\n", flush=True)

    show(hardware(), *overhead.timings(), overhead.memory())
    for name, log in logs.items():
        show(name, *compare(from_log(log), 4, options.secrets))
    if (options.data / MOONCAKE).exists():
        show("mooncake", *compare(from_mooncake(options.data / MOONCAKE), 64, min(options.secrets, 3)))
    else:
        show(f"mooncake: not measured, since {MOONCAKE} is absent")
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
        (options.out / "routing.txt").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
