"""A backend that answers as the source of SGLang 1.0.1 says that it would."""

import itertools
import random
from collections import defaultdict

from aiohttp import web

from tests.service.gateway.mock import MESSAGES, RESPONSES, Mock, Seen

STATE_INTERVAL = 256  # Of a recurrent model: its cache hits only at these.


class MockSglang(Mock):
    """`pools` has the KV tokens of each data-parallel rank. `reports` and `has_metrics` stand for its two flags."""

    def __init__(self, *, pools=(8192,), has_metrics=True, draft_tokens=0, recurrent=False, **options):
        super().__init__(engine="sglang", **options)
        self.pools, self.has_metrics, self.draft_tokens, self.recurrent = pools, has_metrics, draft_tokens, recurrent
        self.unsalted = set()
        self._turns = itertools.cycle(range(len(pools)))
        self.pages = {"/v1/models": self._models, "/metrics": self._metrics}

    def restart(self):
        super().restart()
        self.caches = defaultdict(list)

    async def _models(self, request):
        card = {"owned_by": "sglang", "parent": None, "max_model_len": self.context}
        return web.json_response({"data": [{"id": name, "root": name, **card} for name in self.models]})

    async def _metrics(self, request):
        if not self.has_metrics:
            return web.json_response({"detail": "Not Found"}, status=404)
        lines = [
            'sglang:startup_time_seconds{model_name="tiny",phase="kv_cache_allocation"} 0.5',
            f'sglang:startup_time_seconds{{model_name="tiny",phase="scheduler_e2e"}} {40 + self.process / 1e9}',
        ]
        for (dp_rank, pool), tp_rank in itertools.product(enumerate(self.pools), range(2)):
            labels = f'{{dp_rank="{dp_rank}",engine_type="unified",model_name="tiny",tp_rank="{tp_rank}"}}'
            gauges = {"max_total_num_tokens": pool, "max_total_num_tokens_swa": 64, "page_size": 1}
            lines += [f"sglang:{name}{labels} {_as_prometheus_writes(value)}" for name, value in gauges.items()]
        random.shuffle(lines)
        return web.Response(text="".join(f"{line}\n" for line in lines))

    async def _generate(self, request):
        body, pinned = await request.json(), request.headers.get("X-Data-Parallel-Rank")
        self.cache = []
        prompt, _ = super()._look_up(request.path, body)
        asked = body.get("max_tokens") or body.get("max_output_tokens") or 0
        if prompt + self.draft_tokens + asked > min(self.context, *self.pools):
            self.seen.append(Seen(request.path, request.headers, body))
            said = "Requested token count exceeds the model's maximum context length."
            return web.json_response({"object": "error", "message": said, "code": 400}, status=400)
        self.cache = self.caches[next(self._turns) if pinned is None else int(pinned)]
        return await super()._generate(request)

    def _look_up(self, path, body):
        prompt, cached = super()._look_up(path, body)
        return prompt, cached - cached % STATE_INTERVAL if self.recurrent else cached

    def reply(self, path, body):
        """Responses count cached tokens even without the flag. Messages leave a count of 0 out."""
        flag, self.reports = self.reports, self.reports or path == RESPONSES
        whole, events = super().reply(path, body)
        self.reports = flag
        if path == MESSAGES and not whole["usage"].get("cache_read_input_tokens"):
            whole["usage"].pop("cache_read_input_tokens", None)
        return whole, events


def _as_prometheus_writes(number):
    return f"{number:.6e}" if number >= 10**6 else f"{number}.0"
