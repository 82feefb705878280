"""The one way in which benchmarks reach inside an engine."""

from typing import Any

from gpu import Engine, Prefill
from gpu.engine.core import EngineCore
from gpu.options import RequestOptions
from gpu.scheduler.layout import Layout


class OpenEngine(Engine):
    """An `Engine` that shows its core."""

    @property
    def core(self) -> EngineCore:
        return self._core

    def prefill_with_layout(self, prompt: list[int], tenant: str, **options: Any) -> tuple[Prefill, Layout]:
        job = self.core.prefill_job(prompt, tenant, RequestOptions(**options))
        return self.core.loop.run(job), job.layout

    def always_load_from_tiers(self) -> None:
        """Otherwise the clock decides between loading KV and computing it."""
        if self.core.storage:
            self.core.storage.costs.favour_loading = lambda *_: True
