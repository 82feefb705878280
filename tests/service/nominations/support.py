"""A server as its admin and the users of one small agent see it."""

import asyncio
import time

from service.http.state import STATE
from tests.dedup.arranging.support import TOOLS, in_api, system
from tests.service.gateway.mock import CHAT, MESSAGES, RESPONSES
from tests.service.gateway.support import Tenant

PATHS = {"chat": CHAT, "messages": MESSAGES, "responses": RESPONSES}
THREE = ("ann", "bob", "cy")


class Site:
    def __init__(self, scene, key_of):
        self.scene, self.admin, self._key_of = scene, scene.admin, key_of

    @property
    def state(self):
        return self.scene.client.app[STATE]

    def tenant(self, name):
        return Tenant(self.scene.client, self._key_of(name))

    async def send(self, name, text=None, tools=TOOLS, api="chat", **fields):
        body = in_api(api, system(name) if text is None else text, tools) | {"model": "tiny", "max_tokens": 1}
        return await self.tenant(name).call("POST", PATHS[api], **body | fields)

    async def send_all(self, names=THREE, text=system, **fields):
        for name in names:
            await self.send(name, text(name), **fields)

    async def nominees(self, status="pending"):
        return (await self.admin.call("GET", f"/v1/nominations?status={status}"))["data"]

    async def statuses(self):
        return sorted(nominee["status"] for nominee in await self.nominees("all"))

    async def decide(self, nominee, action, expect=200):
        return await self.admin.call("POST", f"/v1/nominations/{nominee['id']}/{action}", expect)

    async def opening_of(self, name, text=None, tools=TOOLS):
        """The chunk that a tenant's request starts with, and the tokens that are left to compute."""
        plan = await self.tenant(name).call("POST", "/v1/plan", **in_api("chat", text or system(name), tools))
        first = plan["segments"][0]
        return (
            (first["chunk"], len(plan["tokens"]) - first["stop"]) if first["chunk"] in self.state.vocabulary else None
        )

    async def audit(self):
        entries = (await self.admin.call("GET", "/v1/audit"))["data"]
        return [(entry["actor"], entry["action"]) for entry in entries if entry["scope"] == "public"]

    async def let_pass(self, seconds):
        """Moves the nominator's clock on, and has it tidy up."""
        loop = self.state.nominating
        await loop.drain()
        await self._tidy()
        self._offset = offset = getattr(self, "_offset", 0) + seconds
        loop.nominator._clock = loop.nominator._decisions._clock = lambda: time.time() + offset
        await self._tidy()

    async def _tidy(self):
        loop = self.state.nominating
        await asyncio.wrap_future(loop._thread.submit(loop.nominator.tidy, loop._take_used()))
