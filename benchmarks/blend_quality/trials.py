"""Runs a workload under a full prefill and under each rule, and scores the difference."""

from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.blend_quality.builds import BuildCost
from benchmarks.blend_quality.reference import Reference, ReferenceCache
from benchmarks.blend_quality.rules import policy_of
from benchmarks.blend_quality.workloads.case import Case, Workload
from benchmarks.open_engine import OpenEngine
from dedup.tokens import common_prefix
from gpu import Tiers
from gpu.divergence import Divergence, reply_logprobs

KV_TOKENS, REPLY_TOKENS = 40_000, 10
_FULL = "full prefill"  # The tenant that computes the references.


class Trials:
    """One engine serves all rules, so chunks are built once. With a `cache`, builds and references outlast the run."""

    def __init__(self, model: Any, workload: Workload, cache: Path | None = None, **settings: Any) -> None:
        self._model, self._workload = model, workload
        # A folder for each workload, since an engine deletes the blocks of chunks that its vocabulary lacks.
        tiers = cache and Tiers(disk=cache / "blocks" / Path(model.name_or_path).name / workload.name)
        settings = {"kv_tokens": KV_TOKENS, "tolerance": 1, "tiers": tiers} | settings
        self.engine = OpenEngine(model, workload.vocabulary, **settings)
        self.engine.always_load_from_tiers()
        folder = cache and cache / f"references-{self.engine.core.fingerprint[:16]}-{model.dtype}"
        self._cache = ReferenceCache(folder, workload, REPLY_TOKENS)

    def run(self, rule: str, setting: float) -> dict[str, Any]:
        """Plain data, with a row for each case. `setting` is our tolerance, or a baseline's share."""
        cases, policy, rows = self._workload.cases, policy_of(self._model, rule, setting), []
        last_cases = {case.tenant: case for case in cases}
        builds = BuildCost(self.engine.core.context.builder.recipe)
        self.engine.core.use_repair_policy(policy)
        for case, reference in zip(cases, self.references, strict=True):
            rows.append(self._row(case, reference, setting if policy.keeps_tolerance else None, builds))
            if case is last_cases[case.tenant]:
                self.engine.forget(case.tenant)
        counts = {"built": builds.tokens, "isolated": _isolated_tokens(cases)}
        return {"rule": rule, "setting": setting, "task": self._workload.task, **counts, "rows": rows}

    @cached_property
    def references(self) -> list[Reference]:
        """Exact reuse gives the bits of a full prefill, so all cases may share one cache."""
        references = []
        for case in self._workload.cases:
            if (reference := self._cache.get(case)) is None:
                state = self.engine.prefill(case.prompt, tenant=_FULL)
                reply, text = (list(case.recorded), "") if case.recorded else self._greedy(case, _FULL)
                self._cache.put(case, reference := Reference(reply, reply_logprobs(self._model, state, reply), text))
            references.append(reference)
        self.engine.forget(_FULL)
        return references

    def _row(self, case: Case, reference: Reference, tolerance: float | None, builds: BuildCost) -> dict[str, Any]:
        options: dict[str, Any] = {"reuse": "blend", "tolerance": tolerance}
        if case.earlier:
            self.engine.prefill(list(case.earlier), tenant=case.tenant)
        state, layout = self.engine.prefill_with_layout(case.prompt, case.tenant, **options)
        builds.add(layout.builds)
        divergence = Divergence(0.0, 1.0)
        if state.usage.moved_tokens:
            divergence = Divergence.between(reference.logprobs, reply_logprobs(self._model, state, reference.reply))
        row = {
            "group": case.group,
            "turn": case.turn,
            "computed": state.usage.computed_tokens,
            "moved": layout.moved,
            "literal": len(case.prompt) - layout.inherited - layout.moved,
            "kl": divergence.kl,
            "estimated_kl": state.estimated_kl,
            "agreement": divergence.agreement,
        }
        if self._workload.task:
            is_same = divergence.agreement == 1  # Then greedy decoding would give the reference's reply.
            text = reference.text if is_same else self._greedy(case, case.tenant, **options)[1]
            answer, score = case.answer or reference.text, self._workload.score
            row |= {"score": score(text, answer), "full_score": score(reference.text, answer)}
        return row

    def _greedy(self, case: Case, tenant: str, **options: Any) -> tuple[list[int], str]:
        options |= {"max_tokens": REPLY_TOKENS, "stop": self._workload.stop, "keep": False}
        reply = self.engine.generate(case.prompt, tenant=tenant, **options)
        return reply.tokens, reply.text


def equal_share(ours: dict[str, Any]) -> float:
    """The fixed share at which a baseline computes as much as our repairs and probes did."""
    rows = ours["rows"]
    return min(sum(row["computed"] - row["literal"] for row in rows) / max(sum(row["moved"] for row in rows), 1), 1.0)


def _isolated_tokens(cases: list[Case]) -> int:
    total, earlier = 0, defaultdict(list)
    for case in cases:
        tokens = np.array(case.prompt, dtype=np.int32)
        earlier[case.tenant].append(np.array(case.earlier, dtype=np.int32))
        total += len(tokens) - max(common_prefix(tokens[:-1], other) for other in earlier[case.tenant])
        earlier[case.tenant].append(tokens)
    return total
