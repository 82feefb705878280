"""Prompts with known replies, and the vocabulary that an operator would have published for them."""

import json
import random
import subprocess
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.common import read_rows
from dedup import ShortChunkWarning, Vocabulary
from dedup.files import read_text

TURNS, SHORTEST, LONGEST, REPLY_TOKENS = 10, 64, 3600, 48
PASSAGES, PASSAGES_IN_A_PROMPT = 30, 5


class Case(NamedTuple):
    tenant: str
    prompt: list[int]
    reply: list[int]


def conversations(log: Path, tenants: slice, tokenizer: Any, db: Path) -> Iterator[Case]:
    """Each tenant's first turns that fit, without verbatim repeats. All that `dedup analyze` proposes is published."""
    out = db.parent / "analysis"
    for arguments in (
        ["analyze", log, "--out", out],
        ["vocab", "import", out / "candidates.jsonl", "--all", "--db", db],
    ):
        subprocess.run([sys.executable, "-m", "service", *map(str, arguments)], check=True, capture_output=True)
    rows = [row for row in read_rows(log) if row["response"] and (row.get("messages") or row["prompt"])]
    for tenant in sorted({row["tenant"] for row in rows})[tenants]:
        replies: dict[tuple[int, ...], list[int]] = {}
        for row in (row for row in rows if row["tenant"] == tenant):
            prompt = _chat(row["messages"], tokenizer) if row.get("messages") else tokenizer.encode(row["prompt"])
            if SHORTEST < len(prompt) < LONGEST and len(replies) < TURNS:
                replies.setdefault(tuple(prompt), tokenizer.encode(row["response"])[:REPLY_TOKENS])
        yield from (Case(tenant, list(prompt), reply) for prompt, reply in replies.items())


def questions(squad: Path, tenants: slice, tokenizer: Any, db: Path) -> Iterator[Case]:
    """Five published passages and a question on one of them, from a new tenant each time."""
    articles = json.loads(read_text(squad, 10**8))["data"]
    passages = [article["paragraphs"][0] for article in articles[:PASSAGES]]
    with Vocabulary(db) as vocabulary, warnings.catch_warnings(action="ignore", category=ShortChunkWarning):
        vocabulary.publish_many(passage["context"] for passage in passages)
    for number in range(tenants.start, tenants.stop):
        chance = random.Random(number)
        shown = chance.sample(passages, PASSAGES_IN_A_PROMPT)
        asked = chance.choice(chance.choice(shown)["qas"])
        parts = [*(passage["context"] for passage in shown), f"Answer briefly from the passages: {asked['question']}"]
        prompt = _chat([{"role": "user", "content": "\n\n".join(parts)}], tokenizer)
        yield Case(str(number), prompt, [*tokenizer.encode(asked["answers"][0]["text"]), tokenizer.eos_token_id])


def _chat(messages: list[dict[str, Any]], tokenizer: Any) -> list[int]:
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
