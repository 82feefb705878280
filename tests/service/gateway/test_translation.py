"""Anthropic's messages before a backend that has only OpenAI's chat."""

import anthropic
from aiohttp import web

from tests.service.gateway.mock import CHAT, DONE, MESSAGES, Mock, event, open_stream

TOOL = {"name": "find", "description": "Finds.", "input_schema": {"type": "object"}}
CALL = {"type": "tool_use", "id": "call_1", "name": "find", "input": {"what": "犬"}}
USAGE = {"prompt_tokens": 50, "completion_tokens": 9, "prompt_tokens_details": {"cached_tokens": 32}}


async def calls_a_tool(request, body):
    first = {"index": 0, "id": "call_1", "function": {"name": "find", "arguments": '{"what":'}}
    rest = {"index": 0, "function": {"arguments": ' "犬"}'}}
    if not body.get("stream"):
        message = {"content": "Looking.", "tool_calls": [first, rest]}
        return web.json_response({"choices": [{"message": message, "finish_reason": "tool_calls"}], "usage": USAGE})
    response = await open_stream(request)
    for delta in ({"content": "Looking."}, {"tool_calls": [first]}, {"tool_calls": [rest]}):
        await response.write(event({"choices": [{"delta": delta}]}))
    await response.write(event({"choices": [{"finish_reason": "tool_calls"}], "usage": USAGE}) + DONE)
    return response


async def test_tools_go_both_ways_streamed_or_not(gateway):
    scene = await gateway(Mock(paths=[CHAT]))
    scene.mock.script = calls_a_tool
    result = {"type": "tool_result", "tool_use_id": "call_1", "content": "12"}
    turns = [("user", "11"), ("assistant", [CALL]), ("user", [result])]
    asked = {"model": "tiny", "max_tokens": 9, "system": "10", "tools": [TOOL], "tool_choice": {"type": "any"}}
    asked["messages"] = [{"role": role, "content": content} for role, content in turns]
    client = anthropic.AsyncAnthropic(base_url=str(scene.client.make_url("")), api_key=scene.keys["a"])
    async with client, client.messages.stream(**asked) as stream:
        replies = [await stream.get_final_message(), await client.messages.create(**asked)]
    for reply in replies:
        assert (reply.content[0].text, reply.content[1].model_dump(include=set(CALL))) == ("Looking.", CALL)
        assert (reply.stop_reason, reply.usage.input_tokens, reply.usage.cache_read_input_tokens) == (
            "tool_use",
            18,
            32,
        )
    sent = scene.mock.seen[-1].body
    assert [message["role"] for message in sent["messages"]] == ["system", "user", "assistant", "tool"]
    assert sent["messages"][2]["tool_calls"][0]["function"] == {"name": "find", "arguments": '{"what":"犬"}'}
    assert (sent["tool_choice"], sent["tools"][0]["function"]["parameters"]) == ("required", {"type": "object"})


async def test_refusals_have_anthropics_shape(gateway):
    async def refuse(request, body):
        return web.json_response({"error": {"message": "too hot"}}, status=400)

    scene = await gateway(Mock(paths=[CHAT]))
    scene.mock.script = refuse
    expected = {"type": "error", "error": {"type": "invalid_request_error", "message": "too hot"}}
    assert await (await scene.a.post(MESSAGES, "10")).json() == expected
    assert "'image' is not supported" in (await scene.a.ask(MESSAGES, [{"type": "image"}], 400))["message"]


async def test_tokens_are_counted_by_the_backend_if_it_can(gateway):
    for mock, count in ((Mock(), 777), (Mock(paths=[CHAT]), 7)):
        assert await (await gateway(mock)).a.ask(f"{MESSAGES}/count_tokens", "10 11") == {"input_tokens": count}
