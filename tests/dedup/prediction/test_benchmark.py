"""The benchmark in miniature. Its counts are checked, and never its times."""

from collections import defaultdict

from benchmarks.prediction import latency, traffic
from benchmarks.prediction.folds import Fold
from dedup import Planner
from tests.dedup.prediction.support import taught
from tests.dedup.prediction.support import traffic as made_up
from tests.support import numerals


def test_pairs_find_the_planted_follower_and_popularity_does_not():
    rows = [{"tenant": tenant, "prompt": tokens.tolist()} for tenant, tokens in made_up(16)]
    vocabulary, scores = taught(), defaultdict(traffic.Score)
    traffic.score(Fold(vocabulary, rows[:24], rows[24:]), Planner(vocabulary, numerals(), history_tokens=0), scores)
    pairs, popularity = (scores[f"next request, {name}"] for name in ("pairs", "popularity"))
    assert (pairs.requests, pairs.first_hits) == (4, 4)
    assert popularity.first_hits <= 2
    assert (scores["hidden chunk, pairs"].requests, scores["hidden chunk, pairs"].first_hits) == (12, 8)


def test_each_prompt_is_timed_beside_its_plan():
    assert sum("(1.00x), predict" in line for line in latency.report(chunk_count=40, rounds=1)) == 3
