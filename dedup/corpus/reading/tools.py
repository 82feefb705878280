"""Brings tool definitions into OpenAI's form, keeping the order of tools and of keys."""

from typing import Any

from dedup.corpus.reading.decoding import embedded
from dedup.corpus.reading.fields import is_blank
from dedup.corpus.reading.names import fold
from dedup.corpus.reading.records import Json, RecordError

_SCHEMAS = ("parameters", "input_schema", "inputSchema", "parameters_json_schema")
# The model sees none of these, and an MCP server's last two hold credentials.
_UNSEEN = ("type", "cache_control", "authorization", "headers")


def chat_tools(tools: Any) -> list[Json] | None:
    tools = embedded(tools)
    if not tools or is_blank(tools):
        return None
    if not isinstance(tools, list):
        raise RecordError("the tools are not a list")
    return [_tool(tool if type(tool) is dict else embedded(tool)) for tool in tools]


def _tool(tool: Any) -> Json:
    if not isinstance(tool, dict):
        raise RecordError("a tool is not an object")
    if tool.get("type") == "function" and isinstance(tool.get("function"), dict):
        return tool
    if isinstance(function := next((tool[key] for key in tool if fold(key) == "function"), None), dict):
        return {"type": "function", "function": function}
    function = {} if "name" in tool else {"name": str(tool.get("type", ""))}  # A provider's built-in tool.
    for key, value in tool.items():
        if key in _SCHEMAS:
            function["parameters"] = embedded(value)
        elif key not in _UNSEEN:
            function[key] = value
    return {"type": "function", "function": function}
