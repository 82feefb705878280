"""Reads one prompt from a file: plain text, or a request in JSON."""

import argparse
import json
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from dedup import DedupError, PromptError
from dedup.files import read_text
from dedup.planning.rendering import PromptArguments
from dedup.requests.chat import ENGINE_NAMES, Chat, EngineName, Json
from dedup.text.encoder import MAX_PROMPT_CHARACTERS
from service.protocol.conversation import whole_chat
from service.protocol.openai.requests import completion_prompts

_Rendered = TypeVar("_Rendered")


def add_engine(parser: argparse.ArgumentParser) -> None:
    summary = "render a request as this engine does; vllm is for a gateway before vLLM (default: embedded)"
    parser.add_argument("--for", dest="engine", choices=ENGINE_NAMES, help=summary)


def read_prompt(path: str, encoding: str | None) -> PromptArguments | Json:
    """The file's text or token IDs, or else the body that holds its conversation."""
    text = read_text(path, MAX_PROMPT_CHARACTERS, encoding)
    if (body := request_in(text, path)) is None:
        return PromptArguments(text)
    if holds_conversation(body):
        chat_in(body, path, "embedded")  # A bad body is refused before a tokenizer is loaded.
        return body
    if len(prompts := completion_prompts(body["prompt"])) > 1:
        raise DedupError(f"{path} holds {len(prompts)} prompts: give one")
    return PromptArguments(prompts[0], body.get("tools") or None)


def chat_in(body: Json, path: str, engine: EngineName) -> Chat:
    try:
        return whole_chat(body, engine=engine)
    except PromptError as error:
        raise PromptError(f"{path}: {error}") from None


def for_engine(render: Callable[[EngineName], _Rendered], engine: EngineName | None, path: str) -> _Rendered:
    """What `render` gives for an engine. If none was chosen, says so where the choice matters."""
    rendered = render(engine or "embedded")
    with suppress(PromptError):
        if engine is None and render("vllm") != rendered:
            print(f"{path}: vLLM renders this differently. For a gateway before it, give --for vllm.", file=sys.stderr)
    return rendered


def request_in(text: str, path: str) -> dict[str, Any] | None:
    """The request body that a file holds. JSON that is no request, such as a schema, is plain text like any other."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        if path.lower().endswith(".json"):
            raise DedupError(f"{path} is not valid JSON: {error}") from None
        return None
    if isinstance(document, list):
        first = document[0] if document else 0
        is_message = isinstance(first, dict) and "role" in first
        return {"messages": document} if is_message else {"prompt": document} if isinstance(first, int) else None
    if isinstance(document, dict) and (holds_conversation(document) or "prompt" in document):
        return document
    return None


def holds_conversation(body: dict[str, Any]) -> bool:
    given = body.get("input")
    has_items = isinstance(given, list) and any(isinstance(item, dict) and "role" in item for item in given)
    has_parts = isinstance(contents := body.get("contents"), list) and any(
        isinstance(content, dict) and "parts" in content for content in contents
    )
    return (
        "messages" in body
        or has_items
        or has_parts
        or ("input" in body and bool({"model", "instructions"} & body.keys()))
    )
