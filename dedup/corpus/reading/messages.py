"""Brings the messages of every API into OpenAI's chat form, with text for content."""

import hashlib
import json
import re
from types import MappingProxyType
from typing import Any

from dedup.corpus.reading.decoding import as_object, embedded, encode
from dedup.corpus.reading.fields import Fields, is_blank
from dedup.corpus.reading.records import Json, RecordError

_CHAT_ROLES = ("user", "assistant", "system", "tool")
_ROLES = MappingProxyType(
    {
        **dict.fromkeys(("system", "developer"), "system"),
        **dict.fromkeys(("user", "human"), "user"),
        **dict.fromkeys(("assistant", "gpt", "chatgpt", "ai", "model", "bot", "bing", "bard"), "assistant"),
        **dict.fromkeys(("tool", "function", "observation", "function_response", "ipython"), "tool"),
        "function_call": "assistant",
    }
)
_TEXTS = ("text", "input_text", "output_text", None)
_CALLS = ("tool_use", "tool_call", "function_call", "custom_tool_call")
_RESULTS = ("tool_result", "tool_call_response", "function_call_output", "custom_tool_call_output")


def is_message(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    fields = Fields(item)
    return fields.has("role") or fields.has("from") or item.get("type") in (*_CALLS, *_RESULTS, "human", "system")


def chat_messages(items: list[Any], system: Any = None) -> list[Json]:
    """`system` is a string or parts that the API takes beside the messages."""
    messages = []
    if system and (instructions := _text(system)):
        messages.append({"role": "system", "content": instructions})
    for item in items:
        if type(item) is not dict:
            raise RecordError("a message is not an object")
        if len(item) == 2 and type(item.get("content")) is str and item.get("role") in _CHAT_ROLES:
            messages.append(item)
        elif message := _openai_tool_message(item):
            messages.append(message)
        else:
            _add(messages, item)
    if len(messages) > 1 and system and messages[0] == messages[1]:  # Some tracers record it in both places.
        del messages[0]
    return messages


def _openai_tool_message(item: Json) -> Json | None:
    """A shortcut past `_add` for calls and results that are in form already, which fill agents' logs."""
    role, content = item.get("role"), item.get("content")
    if role == "tool" and type(content) is str and type(call_id := item.get("tool_call_id")) is str and call_id:
        return {"role": role, "content": content, "tool_call_id": call_id}
    has_text = type(content) is str or (content is None and "parts" not in item and "contents" not in item)
    if role == "assistant" and has_text and type(calls := item.get("tool_calls")) is list and calls:
        return {"role": role, "content": content or "", "tool_calls": [_call(call) for call in calls]}
    return None


def _add(messages: list[Json], item: Json) -> None:
    fields = Fields(item)
    kind = item.get("type")
    speaker = fields.get("role") or fields.get("from") or (kind if kind in ("human", "ai", "system", "tool") else None)
    if speaker is None:
        _add_item(messages, item)
        return
    speaker = str(speaker).strip().lower()
    if speaker not in _ROLES:
        raise RecordError("a message has an unknown role")
    role = _ROLES[speaker]
    content = _first(fields, "content", "parts", "contents", "value", "text")
    calls = _calls(fields)
    if speaker == "function_call" and isinstance(called := embedded(content), dict | list):
        content, calls = None, [_call(call) for call in (called if isinstance(called, list) else [called])]
    elif content is None and kind not in (None, "message") and not calls:
        content = _placeholder(item)

    texts, count = [], len(messages)
    for part in content if isinstance(content, list) else [] if content is None else [content]:
        part_kind = part.get("type") if isinstance(part, dict) else None
        if part_kind in _CALLS:
            calls.append(_call(part))
        elif part_kind in _RESULTS:
            messages.append(_result(part))
        else:
            texts.append(_text(part, data=role == "tool"))
    if texts or calls or len(messages) == count:
        message: Json = {"role": role, "content": "\n".join(texts)}
        if calls:
            message["tool_calls"] = calls
        if call_id := fields.get("tool_call_id"):
            message["tool_call_id"] = str(call_id)
        messages.append(message)


def _add_item(messages: list[Json], item: Json) -> None:
    """An item of the Responses API, which lists the parts of an assistant's turn one by one."""
    kind = item.get("type")
    if not isinstance(kind, str):
        raise RecordError("a message has no role")
    if kind in _RESULTS:
        messages.append(_result(item))
    elif kind.endswith("_output"):
        messages.append({"role": "tool", "content": _placeholder(item)})
    elif kind in _CALLS:
        turn = (
            messages.pop() if messages and messages[-1]["role"] == "assistant" else {"role": "assistant", "content": ""}
        )
        messages.append({**turn, "tool_calls": [*turn.get("tool_calls", ()), _call(item)]})
    else:
        is_input = kind == "text" or kind.startswith("input_")
        messages.append({"role": "user" if is_input else "assistant", "content": _text(item)})


def _first(fields: Fields, *names: str) -> Any:
    return next((value for name in names if (value := fields.get(name)) is not None), None)


def _calls(message: Fields) -> list[Json]:
    calls = embedded(message.get("tool_calls")) or as_object(message.get("additional_kwargs")).get("tool_calls")
    if not calls or is_blank(calls):
        calls = [call] if (call := message.get("function_call")) else []
    if not isinstance(calls, list):
        raise RecordError("a message's tool calls are not a list")
    return [_call(call) for call in calls]


def _call(call: Any) -> Json:
    if not isinstance(call, dict):
        raise RecordError("a tool call is not an object")
    match call:
        case {"id": str(call_id), "function": {"name": str(name), "arguments": str(text)}}:
            return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}
    outer = Fields(as_object(call.get("tool_call")) or call)
    inner = Fields(called) if isinstance(called := outer.get("function"), dict) else outer
    arguments = _first(inner, "arguments", "input", "args")
    if not isinstance(arguments, str):
        arguments = encode({} if arguments is None else arguments)
    function = {"name": str(inner.get("name") or ""), "arguments": arguments}
    return {"id": str(_first(outer, "call_id", "id") or ""), "type": "function", "function": function}


def _result(part: Json) -> Json:
    fields = Fields(part)
    message = {"role": "tool", "content": _text(_first(fields, "content", "output", "response", "result"), data=True)}
    if call_id := _first(fields, "tool_use_id", "call_id", "id"):
        message["tool_call_id"] = str(call_id)
    return message


def _text(content: Any, data: bool = False) -> str:
    """With `data`, as in a tool's result, JSON that is no part is text for the model to read."""
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        if data and not all(isinstance(part, dict) and "type" in part for part in content):
            return encode(content)
        return "\n".join(_text(part) for part in content)
    if not isinstance(content, dict):
        return "" if content is None else encode(content)
    fields = Fields(as_object(content.get("message_content")) or content)
    kind = fields.get("type")
    if data and kind is None:
        return encode(content)
    if kind in _TEXTS and isinstance(text := _first(fields, "text", "content"), str):
        return text
    return _placeholder(fields.data)


def _placeholder(part: Json) -> str:
    # Clients move the cache marker from turn to turn, and the model never sees it.
    identity = json.dumps({key: value for key, value in part.items() if key != "cache_control"}, sort_keys=True)
    kind = part.get("type")
    label = kind if isinstance(kind, str) and re.fullmatch(r"\w{1,40}", kind) else "part"
    return f"[{label} {hashlib.sha256(identity.encode()).hexdigest()[:16]}]"
