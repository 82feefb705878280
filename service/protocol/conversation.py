"""Turns a checked body that holds a conversation into a `GenerationRequest`."""

from dataclasses import replace
from typing import Any

from dedup.requests.chat import Chat, EngineName
from dedup.requests.reader import Api, read_chat
from service.protocol.bodies import ConversationBody
from service.protocol.ignored import ignored_names
from service.protocol.json_limits import decode_arguments
from service.protocol.request import GenerationRequest, Json, Tools
from service.protocol.validation import refusal


def whole_chat(body: Json, api: Api | None = None, engine: EngineName = "embedded") -> Chat:
    """A body's conversation, ready for a chat template. Raises `PromptError` for whatever would be left out."""
    chat = read_chat(body, api, engine=engine)
    chat.require_whole()
    decode_arguments(chat.messages)
    return chat


def conversation_request(
    raw: Json, body: ConversationBody, api: Api, choice: Tools, sampling: Json, **more: Any
) -> GenerationRequest:
    """`choice` is the request's tool choice, which gets its tools here. `more` are fields of the result."""
    chat = whole_chat(raw, api)
    if not chat.messages:
        raise refusal("input" if api == "responses" else "messages", "it holds no message")
    tools = replace(choice, offered=chat.tools, origins=chat.tool_origins)
    if tools.required and not tools.callable_schemas():
        raise refusal("tool_choice", "it names no tool that is in tools")
    return GenerationRequest(
        [chat.messages],
        sampling,
        tools,
        reuse=body.reuse,
        tolerance=body.tolerance,
        stream=body.stream,
        chat_template_kwargs=chat.chat_template_kwargs,
        ignored=ignored_names(type(body), raw, chat.provider_tools),
        **more,
    )
