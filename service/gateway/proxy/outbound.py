"""Rewrites a client's request for a backend. Unknown fields are passed on; unknown headers are not."""

from collections.abc import Mapping
from typing import Any

from service.gateway.endpoints import CHAT, MESSAGES, RESPONSES, Endpoint
from service.protocol.lenient import as_object
from service.protocol.request import Json

# SGLang refuses a limit that is one token too high. It counts draft tokens too, and may render a longer prompt.
SGLANG_SLACK_TOKENS = 256
_LLAMA_CPP_LIMITS = ("n_predict", "max_completion_tokens", "max_tokens")  # llama.cpp reads these on any endpoint.
_PASSED_HEADERS = ("Anthropic-Version", "Anthropic-Beta", "OpenAI-Beta")


def passed_headers(headers: Mapping[str, str], request_id: str) -> dict[str, str]:
    passed = {name: value for name in _PASSED_HEADERS if (value := headers.get(name)) and value.isascii()}
    return passed | {"X-Request-Id": request_id}


def hides_usage(endpoint: Endpoint, body: Json) -> bool:
    """Whether the gateway must ask for a stream's usage to count it, and so must keep it from the client."""
    options = body.get("stream_options")
    unasked = options is None or (isinstance(options, dict) and not options.get("include_usage"))
    return endpoint.asks_for_usage and body.get("stream") is True and unasked


def asking_for_usage(body: Json) -> Json:
    return body | {"stream_options": as_object(body.get("stream_options")) | {"include_usage": True}}


def with_token_limit(endpoint: Endpoint, body: Json, room: int, default: int | None) -> Json:
    """The body with its reply limited to `room` tokens. `default` is the backend's limit if a request gives none."""
    names = (*endpoint.limit_fields, *_LLAMA_CPP_LIMITS)
    sent = _lowered(body, names, room)
    if isinstance(extra := sent.get("extra_params"), dict):  # llama.cpp lets these overwrite the request's own.
        sent["extra_params"] = _lowered(extra, names, room)
    if not any(name in sent for name in endpoint.limit_fields):
        sent[endpoint.limit_fields[0]] = min(room, default or room)
    budget = as_object(sent.get("thinking")).get("budget_tokens")
    if endpoint is MESSAGES and type(budget) is int and budget >= room:  # vLLM refuses one that is past `max_tokens`.
        sent["thinking"] = {"type": "adaptive"}
    return sent


def within_context(endpoint: Endpoint, body: Json, context: int, prompt_tokens: int, slack: int = 0) -> Json:
    """The body without a limit on its reply that the context has no room for, which engines refuse.

    Where the API allows it the limit is left out, so that the backend fills its context by its own, exact count.
    Elsewhere it is lowered, and leaves `slack` tokens of the room unused, but never more than half.
    """
    room = context - max(prompt_tokens, 1)
    if room < 1:  # The request has asked the backend to truncate its prompt.
        room = context - 1
    if endpoint not in (CHAT, RESPONSES):
        room -= min(slack, room // 2)
    if not (past := [name for name in endpoint.limit_fields if type(body.get(name)) is int and body[name] > room]):
        return body
    if endpoint in (CHAT, RESPONSES):
        return {name: value for name, value in body.items() if name not in past}
    return with_token_limit(endpoint, body, room, None)


def _lowered(fields: Json, names: tuple[str, ...], room: int) -> Json:
    """The fields with each of `names` as an integer of at most `room`. One that is null is left out."""
    return {
        name: _within(value, room) if name in names else value
        for name, value in fields.items()
        if name not in names or value is not None
    }


def _within(bound: Any, room: int) -> int:
    """Engines read "999" as 999, and -1 as unlimited. llama.cpp may take what it can't read as unlimited too."""
    try:
        return int(float(bound)) if 0 <= float(bound) < room else room
    except (TypeError, ValueError):
        return room
