"""An engine with no cache, which streams a word every 10 ms. Its argument is its port."""

import asyncio
import json
import sys

from aiohttp import web

routes = web.RouteTableDef()
USAGE = {"prompt_tokens": 1, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 0}}


@routes.get("/health")
@routes.get("/v1/models")
async def models(request):
    return web.json_response({"data": [{"id": "slow", "max_model_len": 1024}]})


@routes.post("/v1/completions")
async def complete(request):
    body = await request.json()
    if not body.get("stream"):
        return web.json_response(
            {"choices": [{"index": 0, "text": " word", "finish_reason": "length"}], "usage": USAGE}
        )
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for finish in [None] * (body["max_tokens"] - 1) + ["length"]:
        event = {"choices": [{"index": 0, "text": " word", "finish_reason": finish}]}
        await response.write(f"data: {json.dumps(event)}\n\n".encode())
        await asyncio.sleep(0.01)
    await response.write(b"data: [DONE]\n\n")
    return response


if __name__ == "__main__":
    app = web.Application()
    app.add_routes(routes)
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]))
