"""A stand-in for vLLM that computes nothing, so that all that is timed is the way to it. It prints its URL.

Its arguments are its models, each as NAME=TOKENIZER.
"""

import asyncio
import socket
import sys
from dataclasses import dataclass

import uvloop
from aiohttp import web

from benchmarks.gateway.replies import REPLIES

STEP_SECONDS = 0.02
_METRICS = 'vllm:cache_config_info{block_size="16",num_gpu_blocks="65536"} 1.0\n'


@dataclass
class Instant:
    """Like an engine, it gives every running stream its next event in one step."""

    tokenizers: dict[str, str]
    steps: int = 0  # How many further events each stream has.
    _step: asyncio.Future[None] | None = None

    async def models(self, request: web.Request) -> web.Response:
        cards = [{"id": name, "root": root, "max_model_len": 2**18} for name, root in self.tokenizers.items()]
        return web.json_response({"data": cards})

    async def metrics(self, request: web.Request) -> web.Response:
        return web.Response(text=_METRICS)

    async def set_steps(self, request: web.Request) -> web.Response:
        self.steps = await request.json()
        return web.Response()

    async def generate(self, request: web.Request) -> web.StreamResponse:
        body, reply = await request.read(), REPLIES[request.path]
        if b'"cache_salt":""' in body:  # By this the gateway's probe knows that the field is read.
            raise web.HTTPBadRequest
        if b'"stream":true' not in body:
            return web.Response(body=reply.whole, content_type="application/json")
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(reply.start)
        for _ in range(self.steps):
            await self._next_step()
            await response.write(reply.word)
        await response.write(reply.end)
        return response

    def _next_step(self) -> asyncio.Future[None]:
        if self._step is None or self._step.done():
            self._step = asyncio.ensure_future(asyncio.sleep(STEP_SECONDS))
        return self._step


if __name__ == "__main__":
    engine, app = Instant(dict(argument.split("=", 1) for argument in sys.argv[1:])), web.Application()
    app.add_routes([web.get(path, engine.models) for path in ("/health", "/v1/models")])
    app.add_routes([web.get("/metrics", engine.metrics), web.put("/steps", engine.set_steps)])
    app.add_routes([web.post(path, engine.generate) for path in REPLIES])
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    web.run_app(app, sock=listener, backlog=1024, access_log=None, print=None, loop=uvloop.new_event_loop())
