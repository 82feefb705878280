"""Where vLLM reads a body otherwise than the embedded server does, and which bodies it can't read.

A body is read as 0.36 reads it, and is translated if either 0.35 or 0.36 needs that.
"""

import json
from typing import Any

from dedup.requests.chat import Chat, Json

_BLOCKS = (
    *("text", "image", "tool_use", "tool_result", "tool_reference", "thinking", "redacted_thinking"),
    *("tool_addition", "tool_removal"),
)
_RESULT_BLOCKS = ("text", "image", "tool_reference")
TOOL_SEARCH = "tool_search"  # The function that stands for a client's search for tools.
_CUSTOM_INPUT = {"type": "string", "description": "The text payload for this tool."}  # 0.35 words it otherwise.
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": _CUSTOM_INPUT},
    "required": ["input"],
    "additionalProperties": False,
}


def function_tool(given: Json) -> Json:
    """A function as vLLM's request model dumps it: its known keys in a fixed order, of which three may be null."""
    function = {key: given.get(key) for key in ("name", "description", "parameters")}
    function |= {key: given[key] for key in ("strict", "defer_loading") if given.get(key) is not None}
    return {"type": "function", "function": function}


def custom_as_function(tool: Json) -> Json:
    """A custom tool as a function of one string. Its grammar, if it has one, ends the description."""
    function = tool | {"parameters": _CUSTOM_PARAMETERS}
    if _field(form := tool.get("format"), "type") == "grammar":
        rule = f"The `input` argument must match this {_field(form, 'syntax')} grammar:\n{_field(form, 'definition')}"
        function["description"] = f"{tool['description']}\n\n{rule}" if tool.get("description") else rule
    return function


def by_namespace(chat: Chat) -> list[Json]:
    """The tools, with those that were added to a namespace later next to its first ones."""
    groups: dict[str | int, list[Json]] = {}
    for position, tool in enumerate(chat.tools):
        origin = chat.tool_origins.get(tool["function"]["name"])
        groups.setdefault((origin and origin.namespace) or position, []).append(tool)
    return [tool for group in groups.values() for tool in group]


def search_result(tools: list[Json]) -> str:
    """The tools that a search has found, as its result's text. They are not added to the prompt's list of tools."""
    functions = (tool["function"] | {"type": "function"} for tool in tools)
    keys = ("name", "parameters", "type", "description")
    return "\n".join(json.dumps({k: f[k] for k in keys if f[k] is not None}, ensure_ascii=False) for f in functions)


def added_tool_names(body: Json) -> set[str]:
    """The deferred tools that a conversation of Anthropic's API has loaded since."""
    additions = (block.get("tool") for block in _blocks(body) if block.get("type") == "tool_addition")
    return {str(_field(tool, "name")) for tool in additions}


def template_kwargs(body: Json, api: str) -> Json:
    """The template's variables. vLLM switches thinking only by an effort, and passes the effort on too."""
    if api == "messages":
        is_off = _field(body.get("thinking"), "type") in ("disabled", "between_tools")
        effort = "none" if is_off else _field(body.get("output_config"), "effort")
    else:
        effort = _field(body.get("reasoning"), "effort") if api == "responses" else body.get("reasoning_effort")
    given = body["chat_template_kwargs"] if isinstance(body.get("chat_template_kwargs"), dict) else {}
    if effort:
        given = {"enable_thinking": effort != "none"} | given | {"reasoning_effort": effort}
    unset = () if api == "responses" else (None, "auto")
    return {name: value for name, value in given.items() if value not in unset}


def needs_translation(body: Json, api: str) -> bool:
    """Whether vLLM's own route for this API would refuse the body, or silently drop a tool or text from it."""
    tools = _objects(body.get("tools"))
    if api == "messages":
        blocks = _blocks(body)
        return (
            any(tool.get("type") not in (None, "custom") for tool in tools)
            or any(block.get("type") not in _BLOCKS for block in blocks)
            or any(part.get("type") not in _RESULT_BLOCKS for b in blocks for part in _objects(b.get("content")))
        )
    if api != "responses" or body.get("previous_response_id"):  # Only vLLM has the response that it names.
        return False
    items = _objects(body.get("input"))
    tools += [tool for item in items if item.get("type") == "additional_tools" for tool in _objects(item.get("tools"))]
    return (
        any(_field(tool.get("format"), "type") == "grammar" for tool in tools)
        or any(member.get("type") == "custom" for tool in tools for member in _objects(tool.get("tools")))
        or any(item.get("type") == "reasoning" and item.get("encrypted_content") for item in items)
        or any(item.get("role") == "assistant" and len(_objects(item.get("content"))) > 1 for item in items)
    )


def _blocks(body: Json) -> list[Json]:
    return [block for message in _objects(body.get("messages")) for block in _objects(message.get("content"))]


def _field(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None


def _objects(value: Any) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
