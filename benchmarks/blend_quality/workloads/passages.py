"""XQuAD: published passages in a fresh order, and a question on one of them."""

import json
import random
import re
import string
from collections import Counter

from benchmarks.blend_quality.workloads.case import PROMPTS, Case, Source, Workload, published
from dedup.files import read_text

TUNING_ARTICLES, SHOWN, ASKED = 16, 4, 2
CHARACTERS = range(420, 640)


def passages(source: Source) -> Workload:
    """Each question comes from a new tenant. One passage is taken from each article, and the splits share none."""
    articles = json.loads(read_text(source.data / "qa" / "xquad.en.json.xz", 10**8))["data"]
    articles = articles[:TUNING_ARTICLES] if source.is_tuning else articles[TUNING_ARTICLES:]
    fitting = ([each for each in article["paragraphs"] if len(each["context"]) in CHARACTERS] for article in articles)
    pool = [paragraphs[0] for paragraphs in fitting if paragraphs]
    cases, chance = [], random.Random(0)
    for group in range(PROMPTS // ASKED):
        shown = chance.sample(pool, SHOWN)
        context = "\n\n".join(passage["context"] for passage in shown)
        for passage in chance.sample(shown, ASKED):
            asked = chance.choice(passage["qas"])
            prompt = source.chat(
                f"{context}\n\nAnswer with the shortest phrase from the text above.\nQuestion: {asked['question']}",
                'The answer is "',
            )
            cases.append(Case(str(len(cases)), str(group), prompt, answer=asked["answers"][0]["text"]))
    return Workload(cases, published(passage["context"] for passage in pool), "F1", word_f1, ['"', "\n"])


def word_f1(reply: str, answer: str) -> float:
    """SQuAD's measure."""
    given, right = _words(reply), _words(answer)
    common = (given & right).total()
    return 2 * common / (given.total() + right.total()) if common else 0.0


def _words(text: str) -> Counter[str]:
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return Counter(re.sub(r"\b(a|an|the)\b", " ", bare).split())
