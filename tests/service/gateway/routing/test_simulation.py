"""The benchmark's replicas, on cases small enough to count by hand."""

import numpy as np

from benchmarks.routing.comparison import compare
from benchmarks.routing.replicas import computed, least_computed
from benchmarks.routing.traces import Trace, from_tokens
from tests.service.gateway.routing.support import Chat, interleaved, words

PROMPT = words(0, 165)  # Ten blocks, and five tokens.


def trace(*requests):
    return Trace([from_tokens(tenant, 0, tokens, opening) for tenant, tokens, opening in requests])


def test_only_published_blocks_cross_salts():
    three = trace(("a", PROMPT, 64), ("b", PROMPT, 64), ("b", PROMPT, 64))
    assert three.working_set() == 10 + 10 + 4
    assert computed(three, [0, 0, 0], 1, 24) == 165 + 101 + 5
    assert computed(three, [0, 1, 0], 2, 48) == 165 + 165 + 101
    assert computed(three, [0, 1, 0], 2, 48, warmed=True) == 3 * 101


def test_the_oldest_prompt_loses_its_end_first():
    three = trace(("a", PROMPT, 0), ("a", words(1, 64), 0), ("a", PROMPT, 0))
    assert computed(three, [0, 0, 0], 1, 11) == 165 + 64 + (165 - 7 * 16)
    assert least_computed(three, 9) == 165 + 64 + (165 - 9 * 16)


def test_a_whole_hit_computes_its_last_block():
    assert computed(trace(*[("a", np.arange(32, dtype=np.int32), 0)] * 2), [0, 0], 1, 9) == 32 + 16


def test_the_router_matches_a_pooled_replica_on_plain_conversations():
    turns = [chat.next_turn() for chat in interleaved(0, 100, lambda n: Chat(f"t{n}", n))]
    requests = [from_tokens(tenant, 10 * n, tokens, 0) for n, (tenant, _, tokens, _) in enumerate(turns)]
    _, twice, quarter, *_ = compare(Trace(requests), 4, 1)
    assert "1.000x pooled" in twice
    assert "1.00x fewer" not in twice
    assert twice.partition(":")[2] != quarter.partition(":")[2]
