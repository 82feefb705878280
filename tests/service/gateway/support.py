"""Asks any route for a reply, and reads it as a client would."""

import asyncio
import json
import subprocess
from contextlib import asynccontextmanager, suppress

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.loopback import free_port
from service.gateway.context import GATEWAY
from service.http.state import STATE
from tests.service.gateway.mock import COMPLETIONS, MESSAGES, RESPONSES
from tests.service.http.support import PATIENCE, User


def body_for(path, prompt, **fields):
    if path == COMPLETIONS:
        return {"prompt": prompt, **fields}
    if path == RESPONSES:
        return {"input": prompt, **fields}
    return {
        "messages": [{"role": "user", "content": prompt}],
        **({"max_tokens": 8} if path == MESSAGES else {}),
        **fields,
    }


def events_in(raw):
    lines = [line.removeprefix("data: ") for line in raw.decode().splitlines() if line.startswith("data: ")]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


@asynccontextmanager
async def real_server(command, folder, health="/health", environment=None):
    """Another project's server on loopback. Yields its URL."""
    port = free_port()
    url, log = f"http://127.0.0.1:{port}", folder / "server.log"

    async def is_up():
        with suppress(aiohttp.ClientConnectionError):
            async with aiohttp.request("GET", url + health) as response:
                return response.ok

    arguments = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with (
        log.open("w") as output,
        subprocess.Popen(arguments, stdout=output, stderr=output, env=environment, cwd=folder) as process,
    ):
        try:
            async with asyncio.timeout(5 * PATIENCE):
                while not await is_up():
                    assert process.poll() is None, log.read_text()
                    await asyncio.sleep(0.2)
            yield url
        finally:
            process.kill()


class Tenant(User):
    def post(self, path, prompt, **fields):
        return self.client.post(path, json=body_for(path, prompt, **fields), headers=self.headers)

    async def ask(self, path, prompt, expect=200, **fields):
        return await self.call("POST", path, expect, **body_for(path, prompt, **fields))

    async def stream(self, path, prompt, **fields):
        response = await self.post(path, prompt, stream=True, **fields)
        assert (response.status, response.content_type) == (200, "text/event-stream"), await response.text()
        return events_in(await response.read())

    async def hits(self, path, prompt, stream=False, **fields):
        if not stream:
            usages = [(await self.ask(path, prompt, **fields))["usage"]]
        else:
            fields |= {} if path in (MESSAGES, RESPONSES) else {"stream_options": {"include_usage": True}}
            data = [one for one in await self.stream(path, prompt, **fields) if one != "[DONE]"]
            usages = [(one.get("message") or one.get("response") or one).get("usage") or {} for one in data]
        details = [u.get("prompt_tokens_details") or u.get("input_tokens_details") or u for u in usages]
        return max(one.get("cached_tokens") or one.get("cache_read_input_tokens") or 0 for one in details)

    async def metric(self, name, **labels):
        """The sum of the samples that have these labels. For the admin."""
        text = await (await self.client.get("/metrics", headers=self.headers)).text()
        samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
        return sum(s.value for s in samples if s.name == f"dedup_{name}" and labels.items() <= s.labels.items())


class Scene:
    """A gateway with the tenants `a` and `b`, and its admin."""

    def __init__(self, client, keys, mocks):
        self.client, self.keys, self.mocks, self.mock = client, keys, mocks, mocks[0]
        self.a, self.b, self.admin = (Tenant(client, keys[name]) for name in ("a", "b", "admin"))
        self.state = client.app[STATE]
        self.gateway = client.app[GATEWAY]
        self.pool = self.gateway.pool

    async def check(self):
        for replica in self.pool.replicas:
            await self.pool.check(replica)

    def forget_probes(self):
        for mock in self.mocks:
            mock.seen.clear()
