"""The time that nominating adds to a request, and the time that it takes in its own thread."""

import statistics
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import orjson

from benchmarks.nominations.traffic import Row, new_users
from dedup import Planner, Vocabulary
from dedup.per_tenant import TenantRegistry
from dedup.requests.reader import read_chat
from service.config.settings import Settings
from service.gateway.endpoints import ENDPOINTS
from service.nominations.intake import Intake
from service.nominations.nominator import Nominator
from service.tenancy.caller import Caller


def cost(day: list[Row], db: Path, tokenizer: Any, users: int) -> Iterator[str]:
    """With the day's openings published. The baseline is parsing the same body, which every request pays."""
    settings, seconds = Settings(db=db, defaults={"nominate": True}), dict[str, list[float]]()

    def timed(name: str, work: Any) -> Any:
        started = time.thread_time()
        result = work()
        seconds.setdefault(name, []).append(time.thread_time() - started)
        return result

    with Vocabulary(db) as vocabulary:
        planner, intake = Planner(vocabulary, tokenizer), Intake(settings, TenantRegistry())
        nominator = Nominator(settings, vocabulary, lambda work: work())
        for row in new_users(day, "timed", users):
            api, caller = ENDPOINTS[row["path"]].api, Caller(row["tenant"], False, settings.defaults)
            body = timed("parsing the body", partial(orjson.loads, orjson.dumps(row["body"])))
            preamble = timed("in a first request", partial(intake.take, caller, body, api))
            timed("in a later request", partial(intake.take, caller, body, api))
            read = partial(read_chat, api=api, engine="vllm")
            timed("in its thread, for a first request", partial(nominator.observe, preamble, planner, read))
    for name, times in seconds.items():
        median, mean, high = statistics.median(times), statistics.mean(times), statistics.quantiles(times, n=100)[98]
        yield f"{name:36} median {1000 * median:6.2f} ms, mean {1000 * mean:6.2f}, 99th percentile {1000 * high:6.2f}"
