"""Reads the body of OpenAI's Responses API."""

import base64
import binascii
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dedup.requests import vllm
from dedup.requests.builder import ChatBuilder, flat_name
from dedup.requests.chat import Json, ToolOrigin, tool_call

_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_AGENT_TEXT_KEYS = {"input_text": "text", "encrypted_content": "encrypted_content"}  # vLLM takes both as plain text.
_TOOL_LISTS = ("additional_tools", "tool_search_output")
_PACKED = "dedup-reasoning-1:"


def pack_reasoning(text: str) -> str:
    """Reasoning as an item's `encrypted_content`, which is all that some clients send back. It is only encoded."""
    return _PACKED + base64.b64encode(text.encode()).decode()


@dataclass
class _AssistantTurn:
    """The API lists an assistant's reasoning, text and calls as separate items. A template takes one message."""

    reasoning: str = ""
    texts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    has_reasoning_item: bool = False  # To vLLM that alone is a message, even if it is empty.

    def end(self, builder: ChatBuilder) -> None:
        if self.texts or self.calls or (builder.for_vllm and self.has_reasoning_item):
            builder.add_message("assistant", self.texts, self.calls, self.reasoning)
        elif self.reasoning:
            builder.chat.omitted.append(self.reasoning)
        self.reasoning, self.texts, self.calls, self.has_reasoning_item = "", [], [], False


def read(body: Json, builder: ChatBuilder) -> None:
    if instructions := builder.string(body, "instructions", "", default=""):
        builder.add_message("system", [instructions])
    _add_tools(builder, body.get("tools"), "tools")
    if isinstance(body.get("input"), str):
        builder.add_message("user", [body["input"]])
        return
    turn = _AssistantTurn()
    for item, path in builder.objects(body.get("input"), "input"):
        _add_item(builder, turn, item, path)
    turn.end(builder)
    if builder.for_vllm:
        builder.chat.tools = vllm.by_namespace(builder.chat)


def _add_item(builder: ChatBuilder, turn: _AssistantTurn, item: Json, path: str) -> None:
    kind = item.get("type") or ("message" if "role" in item else "item_reference")
    if builder.for_vllm and kind == "tool_search_call":
        arguments = item.get("arguments") if isinstance(item.get("arguments"), str | dict) else None
        turn.calls.append(tool_call(builder.string(item, "call_id", path, ""), vllm.TOOL_SEARCH, arguments or {}))
    elif builder.for_vllm and kind == "tool_search_output":
        turn.end(builder)
        found = ChatBuilder(engine="vllm")
        _add_tools(found, item.get("tools"), f"{path}.tools")
        builder.chat.unread += found.chat.unread
        result = vllm.search_result(found.chat.tools)
        builder.add_message("tool", [result], tool_call_id=builder.string(item, "call_id", path, ""))
    elif builder.for_vllm and kind == "agent_message":
        turn.end(builder)
        texts = _texts(builder, item.get("content"), f"{path}.content", _AGENT_TEXT_KEYS)
        builder.add_message("user", ["".join(texts)])
    elif kind in _TOOL_LISTS:
        _add_tools(builder, item.get("tools"), f"{path}.tools")
    elif kind == "reasoning":
        if builder.for_vllm and turn.has_reasoning_item:
            turn.end(builder)
        turn.reasoning += _reasoning(builder, item, path)
        turn.has_reasoning_item = True
    elif kind in ("function_call", "custom_tool_call"):
        turn.calls.append(_call(builder, item, path))
    elif kind in ("function_call_output", "custom_tool_call_output"):
        turn.end(builder)
        texts = _texts(builder, item.get("output"), f"{path}.output")
        builder.add_message("tool", texts, tool_call_id=builder.string(item, "call_id", path))
    elif kind == "message" and item.get("role") == "assistant":
        if builder.for_vllm and turn.texts:
            turn.end(builder)
        turn.texts += _texts(builder, item.get("content"), f"{path}.content")
    elif kind == "message":
        turn.end(builder)
        builder.add_message(builder.string(item, "role", path), _texts(builder, item.get("content"), f"{path}.content"))
    elif kind == "tool_search_call":  # Whatever it found is listed with the other tools.
        builder.chat.omitted.append(item)
    else:
        turn.texts += builder.unsupported(item, path, kind)


def _texts(builder: ChatBuilder, content: Any, path: str, keys: Mapping[str, str] = _TEXT_KEYS) -> list[str]:
    texts = []
    for part, place in builder.parts(content, path):
        key = keys.get(str(part.get("type")))
        texts += [builder.string(part, key, place)] if key else builder.unsupported(part, place)
    return texts


def _reasoning(builder: ChatBuilder, item: Json, path: str) -> str:
    """The full text if the item has it, and else its summary. A vendor's encrypted reasoning can't be read."""

    def joined(key: str) -> str:
        parts = builder.objects(item.get(key), f"{path}.{key}")
        return "".join(builder.string(part, "text", place) for part, place in parts)

    return joined("content") or _unpacked(item.get("encrypted_content")) or joined("summary")


def _unpacked(packed: Any) -> str:
    if not (isinstance(packed, str) and packed.startswith(_PACKED)):
        return ""
    try:
        return base64.b64decode(packed.removeprefix(_PACKED).encode()).decode()
    except (binascii.Error, UnicodeError):
        return ""


def _call(builder: ChatBuilder, item: Json, path: str) -> Json:
    name = flat_name(item.get("namespace"), builder.string(item, "name", path))
    if item["type"] == "custom_tool_call":
        return tool_call(builder.string(item, "call_id", path), name, {"input": builder.string(item, "input", path)})
    return tool_call(builder.string(item, "call_id", path), name, builder.string(item, "arguments", path, "{}"))


def _add_tools(builder: ChatBuilder, tools: Any, path: str) -> None:
    for tool, place in builder.objects(tools, path):
        if tool.get("type") != "namespace":
            _add_tool(builder, tool, place)
            continue
        namespace, about = builder.string(tool, "name", place), builder.string(tool, "description", place, default="")
        for member, inner in builder.objects(tool.get("tools"), f"{place}.tools"):
            _add_tool(builder, member, inner, namespace, about)
            about = ""  # The namespace is described once, with its first tool.


def _add_tool(builder: ChatBuilder, tool: Json, path: str, namespace: str | None = None, about: str = "") -> None:
    if builder.for_vllm and (tool.get("type"), tool.get("execution")) == ("tool_search", "client"):
        tool = tool | {"type": "function", "name": vllm.TOOL_SEARCH}
    if (kind := builder.string(tool, "type", path)) not in ("function", "custom"):
        builder.add_provider_tool(tool)
        return
    name = builder.string(tool, "name", path)
    if builder.for_vllm:
        function = vllm.custom_as_function(tool) if kind == "custom" else tool
        builder.set_vllm_function(function | {"name": flat_name(namespace, name)})
        if namespace:
            builder.chat.tool_origins[flat_name(namespace, name)] = ToolOrigin(name, namespace)
        return
    description = "\n\n".join(filter(None, (about, builder.string(tool, "description", path, default=""))))
    if kind == "custom":
        builder.add_custom_tool(name, description, tool.get("format"), namespace)
    else:
        parameters = {} if tool.get("parameters") is None else builder.object(tool, "parameters", path)
        builder.add_function(name, description, parameters, namespace)
