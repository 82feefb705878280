"""Replays six versions of each agent as successive days, from an empty vocabulary and from two that are fixed."""

import argparse
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.common import MODEL
from benchmarks.nominations.cost import cost
from benchmarks.nominations.replay import REFERENCE, Deployment, analyse
from benchmarks.nominations.traffic import as_sent_by, days, new_users

LEARNED_FROM = 6  # Users of each version, in the logs that the fixed vocabularies come from.
FUTURE, FROZEN = "knows the future", "frozen on the first day"
VOUCHED, AT_ONCE, NIGHTLY = "with a reference tenant", "approved at once", "approved each night"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with agents/ and templates/qwen3.jinja")
    parser.add_argument("--users", type=int, default=30, help="new ones of each agent a day (default: %(default)s)")
    options = parser.parse_args()
    template, history = options.data / "templates/qwen3.jinja", days(options.data)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, chat_template=template.read_text(), model_max_length=10**9)
    with tempfile.TemporaryDirectory() as name:
        files = {label: Path(name, f"{label}.db") for label in (FUTURE, FROZEN, VOUCHED, AT_ONCE, NIGHTLY)}
        for number, day in enumerate(history):
            fixed = [files[FUTURE], *[files[FROZEN]] * (number == 0)]
            analyse(list(new_users(day, f"log{number}", LEARNED_FROM)), template, Path(name, str(number)), *fixed)
        sites = {label: Deployment(db, tokenizer, label not in (FUTURE, FROZEN)) for label, db in files.items()}
        for number, day in enumerate(history):
            for capture in day:
                sites[VOUCHED].serve(as_sent_by(capture, REFERENCE, is_plain=True))
            for row in new_users(day, f"day{number}", options.users):
                for site in sites.values():
                    site.serve(row)
                sites[AT_ONCE].approve_all()
            sites[NIGHTLY].approve_all()
        best, agents = sites[FUTURE].counts, [capture["agent"] for capture in history[0]]
        print(f"{'vocabulary':24}{'cached':>8}{'of the best':>13}{'openings':>10}{'waiting':>9}  worst agent")
        for label, site in sites.items():
            counts, worst = site.counts, min(agents, key=lambda agent: site.counts[agent] / best[agent])
            print(
                f"{label:24}{counts['cached'] / counts['tokens']:8.1%}{counts['cached'] / best['cached']:13.1%}"
                f"{len(site.vocabulary):10}{len(site.waiting()):9}  {worst}, {counts[worst] / best[worst]:.0%}"
            )
        for nominee in sites[VOUCHED].waiting():
            print(f"waiting: {nominee.name}, which may hold {[part.kind for part in nominee.sensitive]}")
        print(*cost(history[-1], files[VOUCHED], tokenizer, options.users), sep="\n")


if __name__ == "__main__":
    main()
