"""Recognises prompts that a logger cut or hid, and names the setting to change."""

import re
from typing import Any

from dedup.corpus.reading.decoding import encode
from dedup.corpus.reading.records import Json, Prompt, RecordError

LITELLM_CUT = "LiteLLM cut long strings, by default at 2,048 characters: raise MAX_STRING_LENGTH_PROMPT_IN_DB."
LITELLM_NOT_STORED = "LiteLLM stored no prompt: set store_prompts_in_spend_logs to true in general_settings."
LITELLM_REDACTED = "LiteLLM redacted the prompt: set turn_off_message_logging to false."
OPENINFERENCE_HIDDEN = (
    "OpenInference hid the prompt: unset OPENINFERENCE_HIDE_INPUTS, OPENINFERENCE_HIDE_INPUT_MESSAGES "
    "and OPENINFERENCE_HIDE_INPUT_TEXT."
)
OPENINFERENCE_IMAGES = (
    "OpenInference hid images, so they look alike: unset OPENINFERENCE_HIDE_INPUT_IMAGES "
    "and raise OPENINFERENCE_BASE64_IMAGE_MAX_LENGTH."
)
OTEL_NOT_CAPTURED = (
    "The span holds no prompt: set OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT so that content goes on spans."
)
OTEL_CUT = "OpenTelemetry cut the messages attribute: raise OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT."
OTEL_DROPPED = "OpenTelemetry dropped attributes, which may be messages: raise OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT."
LANGFUSE_DROPPED = "Langfuse's SDK dropped a large input: raise LANGFUSE_MAX_EVENT_SIZE_BYTES."
LANGFUSE_CUT = "Langfuse cut the input to a preview: export it in full, or raise LANGFUSE_SERVER_SIDE_IO_CHAR_LIMIT."
SERVER_HISTORY = (
    "The provider holds the earlier turns (previous_response_id or conversation): log requests with their whole input."
)
REDACTED = "__REDACTED__"

_LITELLM_REDACTED = "redacted-by-litellm"
_LANGFUSE_DROPPED = "<truncated due to size exceeding limit>"
_LITELLM_CUT = re.compile(r"\(litellm_truncated skipped \d+ chars|\.\.\. \(truncated \d+ chars\)\"")


class LostPromptError(RecordError):
    """A request whose prompt the logger kept nothing of. The message is one of this module's sentences."""


def require_content(prompt: Prompt) -> None:
    """Refuse a prompt in which a marker stands for the text, since all such prompts would look shared."""
    items: list[Any] = [prompt] if isinstance(prompt, str) else prompt if isinstance(prompt[0], dict) else []
    for item in items:
        text = item if isinstance(item, str) else item["content"]
        if text == _LITELLM_REDACTED:
            raise LostPromptError(LITELLM_REDACTED)
        if text == _LANGFUSE_DROPPED:
            raise LostPromptError(LANGFUSE_DROPPED)
        if text.startswith(REDACTED):
            raise LostPromptError(OPENINFERENCE_HIDDEN)


def may_be_cut(record_text: str) -> bool:
    """A quick test that spares most records the slow one below."""
    return "truncated " in record_text


def cut_by_litellm(prompt: Prompt, tools: list[Json] | None) -> bool:
    return bool(_LITELLM_CUT.search(encode([prompt, tools])))
