import json

import pytest

from dedup.corpus.reading import ReadSummary
from tests.dedup.reading.support import parse, read, says
from tests.support import data_path

LONG = "word" * 5000


def losses(*prompts):
    """Each prompt is a batch of its own, as if workers had read them."""
    merged = ReadSummary()
    for prompt in prompts:
        _, summary = parse({"prompt" if isinstance(prompt, str) else "messages": prompt})
        merged.merge(ReadSummary.from_dict(json.loads(json.dumps(summary.to_dict()))))
    return merged.losses()


@pytest.mark.parametrize("marker", ["...[TRUNCATED]", " <truncated>", "… [12 chars truncated]\n", "...truncated"])
def test_a_marker_at_the_end_is_a_cut(marker):
    cut = LONG[:700] + marker
    [(sentence, count)] = losses(cut, [says("system", cut), says("user", "Hi")], "Whole.").items()
    assert ("ends in a marker" in sentence, count) == (True, 2)


@pytest.mark.parametrize("cut", [LONG[:2048], LONG[:4095], LONG[:10_000], LONG[:500] + "..."], ids=len)
def test_a_round_length_that_nothing_exceeds_is_a_cut(cut):
    [(sentence, count)] = losses("Short", cut, cut[:-1] + "…", [says("system", cut), says("user", "Hi")]).items()
    assert (f"exactly {len(cut):,} characters" in sentence, count) == (True, 3)


WHOLE = {
    "a longer text": [LONG[:2048]] * 3 + [LONG[:2100]],
    "an odd length": [LONG[:2040]] * 3,
    "a finished sentence": [LONG[:2047] + "."] * 3,
    "one system prompt of a decimal length": [[says("system", LONG[:3000]), says("user", n)] for n in "abcd"],
    "too few": [LONG[:2048]] * 2,
    "a marker within": ["Output that ends in [TRUNCATED] is partial."],
    "a tool's marker": [[says("user", "Hi"), says("tool", LONG + "[truncated]")]],
    "a tool's limit": [[says("user", "Hi"), says("tool", LONG[:2048])]] * 3,
    "a marker beside a longer text": [[says("system", LONG), says("user", "ls: a b c [truncated]")]],
}


@pytest.mark.parametrize("case", WHOLE)
def test_whole_prompts_are_no_cut(case):
    assert losses(*WHOLE[case]) == {}


@pytest.mark.parametrize("name", ["coding-agent", "web-agent", "support-agent", "tool-calls"])
def test_real_traffic_raises_no_alarm(name):
    assert read(data_path(f"traffic/{name}.jsonl.xz"))[1].losses() == {}
