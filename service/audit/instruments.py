"""Time and chance, which tests replace."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Instruments:
    clock: Callable[[], float] = time.perf_counter
    sleep: Callable[[float], Awaitable[None]] = asyncio.sleep
    # Never seeded in use: a second audit with the first one's prompts would find them cached.
    chance: random.Random = field(default_factory=random.Random)
