"""Which published chunks the tenants that are active now are likely to ask for next."""

import threading
from collections import OrderedDict, defaultdict, deque

from dedup.identity import scope_owner
from dedup.planning.catalog import Catalog
from dedup.prediction import Predictor
from dedup.vocabulary import UnavailableError
from gpu.inputs import ProcessedPrompt
from gpu.kvcache.block_store import ChunkCopy

_REMEMBERED = 64  # Requests. A tenant's forecast fades with each that others send.
_FADE = 0.9
_CHUNKS = 256  # In each forecast.
_LEAST = 0.002  # The expected requests for a chunk, below which it is not worth fetching.

Forecast = list[tuple[ChunkCopy, float]]


class PrefetchQueue:
    """The chunks to prefetch. It predicts in idle time, outside the engine's lock, so no request waits. Thread-safe."""

    def __init__(self, predictor: Predictor, catalog: Catalog) -> None:
        self._predictor, self._catalog = predictor, catalog
        self._unread: deque[tuple[ProcessedPrompt, bool]] = deque(maxlen=_REMEMBERED)
        self._forecasts: OrderedDict[str, tuple[int, Forecast]] = OrderedDict()
        self._requests = 0
        self._lock = threading.Lock()

    @property
    def has_unread(self) -> bool:
        return bool(self._unread)

    def note(self, prompt: ProcessedPrompt, profile: bool) -> None:
        self._unread.append((prompt, profile))

    def read_one(self) -> None:
        with self._lock:
            if self._unread:
                prompt, profile = self._unread.popleft()
                self._requests += 1
                self._forecasts.pop(prompt.tenant, None)
                try:
                    self._forecasts[prompt.tenant] = self._requests, self._forecast(prompt, profile)
                except UnavailableError:  # No guess is worth failing the requests under way for.
                    return
                while next(iter(self._forecasts.values()))[0] <= self._requests - _REMEMBERED:
                    self._forecasts.popitem(last=False)

    def candidates(self) -> list[ChunkCopy]:
        """The likeliest first."""
        expected: dict[ChunkCopy, float] = defaultdict(float)
        with self._lock:
            for number, forecast in self._forecasts.values():
                for copy, probability in forecast:
                    expected[copy] += probability * _FADE ** (self._requests - number)
        return sorted((copy for copy in expected if expected[copy] >= _LEAST), key=lambda copy: -expected[copy])

    def forget(self, tenant: str) -> None:
        with self._lock:
            for _ in range(len(self._unread)):  # In place, since other threads append.
                if (entry := self._unread.popleft())[0].tenant != tenant:
                    self._unread.append(entry)
            self._forecasts.pop(tenant, None)
            self._predictor.tenants.forget(tenant)

    def _forecast(self, prompt: ProcessedPrompt, profile: bool) -> Forecast:
        """A tenant's own chunks are left out: they count in its share, which only its own requests may change."""
        asked = prompt.tenant, prompt.salt, prompt.run.tokens
        if profile:
            self._predictor.observe(*asked)
        published = self._catalog.for_tenant(prompt.tenant)
        opens_with_plain = prompt.opening is not None and not prompt.opening.key.opening
        forecast = []
        for prediction in self._predictor.predict(*asked, profile=profile, limit=_CHUNKS, least=0).next:
            if (chunk := published.get(prediction.chunk)) and scope_owner(chunk.scope) is None:
                if chunk.key.opening or opens_with_plain:  # The exact copy helps only where the chunk comes first.
                    forecast.append((ChunkCopy(chunk), prediction.probability))
                if prompt.reuse == "blend" and not chunk.key.opening:
                    forecast.append((ChunkCopy(chunk, is_movable=True), prediction.probability))
        return forecast
