"""The estimate of each moved token's KL divergence, and the repairs that follow from it."""

import numpy as np
import pytest

from dedup.blend.repair import MovedSpan, estimate_kl, harm_of, within_tolerance, worst
from dedup.blend.repeats import first_sightings, repeat_mask
from dedup.blend.rules import TAIL
from dedup.blend.samples import sample_passes, staleness_of
from tests.support import ids

DOCUMENT, QUESTION = ids(1, 200), ids(2, 40)


def move(start, stop, *sampled):
    return MovedSpan(start, stop, False, sampled)


def test_repair_goes_to_the_tokens_that_are_both_stale_and_read():
    staleness, attention = np.full(400, 0.01), np.full(400, 0.001)
    staleness[[3, 5]], attention[[5, 7]] = 0.2, 0.01
    assert worst([move(100, 500)], harm_of(staleness, attention, 1), 3).tolist() == [105, 103, 107]


def test_the_estimate_grows_with_the_scale_and_with_the_square_of_what_is_left():
    moves, nothing = [move(0, 100)], np.empty(0)
    harm, doubled = (harm_of(np.full(100, 0.04), np.full(100, 0.0025), scale) for scale in (1, 2))
    assert estimate_kl(moves, harm, nothing) == pytest.approx(1)
    assert estimate_kl(moves, doubled, nothing) == pytest.approx(2)
    assert estimate_kl(moves, harm, np.arange(50)) == pytest.approx(0.25)


def test_the_fewest_tokens_that_meet_the_tolerance_are_repaired():
    harm, moves = np.random.default_rng(0).random(300) ** 4 / 100, [move(10, 110), move(200, 400)]
    chosen = within_tolerance(moves, harm, 0.02)
    assert sorted(worst(moves, harm, len(chosen))) == chosen.tolist()
    assert estimate_kl(moves, harm, chosen) <= 0.02 < estimate_kl(moves, harm, worst(moves, harm, len(chosen) - 1))
    assert not len(within_tolerance(moves, harm, 1))


def test_a_token_whose_harm_is_unknown_is_repaired():
    assert within_tolerance([move(0, 4)], np.array([0, np.nan, 0, 0]), 1).tolist() == [1]


@pytest.mark.parametrize("seed", range(20))
def test_every_stretch_is_sampled_from_end_to_end_in_passes_that_fit(seed):
    random, moves, at = np.random.default_rng(seed), [], 0
    for _ in range(6):
        start = at + random.choice([0, 3, 50])
        moves.append(move(start, at := start + random.choice([32, 33, 100, 5000]), range(start, at)))
    passes = list(sample_passes(moves))
    assert all(len(positions) <= TAIL and (np.diff(positions) > 0).all() for positions in passes)
    for each in moves:
        assert any({each.start, each.stop - 1} <= set(positions.tolist()) for positions in passes)


def test_the_start_of_an_own_passage_is_not_sampled_and_is_always_repaired():
    moves = [move(0, 10), MovedSpan(10, 106, True, [range(10, 106)])]
    [samples] = sample_passes(moves)
    assert samples.tolist() == [26, 41, 73, 105]
    harm = harm_of(staleness_of(moves, np.zeros(106), samples, np.zeros(4)), np.full(106, 0.001), 1)
    assert within_tolerance(moves, harm, 1).tolist() == list(range(10, 26))


def test_samples_replace_the_spread_within_their_own_stretch_alone():
    moves = [move(10, 14, range(10, 13)), move(20, 23, range(21, 23))]
    staleness = staleness_of(moves, np.full(7, 9.0), np.array([10, 12, 22]), np.array([4.0, 2.0, 1.0]))
    assert staleness.tolist() == [4, 3, 2, 9, 9, 1, 1]


def test_the_repeat_mask_agrees_with_a_plain_search():
    tokens = np.array([*DOCUMENT, *QUESTION, *DOCUMENT[50:150], *ids(3, 100)], dtype=np.int32)
    triples = [tuple(tokens[np.arange(end - 2, end + 1)]) for end in range(len(tokens))]
    expected = np.array([triples.index(triple) for triple in triples])
    assert (first_sightings(tokens) <= expected).all()
    assert (first_sightings(tokens) == expected).mean() > 0.93
    assert repeat_mask(tokens)[242:340].all()
