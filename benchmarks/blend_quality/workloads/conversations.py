"""Agents' whole conversations, scored on the replies that were recorded."""

from benchmarks.blend_quality.workloads.case import Case, Source, Workload
from benchmarks.common import mined_vocabulary, read_rows

SHORTEST, LONGEST, REPLY_TOKENS = 64, 4600, 32
TUNING_TENANTS = {"web-agent": 4, "coding-agent": 1}


def conversations(name: str, source: Source) -> Workload:
    """Each tenant's prompts that fit, without verbatim repeats, behind all that `dedup analyze` proposes."""
    log, tokenizer = source.data / "traffic" / f"{name}.jsonl.xz", source.tokenizer
    rows = [row for row in read_rows(log) if row["response"] and row["prompt"]]
    tenants, split = sorted({row["tenant"] for row in rows}), TUNING_TENANTS[name]
    cases = []
    for tenant in tenants[:split] if source.is_tuning else tenants[split:]:
        replies: dict[str, str] = {}
        for row in rows:
            if row["tenant"] == tenant:
                replies.setdefault(row["prompt"], row["response"])
        turns = [(tokenizer.encode(prompt), tokenizer.encode(reply)) for prompt, reply in replies.items()]
        cases += [
            Case(tenant, tenant, prompt, reply[:REPLY_TOKENS], turn=turn)
            for turn, (prompt, reply) in enumerate(turns)
            if SHORTEST < len(prompt) < LONGEST
        ]
    return Workload(cases, mined_vocabulary(log))
