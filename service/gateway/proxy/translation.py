"""Translates Anthropic's messages and OpenAI's Responses to chat and back, for a backend that lacks them."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import orjson

from dedup.requests.chat import Chat
from dedup.requests.translation import chat_fields
from service.gateway.endpoints import CHAT, RESPONSES, Endpoint
from service.gateway.proxy.readers import ReplyReader
from service.protocol.errors import ApiError
from service.protocol.events import error_event
from service.protocol.lenient import as_object, objects_in, parse_object
from service.protocol.parsing.pieces import Piece, Reasoning, ToolCall
from service.protocol.request import GenerationRequest, Json
from service.protocol.transcript import ChoiceUpdate, Finish, TextDelta, Transcript, WireFormat


def chat_body(request: GenerationRequest, model: str) -> Json:
    tools = request.tools
    chat = Chat(objects_in(request.prompts[0]), chat_template_kwargs=request.chat_template_kwargs)
    body: Json = {"model": model} | chat_fields(chat)
    body |= {name: value for name, value in request.sampling.items() if value is not None}
    if request.stream:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    if names := tools.callable_schemas():
        choice: Json | str = "required" if tools.required else "auto"
        offered = tools.offered
        if tools.required and tools.only and len(names) == 1:
            choice = {"type": "function", "function": {"name": next(iter(names))}}
        else:
            offered = [tool for tool in offered if tool["function"]["name"] in names]
        body |= {"tools": offered, "tool_choice": choice, "parallel_tool_calls": tools.parallel}
    if request.reply_schema is not None:
        schema = {"name": "reply", "schema": request.reply_schema}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    return body


@dataclass
class _PartialToolCall:
    identifier: str = ""
    name: str = ""
    arguments: str = ""

    def piece(self) -> Piece:
        """The finished call. As on the embedded server, one that was cut short comes back as text."""
        arguments = parse_object(self.arguments)
        if not arguments and "".join(self.arguments.split()) not in ("", "{}"):
            return self.arguments
        return ToolCall(self.name, arguments, self.identifier) if self.identifier else ToolCall(self.name, arguments)


class TranslatingReader(ReplyReader):
    """A reader that turns a backend's chat completion into a reply of the client's `endpoint`."""

    def __init__(self, endpoint: Endpoint, wire_format: WireFormat, transcript: Transcript) -> None:
        super().__init__(CHAT, 1)
        self.rewrites = True
        self._client_endpoint, self._format, self._transcript = endpoint, wire_format, transcript
        self._events_sent = 0
        self._calls: defaultdict[str, _PartialToolCall] = defaultdict(_PartialToolCall)
        self._last: Json = {}  # The choice that has the finish reason.

    def whole(self, document: Json, raw: bytes) -> bytes:
        super().whole(document, raw)
        self._add(document, "message")
        self._close()
        return orjson.dumps(self._format.whole(self._transcript))

    def ignores(self, events: bytes) -> bool:
        return False

    def event(self, raw: bytes) -> bytes:
        if self.failed or self.complete:
            return b""
        self._inspect(data := self._parse(raw))
        if self.failed:
            error = ApiError(502, "the backend failed during this reply")
            return error_event(error, self._client_endpoint.path, self._events_sent)
        update = self._add(data, "delta")
        return (self._written(update) if update else b"") + (self.end() if self.complete else b"")

    def end(self) -> bytes:
        super().end()
        is_due = self.complete and not self.failed and not self._transcript.complete
        return self._written(self._close()) if is_due else b""

    def _written(self, update: ChoiceUpdate) -> bytes:
        events = list(self._format.events(update, self._transcript))
        self._events_sent += len(events)
        if self._client_endpoint is RESPONSES:  # Its last event repeats the whole reply.
            self.held_bytes += sum(map(_text_length, update.pieces))
        update.choice.pieces[:] = update.choice.calls[:1]  # The stop reason needs no more of what has been sent.
        return b"".join(events)

    def _add(self, document: Json, field: str) -> ChoiceUpdate | None:
        choice = next(iter(objects_in(document.get("choices"))), {})
        said = as_object(choice.get(field))
        if choice.get("finish_reason"):
            self._last = choice
        for number, written in enumerate(objects_in(said.get("tool_calls"))):
            index, function = str(written.get("index", number)), as_object(written.get("function"))
            name, arguments = _text(function.get("name")), _text(function.get("arguments"))
            is_new, call = index not in self._calls, self._calls[index]
            self.held_bytes += len(orjson.dumps(written)) if is_new else len(name) + len(arguments)
            call.identifier = call.identifier or _text(written.get("id"))
            call.name += name
            call.arguments += arguments
        pieces: list[Piece] = []
        if reasoning := _text(said.get("reasoning") or said.get("reasoning_content")):
            pieces += self._transcript.add(0, Reasoning(reasoning)).pieces
        if text := _text(said.get("content")):
            released = self._transcript.add(0, TextDelta(text)).pieces
            self.held_bytes += len(text) - sum(map(_text_length, released))  # Held back, as it may be a tool call.
            pieces += released
        return ChoiceUpdate(self._transcript.choices[0], pieces, []) if pieces else None

    def _close(self) -> ChoiceUpdate:
        cut_short, stop_string = self._last.get("finish_reason") == "length", _text(self._last.get("stop_reason"))
        counts, calls = self.counts, [call.piece() for call in self._calls.values()]
        finish = Finish("length" if cut_short else "stop", stop_string or None, counts.generated or 0, counts, None)
        last = self._transcript.add(0, finish)
        last.choice.pieces += calls
        return ChoiceUpdate(last.choice, last.pieces + calls, [])


def _text_length(piece: Piece) -> int:
    return 0 if isinstance(piece, ToolCall) else len(piece if isinstance(piece, str) else piece.text)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else ""
