"""Recognises a backend's refusals: of a route that it lacks, and of a long prompt, which is reworded for agents."""

import re

from dedup.errors import PromptTooLongError
from service.protocol.errors import ApiError
from service.protocol.lenient import as_object, parse_object

_CODE = "context_length_exceeded"
_TOO_LONG = re.compile(
    r"maximum context length|maximum model length"  # vLLM, SGLang and OpenAI.
    r"|exceeds the (?:available context size|maximum allowed length|context window)"  # llama.cpp, SGLang, OpenAI.
    r"|prompt exceeds the KV memory budget"  # SGLang's scheduler.
    r"|longer than the model's context length"  # SGLang's earlier releases.
    r"|(?:prompt|input) is too long",
    re.IGNORECASE,
)
_SEARCHED = 200  # Characters. Further on, an error may quote the request.


def too_long(facts: str, param: str | None, counts: tuple[int, int] | None = None) -> ApiError:
    return ApiError(400, str(PromptTooLongError(facts, counts)), param=param, code=_CODE)


def message_of(raw: bytes) -> str:
    """The message in an engine's error, whose shapes differ."""
    document = parse_object(raw)
    error = document.get("error")
    said = error if isinstance(error, str) else as_object(error).get("message")
    return next((text for text in (said, document.get("message"), document.get("detail")) if isinstance(text, str)), "")


def is_unknown_route(status: int, raw: bytes) -> bool:
    """Whether an error is a web framework's for a route that it lacks, and not an engine's for a missing object."""
    return status in (405, 501) or (status == 404 and message_of(raw) in ("", "Not Found", "File Not Found"))


def as_too_long(raw: bytes, param: str | None = None) -> ApiError | None:
    """The gateway's own refusal, if the backend's error says that the prompt is too long."""
    error, said = as_object(parse_object(raw).get("error")), message_of(raw)
    is_named = error.get("code") == _CODE or error.get("type") == "exceed_context_size_error"
    if not (is_named or _TOO_LONG.search(said[:_SEARCHED])):
        return None
    return too_long(said.removeprefix("prompt is too long: "), param)
