"""An engine that measures each blended request against a full prefill, as a spot check does, for `dedup calibrate`."""

from dataclasses import replace
from typing import Any, NamedTuple

from dedup.identity import digest
from dedup.text.encoder import Prompt
from gpu.engine.engine import Engine
from gpu.options import RequestOptions
from gpu.outputs import Usage
from gpu.quality.scoring import SCORED_TOKENS, ScoringJob, measured_kl
from gpu.request import EngineRequest


class Measured(NamedTuple):
    """One request under blend. Both divergences are 0 if nothing approximate was reused."""

    usage: Usage
    unscaled_kl: float
    measured_kl: float


class CalibratingEngine(Engine):
    """Its estimates are unscaled, so those that a conversation inherits stay comparable while the scale is fitted."""

    @property
    def fingerprint(self) -> str:
        return self._core.fingerprint

    def measure(self, prompt: Prompt, *, tenant: str, unscaled_tolerance: float, **options: Any) -> Measured:
        core, blend = (
            self._core,
            RequestOptions(reuse="blend", max_tokens=SCORED_TOKENS, truncate_reply=True, **options),
        )
        core.context = replace(core.context, tolerance=unscaled_tolerance, kl_scale=1.0)
        job = core.reply_job(prompt, tenant, blend)
        job.logits_wanted = SCORED_TOKENS
        reply = core.loop.run(job)
        if not reply.usage.moved_tokens:
            return Measured(reply.usage, 0.0, 0.0)
        # In a cache of its own, which the tenant's next blended request can't find.
        exact = replace(blend, reuse="exact", salt=digest(full_prefill_for=ascii(blend.salt)))
        full = ScoringJob(
            core.context, EngineRequest(lambda: None), core.inputs.process(prompt, tenant, exact), reply.tokens
        )
        core.loop.run(full)
        return Measured(reply.usage, reply.estimated_kl, measured_kl(full.logits, job.logits))
