"""Replies in the shapes in which vLLM writes them, for each API."""

from typing import NamedTuple

import orjson

from service.protocol.events import event
from service.protocol.request import Json

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
_ID, _WORD = "0123456789abcdef", " word"


class Reply(NamedTuple):
    """A reply of one word, whole and as a stream, and the event that carries each further word."""

    whole: bytes
    start: bytes
    word: bytes
    end: bytes


def _named(*events: Json) -> bytes:
    return b"".join(event(data, data["type"]) for data in events)


def _chat() -> Reply:
    head = {"id": f"chatcmpl-{_ID}", "object": "chat.completion.chunk", "created": 1_800_000_000, "model": "instant"}
    usage = {"prompt_tokens": 40, "total_tokens": 41, "completion_tokens": 1}

    def choices(finish: str | None = None, **said: Json) -> Json:
        return head | {"choices": [{"index": 0, **said, "logprobs": None, "finish_reason": finish, "token_ids": None}]}

    whole = choices("stop", message={"role": "assistant", "content": _WORD}) | {"usage": usage}
    end = event(choices("stop", delta={"content": _WORD})) + event(head | {"choices": [], "usage": usage})
    start, word = event(choices(delta={"role": "assistant", "content": ""})), event(choices(delta={"content": _WORD}))
    return Reply(orjson.dumps(whole), start, word, end + b"data: [DONE]\n\n")


def _messages() -> Reply:
    head = {"id": f"msg_{_ID}", "type": "message", "role": "assistant", "model": "instant"}
    usage = {"input_tokens": 40, "output_tokens": 1}
    start = _named(
        {"type": "message_start", "message": head | {"content": [], "usage": usage}},
        {"type": "content_block_start", "content_block": {"type": "text", "text": ""}, "index": 0},
    )
    word = _named({"type": "content_block_delta", "delta": {"type": "text_delta", "text": _WORD}, "index": 0})
    end = _named(
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage},
        {"type": "message_stop"},
    )
    whole = head | {"content": [{"type": "text", "text": _WORD}], "stop_reason": "end_turn", "usage": usage}
    return Reply(orjson.dumps(whole), start, word, word + end)


def _responses() -> Reply:
    head = {"id": f"resp_{_ID}", "object": "response", "created_at": 1_800_000_000, "model": "instant", "output": []}
    item = {"id": f"msg_{_ID}", "type": "message", "role": "assistant", "content": []}
    place = {"content_index": 0, "item_id": item["id"], "output_index": 0, "sequence_number": 4}
    said = item | {"content": [{"type": "output_text", "text": _WORD}]}
    whole = head | {"output": [said], "usage": {"input_tokens": 40, "output_tokens": 1, "total_tokens": 41}}
    start = _named(
        {"type": "response.created", "response": head},
        {"type": "response.in_progress", "response": head},
        {"type": "response.output_item.added", "item": item, "output_index": 0},
    )
    word = _named({"type": "response.output_text.delta", "delta": _WORD, "logprobs": [], **place})
    end = _named(
        {"type": "response.output_item.done", "item": said, "output_index": 0},
        {"type": "response.completed", "response": whole},
    )
    return Reply(orjson.dumps(whole), start, word, word + end)


REPLIES = {CHAT: _chat(), MESSAGES: _messages(), RESPONSES: _responses()}
