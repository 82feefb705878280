"""Mixed traffic with disconnects. SOAK_REQUESTS=10000 makes it long enough to judge memory too; add -s for figures."""

import asyncio
import gc
import os
import random
from collections import Counter
from pathlib import Path

from service.http.state import STATE
from tests.gpu.support import check_idle
from tests.service.http.support import User, until
from tests.support import ids, text

REQUESTS = int(os.environ.get("SOAK_REQUESTS", "300"))
CLIENTS, ROUNDS = 12, 5
SHARED = ids(0, 100)


def resident_mebibytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20


def any_request(rng):
    own = ids(rng.randrange(1, 200), rng.randrange(1, 90))
    prompt = text(rng.choice([own, SHARED + own, own + SHARED]))
    messages = [{"role": "user", "content": prompt}]
    options = {"model": "tiny", "max_tokens": rng.randrange(1, 6), "temperature": 0, "stream": rng.random() < 0.5}
    options["reuse"] = rng.choice(["off", "exact", "blend"])
    kinds = {
        ("POST", "/v1/completions", 200): (30, {**options, "prompt": prompt, "n": rng.choice([1, 2])}),
        ("POST", "/v1/chat/completions", 200): (25, {**options, "messages": messages, "user": str(rng.randrange(3))}),
        ("POST", "/v1/messages", 200): (25, {**options, "messages": messages}),
        ("POST", "/v1/plan", 200): (12, {"prompt": prompt}),
        ("POST", "/v1/completions", 400): (4, {**options, "prompt": [-1]}),
        ("POST", "/v1/chunks", 200): (2, {"text": text(own + SHARED), "name": "own", "replace": True}),
        ("DELETE", "/v1/data", 200): (2, None),
    }
    [kind] = rng.choices(list(kinds), [weight for weight, _ in kinds.values()])
    return *kind, kinds[kind][1]


async def send(user, rng):
    method, path, status, body = any_request(rng)
    streams = body and body.get("stream")
    ending = rng.choice(["read", "read", "read", "leave early", "leave mid-stream" if streams else "read"])
    if ending != "read" and body and "max_tokens" in body:
        body["max_tokens"] = 200
    try:
        async with (
            asyncio.timeout(rng.random() / 50 if ending == "leave early" else None),
            user.client.session.request(
                method, user.client.make_url(path), json=body, headers=user.headers
            ) as response,
        ):
            assert response.status == status, await response.text()
            if ending == "leave mid-stream" and response.content_type == "text/event-stream":
                response.close()
                return ending
            assert (b'"error"' in await response.read()) == (status != 200)
    except TimeoutError:
        return ending
    return "read"


async def test_every_slot_and_place_returns(serve, make_engine, add_tenant, caplog):
    engine, rng, endings, memory = make_engine(), random.Random(0), Counter(), []
    policies = {"a": {"retention_seconds": 0}, "b": {"retention_seconds": 0.5}, "c": {"reply_cache_seconds": 1}}
    policies |= {"d": {"quota_tokens": 600}, "e": {"reserved_tokens": 200}}
    client = await serve(engine, tenants=policies)
    users, admin = [User(client, add_tenant(name)) for name in policies], User(client, add_tenant("admin"))
    chunk = await admin.publish(text(SHARED), scope="public", opening=True)

    async def work(turns):
        for _ in turns:
            endings.update([await send(rng.choice(users), rng)])

    for _ in range(ROUNDS):
        turns = iter(range(REQUESTS // ROUNDS))
        await asyncio.gather(*(work(turns) for _ in range(CLIENTS)))
        await until(lambda: not client.app[STATE].places.taken and not engine.stats().in_use_tokens)
        if REQUESTS >= 10_000:
            memory.append(round(resident_mebibytes()))
    print(dict(endings), "MiB after each fifth:", memory)
    assert len(endings) == 3
    assert not memory or memory[-1] - memory[1] < 20

    for name in policies:
        await admin.call("DELETE", f"/v1/data?tenant={name}")
    await admin.call("DELETE", f"/v1/chunks/{chunk['id']}")
    check_idle(engine)
    assert engine.stats().free_tokens == engine.stats().capacity_tokens
    assert [record.getMessage() for record in caplog.records if record.levelname == "ERROR"] == []
