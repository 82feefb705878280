"""Loads a planner for each model that the backends serve, and keeps trying while a tokenizer can't be loaded."""

import asyncio
import logging
import os
import re
from collections.abc import Callable

from dedup import DedupError, Planner, Vocabulary
from dedup.text.loading import TokenizerSource
from service.gateway.backends.info import BackendInfo
from service.gateway.backends.replica import Replica

RETRY_SECONDS = 1  # After a failed load. It doubles each time.
MAX_RETRY_SECONDS = 300
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(?<!\.gguf)")
_LOAD_ERRORS = (DedupError, OSError)  # A load takes a child process and a temporary file.
_log = logging.getLogger(__name__)


class PlannerLoader:
    """Gives each model a planner, and loads each tokenizer once. `override` replaces every tokenizer's name."""

    def __init__(self, vocabulary: Vocabulary, override: TokenizerSource | None) -> None:
        self._vocabulary, self._override = vocabulary, override
        self.planners: dict[str, Planner] = {}  # By model.
        self._by_source: dict[str, Planner] = {}
        self._waiting: dict[str, set[str]] = {}  # The models of each source that has failed to load.
        self._retries: list[asyncio.Task[None]] = []
        self._loading = asyncio.Lock()

    async def load(self, source: str) -> Planner:
        """The planner for a tokenizer. Raises `DedupError` if it can't be loaded."""
        async with self._loading:
            if source not in self._by_source:
                tokenizer = await asyncio.to_thread(self.open_tokenizer, source)
                self._by_source[source] = await asyncio.to_thread(Planner, self._vocabulary, tokenizer)
        return self._by_source[source]

    def open_tokenizer(self, source: str) -> TokenizerSource:
        """What the planner for `source` is made from. Blocks."""
        return source if self._override is None else self._override

    def sources(self) -> dict[str, str]:
        """The tokenizer's name for each model that has a planner."""
        names = {planner: source for source, planner in self._by_source.items()}
        return {model: names[planner] for model, planner in self.planners.items()}

    async def prepare(self, replica: Replica, info: BackendInfo, on_late_load: Callable[[], None]) -> None:
        """Load the planners for a replica's models, before it takes requests. Those that fail are loaded later."""
        for model, served in info.models.items():
            source = replica.settings.tokenizer or served.source
            if model in self.planners:
                continue
            try:
                if source not in self._waiting:
                    self.planners.setdefault(model, await self._load_for(replica, source))
                    continue
            except _LOAD_ERRORS as error:
                message = "requests for %s are relayed without plans, until --tokenizer is given or a retry works: %s"
                _log.warning(message, model, error)
                if source not in self._waiting:  # Another replica's load may have failed meanwhile.
                    self._retries.append(asyncio.create_task(self._retry(replica, source, on_late_load)))
            self._waiting.setdefault(source, set()).add(model)

    async def close(self) -> None:
        for retry in self._retries:
            retry.cancel()
        await asyncio.gather(*self._retries, return_exceptions=True)

    async def _retry(self, replica: Replica, source: str, on_load: Callable[[], None]) -> None:
        planner, pause = None, RETRY_SECONDS
        while planner is None:
            await asyncio.sleep(pause)
            try:
                planner = await self._load_for(replica, source)
            except _LOAD_ERRORS:
                pause = min(2 * pause, MAX_RETRY_SECONDS)
        for model in self._waiting.pop(source):
            self.planners.setdefault(model, planner)
            _log.warning("the tokenizer of %s is loaded, so its requests are planned from now on", model)
        on_load()

    async def _load_for(self, replica: Replica, source: str) -> Planner:
        """Load only what is sure to be the model's tokenizer: a bare alias could name another model on the hub."""
        is_here = os.path.isdir(source)  # noqa: PTH112 (`Path.is_dir` raises for a folder that only the engine may enter)
        if not (replica.settings.tokenizer or self._override or _HUB_NAME.fullmatch(source) or is_here):
            raise DedupError(f"{replica.url} names no tokenizer that can be loaded here")
        return await self.load(source)
