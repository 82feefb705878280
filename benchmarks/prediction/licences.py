"""The language from the licence chunk, and the licence chunk from the code, for packages that were not learned from."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from benchmarks.prediction.folds import Fold, Row, folds
from benchmarks.prediction.sources import LEGAL, source_rows
from dedup import Cord, Planner, Segment
from dedup.prediction.kinds import kind_of

FOLDS = 4
_FAMILIES = {
    "GNU": r"General\W+Public|Free\W+Software",
    "Apache": r"Apache|AS IS\" BASIS",
    "MIT": r"hereby\W+granted|THE SOFTWARE IS",
    "BSD": r"Redistribution|CONTRIBUTORS",
}
_COMMENT = re.compile(
    r'/\*.*?(\*/|\Z)|""".*?("""|\Z)|^[ \t]*(//|#(?!\s*(include|define|if|else|endif)))[^\n]*', re.S | re.M
)

Scores = defaultdict[tuple[str, str], list[bool]]


def report(tokenizer: str) -> Iterator[str]:
    rows, scores = source_rows(), Scores(list)
    packages: set[str] = set()
    for fold in folds(rows, tokenizer, FOLDS):
        packages |= score(fold, tokenizer, scores)
    languages = Counter(row["language"] for row in rows).most_common()
    yield f"{len(rows):,} files of {len({row['tenant'] for row in rows})} packages, in {FOLDS} folds: {dict(languages)}"
    agreeing = sum(kind_of(row["prompt"]) == row["language"] for row in rows)
    yield f"the kind that a text is given for learning agrees with its file's extension for {agreeing / len(rows):.1%}"
    yield f"held-out files that hold a licence chunk come from {len(packages)} packages"
    for (task, predictor), hits in scores.items():
        yield f"{task}, {predictor}: {sum(hits) / len(hits):.1%} of {len(hits)}"


def score(fold: Fold, tokenizer: str, scores: Scores) -> set[str]:
    planner = Planner(fold.vocabulary, tokenizer, history_tokens=0)
    families = {chunk.id: _family(chunk.text) for chunk in fold.vocabulary.chunks() if LEGAL.search(chunk.text)}

    def licensed(rows: list[Row]) -> list[tuple[Row, Cord, Segment]]:
        found = []
        for row in rows:
            cord = planner.plan(row["prompt"], tenant="any")
            if notices := [segment for segment in cord.segments if segment.chunk in families]:
                found.append((row, cord, max(notices, key=lambda segment: segment.stop - segment.start)))
        return found

    training, held_out = licensed(fold.training), licensed(fold.held_out)
    if not training:
        return set()
    language = Counter(row["language"] for row, _, _ in training).most_common(1)[0][0]
    chunk = Counter(notice.chunk for _, _, notice in training).most_common(1)[0][0]
    family = Counter(families[notice.chunk] for _, _, notice in training).most_common(1)[0][0]
    for row, cord, notice in held_out:
        alone = planner.plan(cord.tokens[notice.start : notice.stop], tenant="any")
        kinds = planner.predict(alone, tenant="any").kinds
        scores["language from the chunk", "majority"].append(language == row["language"])
        scores["language from the chunk", "predicted"].append(next(iter(kinds), language) == row["language"])
        scores["chunk", "majority"].append(chunk == notice.chunk)
        scores["licence family", "majority"].append(family == families[notice.chunk])
        rest = planner.decode([t for s in cord.segments if not s.chunk for t in cord.tokens[s.start : s.stop].tolist()])
        for given, text in (("the literal text", rest), ("code without comments", _COMMENT.sub("", row["prompt"]))):
            forecast = planner.predict(planner.plan(text or " ", tenant="any"), tenant="any", limit=256, least=0)
            guess, by_family = None, Counter[str]()
            for predicted in forecast.together:
                if predicted.chunk in families:
                    guess = guess or predicted.chunk
                    by_family[families[predicted.chunk]] += predicted.probability
            scores["chunk", f"from {given}"].append((guess or chunk) == notice.chunk)
            best = max(by_family, key=by_family.__getitem__, default=family)
            scores["licence family", f"from {given}"].append(best == families[notice.chunk])
    return {row["tenant"] for row, _, _ in held_out}


def _family(text: str) -> str:
    return next((family for family, pattern in _FAMILIES.items() if re.search(pattern, text)), "other")
