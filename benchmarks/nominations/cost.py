"""The time that nominating adds to a request, and the time that it takes in its own thread."""

import statistics
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import orjson

from benchmarks.nominations.replay import admitted
from benchmarks.nominations.traffic import Row, new_users
from dedup import Planner, Vocabulary
from dedup.per_tenant import TenantRegistry
from dedup.requests.reader import Api, read_chat
from service.config.settings import Settings
from service.gateway.endpoints import ENDPOINTS
from service.http.nominating import NominationLoop
from service.nominations.intake import Intake, Preamble
from service.nominations.nominator import Nominator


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
        loop = NominationLoop(nominator, lambda _: (planner, read_chat), set)
        for row in new_users(day, "timed", users):
            api, tenant = ENDPOINTS[row["path"]].api, row["tenant"]
            body = timed("parsing the body", partial(orjson.loads, orjson.dumps(row["body"])))
            preamble = timed("in a first request", partial(_queued, loop, intake, body, tenant, api))
            timed("in a later request", partial(admitted, intake, body, tenant, api))
            read = partial(read_chat, api=api, engine="vllm")
            timed("in its thread, for a first request", partial(nominator.observe, preamble, planner, read))
    for name, times in seconds.items():
        median, mean, high = statistics.median(times), statistics.mean(times), statistics.quantiles(times, n=100)[98]
        yield f"{name:36} median {1000 * median:6.2f} ms, mean {1000 * mean:6.2f}, 99th percentile {1000 * high:6.2f}"


def _queued(loop: NominationLoop, intake: Intake, body: Row, tenant: str, api: Api) -> Preamble:
    preamble = admitted(intake, body, tenant, api)
    assert preamble is not None
    loop.put(preamble)
    return preamble
