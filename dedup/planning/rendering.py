"""Turns a request's `Chat` into the prompt that its engine would write.

The embedded server rewrites what a template can't render. vLLM does not, but has a few steps of its own.
"""

import json
from dataclasses import replace
from typing import Any, NamedTuple

from dedup.errors import PromptError
from dedup.requests.chat import Chat, Json
from dedup.text.messages import Message, text_of
from dedup.text.template import ChatTemplate

_MARK = "xMARKx"
_SYSTEM, _USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}


class PromptArguments(NamedTuple):
    """What `Planner.plan` and `PromptEncoder.encode` take under these names."""

    prompt: Any
    tools: list[Json] | None = None
    chat_template_kwargs: Json | None = None


def prompt_of(chat: Chat, template: ChatTemplate) -> PromptArguments:
    if chat.engine == "vllm":
        return PromptArguments(_as_vllm_renders(chat, template))
    return PromptArguments(chat.messages, chat.tools or None, chat.chat_template_kwargs)


def opening_of(chat: Chat, template: ChatTemplate) -> str:
    """The text that starts every prompt in which a user speaks after the chat's messages."""
    if chat.engine != "vllm":
        return template.opening(chat.messages, chat.tools or None, chat.chat_template_kwargs)
    asked = replace(chat, messages=[*chat.messages, {"role": "user", "content": _MARK}])
    return _as_vllm_renders(asked, template).rpartition(_MARK)[0]


def _as_vllm_renders(chat: Chat, template: ChatTemplate) -> str:
    messages = chat.messages
    has_late_system = any(message["role"] == "system" for message in messages[1:])
    if chat.api == "messages" and has_late_system and not template.has_trait(_takes_a_late_system_message):
        messages = _with_one_system_message(messages, "")
    has_developer = any(message["role"] == "developer" for message in messages)
    if has_developer and not any(f"{quote}developer{quote}" in template.source for quote in "'\""):
        messages = _with_one_system_message(messages, "\n\n")
    as_parts = template.has_trait(_loops_over_parts)
    written = [_for_template(message, as_parts) for message in messages]
    return template.render_as_given(written, chat.tools or None, chat.chat_template_kwargs)


def _with_one_system_message(messages: list[Json], separator: str) -> list[Json]:
    texts = [text_of(message) for message in messages if message["role"] in ("system", "developer")]
    others = [message for message in messages if message["role"] not in ("system", "developer")]
    return [{"role": "system", "content": separator.join(filter(None, texts))}, *others]


def _for_template(message: Json, as_parts: bool) -> Json:
    content = message["content"]
    texts = [content] if isinstance(content, str) else [part["text"] for part in content]
    if as_parts and message["role"] != "tool":
        message = message | {"content": [{"type": "text", "text": text} for text in texts if text]}
    else:
        message = message | {"content": "\n".join(filter(None, texts))}
    if "reasoning_content" in message:
        message["reasoning"] = message["reasoning_content"]
    if "tool_calls" in message:
        message["tool_calls"] = list(map(_with_arguments_as_object, message["tool_calls"]))
    return message


def _with_arguments_as_object(call: Json) -> Json:
    if isinstance(arguments := call["function"]["arguments"], str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            arguments = None
    return call | {"function": call["function"] | {"arguments": arguments if isinstance(arguments, dict) else {}}}


def _takes_a_late_system_message(template: ChatTemplate) -> bool:
    return bool(_probe(template, [_SYSTEM, _USER, _SYSTEM, _USER]))


def _loops_over_parts(template: ChatTemplate) -> bool:
    """Whether the template writes the text of each part. One that only prints a list would escape the newline."""
    parts = [{"type": "text", "text": "Hello"}, {"type": "text", "text": f"{_MARK}\n{_MARK}"}]
    return f"{_MARK}\n{_MARK}" in _probe(template, [{"role": "user", "content": parts}])


def _probe(template: ChatTemplate, messages: list[Message]) -> str:
    try:
        return template.render_as_given(messages, None)
    except PromptError:
        return ""
