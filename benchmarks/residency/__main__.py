"""Tokens that are not resident when a request asks for them."""

import argparse
from itertools import chain
from pathlib import Path

from benchmarks.residency.eviction import floods, mooncake
from benchmarks.residency.speculation import policies
from benchmarks.traffic.slices import LOGS

POLICIES = [
    "LRU",
    "eviction alone",
    "popularity",
    "pairs",
    "pairs from one tenant up",
    "pairs and profile",
    "clairvoyant",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with traffic/ and mooncake-conversation.jsonl.xz")
    parser.add_argument("--logs", nargs="*", choices=LOGS, default=LOGS)
    options = parser.parse_args()
    replays = (policies(options.data / "traffic" / f"{log}.jsonl.xz", POLICIES) for log in options.logs)
    for line in chain(floods(), mooncake(options.data / "mooncake-conversation.jsonl.xz"), *replays):
        print(line, flush=True)


if __name__ == "__main__":
    main()
