"""Runs each replayed request through an isolated prefix cache too, to show what reuse saves and what it changes."""

from typing import Any

import numpy as np

from dedup.corpus.reading import LoggedRequest
from dedup.requests.options import Reuse
from gpu import Engine, Reply
from gpu.divergence import Divergence, mean_with_interval, reply_logprobs

SCORED_TOKENS = 32
WORST_SHOWN = 5


class Comparison:
    """Compares `engine` with `baseline`, an engine with an empty vocabulary. Both run `model`, which scores replies."""

    def __init__(self, model: Any, engine: Engine, baseline: Engine) -> None:
        self._model, self._engine, self._baseline = model, engine, baseline
        self._computed_tokens, self._blended, self._seconds = 0, 0, 0.0
        self._scored: list[tuple[LoggedRequest, str, Divergence]] = []

    def add(self, request: LoggedRequest, served: LoggedRequest, tenant: str, reply: Reply) -> None:
        """Run a request on the baseline. Call it straight after `reply`, while the engine still holds its KV.

        `served` is what the engine answered: the request itself, or its arranged form.
        """
        asked, is_blended = request.arguments(tenant), bool(reply.usage.moved_tokens)
        may_differ = is_blended or served is not request  # Any other reply is the baseline's.
        own = self._baseline.generate(**asked, max_tokens=SCORED_TOKENS if may_differ else 1, truncate_reply=True)
        self._computed_tokens += own.usage.computed_tokens
        self._seconds += own.first_token_seconds
        self._blended += is_blended
        if may_differ:
            reference = reply_logprobs(self._model, self._baseline.prefill(**asked, keep=False), own.tokens)
            reuse: Reuse = "blend" if is_blended else "exact"
            state = self._engine.prefill(**served.arguments(tenant), reuse=reuse, keep=False)
            divergence = Divergence.between(reference, reply_logprobs(self._model, state, own.tokens))
            self._scored.append((request, tenant, divergence))

    def report(self) -> dict[str, Any]:
        stats = self._baseline.stats()
        baseline = {
            "computed_tokens": self._computed_tokens,
            "first_token_seconds": self._seconds,
            "kv_bytes": stats.peak_tokens * stats.bytes_per_token,
        }
        counts = {"blended_requests": self._blended, "scored_requests": len(self._scored)}
        return {"baseline": baseline, **counts, "quality": self._quality()}

    def _quality(self) -> dict[str, Any] | None:
        if not self._scored:
            return None
        _, tenants, scores = zip(*self._scored, strict=True)
        mean, low, high = mean_with_interval([score.kl for score in scores], tenants)
        worst = sorted(self._scored, key=lambda scored: -scored[2].kl)[:WORST_SHOWN]
        return {
            "kl": {"mean": mean, "low": low, "high": high},
            "top1_agreement": float(np.mean([score.agreement for score in scores])),
            "same_replies": sum(score.agreement == 1 for score in scores),
            "worst": [{"file": request.file, "line": request.line, "kl": score.kl} for request, _, score in worst],
        }
