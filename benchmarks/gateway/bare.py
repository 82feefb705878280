"""The baseline: an aiohttp proxy that reads nothing of what it relays. It prints its URL."""

import argparse
import asyncio
import socket
from collections.abc import AsyncIterator

import aiohttp
import uvloop
from aiohttp import web

SESSION = web.AppKey("session", aiohttp.ClientSession)


async def relay(request: web.Request) -> web.StreamResponse:
    headers = {"Content-Type": request.content_type}
    async with request.app[SESSION].post(request.path, data=await request.read(), headers=headers) as reply:
        if reply.content_type != "text/event-stream":
            return web.Response(body=await reply.read(), status=reply.status, content_type=reply.content_type)
        response = web.StreamResponse(status=reply.status, headers={"Content-Type": reply.content_type})
        await response.prepare(request)
        while piece := await reply.content.readany():
            await response.write(piece)
        return response


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend")
    parser.add_argument("--uvloop", action="store_true")
    options = parser.parse_args()

    async def session(app: web.Application) -> AsyncIterator[None]:
        connector, unlimited = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
        async with aiohttp.ClientSession(options.backend, connector=connector, timeout=unlimited) as app[SESSION]:
            yield

    app = web.Application()
    app.cleanup_ctx.append(session)
    app.router.add_post("/{path:.+}", relay)
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    loop = (uvloop if options.uvloop else asyncio).new_event_loop()
    web.run_app(app, sock=listener, backlog=1024, access_log=None, print=None, loop=loop)


if __name__ == "__main__":
    main()
