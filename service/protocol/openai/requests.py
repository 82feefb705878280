"""Parses the request bodies of OpenAI's chat and text completions."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field, SkipValidation

from service.protocol.bodies import (
    BodyPart,
    ConversationBody,
    Count,
    Items,
    RequestBody,
    StopString,
    StopStrings,
    Switch,
)
from service.protocol.conversation import conversation_request
from service.protocol.ignored import ignored_names
from service.protocol.openai.parts import ContentPart, EarlierCall
from service.protocol.request import GenerationRequest, Json, Prompt, Tools
from service.protocol.validation import refusal, validated

# The limit on a chat reply whose request gives none.
DEFAULT_CHAT_TOKENS = 4096
MAX_CHOICES = 16
_TOKEN_ID = re.compile(r"[0-9]{1,9}")

Penalty = Annotated[float, Field(ge=-2, le=2)]
Alternatives = Annotated[int, Field(ge=0, le=20)]


class StreamOptions(BodyPart):
    """What a stream reports beside the text."""

    include_usage: bool = False


class SamplingBody(RequestBody):
    """The fields that chat and text completions share."""

    stop: StopString | StopStrings = Field([])
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=1024)
    ignore_eos: bool = False
    stream_options: StreamOptions = StreamOptions()
    echo: Literal[False] = False
    store: Switch = Field(False, description="It is ignored, since no reply is stored.")

    def completion_sampling(self, max_tokens: int, top_logprobs: int | None) -> Json:
        if not all(_TOKEN_ID.fullmatch(token) for token in self.logit_bias):
            raise refusal("logit_bias", "its keys must be token IDs")
        return self.sampling(
            max_tokens=max_tokens,
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop),
            top_logprobs=top_logprobs,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()} or None,
            ignore_eos=self.ignore_eos,
        )


class CompletionBody(SamplingBody):
    """The body of /v1/completions."""

    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    max_tokens: Count = 16
    logprobs: Alternatives | None = None
    best_of: Count | None = Field(None, description="Only if it equals n.")
    suffix: Literal[""] = ""


class OpenAIMessage(BodyPart):
    """One turn of the conversation. Its content is text, or a list of text parts."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: SkipValidation[str | list[ContentPart] | None] = None
    name: str | None = None
    tool_calls: SkipValidation[list[EarlierCall]] = Field([])
    tool_call_id: str | None = None
    reasoning_content: SkipValidation[str | None] = None


class FunctionName(BodyPart):
    """A function, by its name."""

    name: str = Field(min_length=1)


class Function(FunctionName):
    """A function, with the JSON schema of its arguments."""

    description: str = ""
    parameters: Json = Field({})


class OpenAITool(BodyPart):
    """A function, a custom tool that takes free text, or a provider's own tool, which is ignored."""

    type: Literal["function", "custom"] | str = "function"
    function: Function | None = None


class NamedChoice(BodyPart):
    """A tool choice that forces a call of one tool."""

    type: Literal["function", "custom"] = "function"
    function: FunctionName | None = None
    custom: FunctionName | None = None


class FormatSchema(BodyPart):
    """The JSON schema that the reply must match."""

    schema_: Json = Field({}, alias="schema")


class ResponseFormat(BodyPart):
    """Whether the reply is free text, any JSON object, or JSON of a given schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: FormatSchema | None = None


class ChatBody(SamplingBody, ConversationBody):
    """The body of /v1/chat/completions."""

    messages: Items[OpenAIMessage] = Field(min_length=1)
    max_completion_tokens: Count | None = None
    max_tokens: Count = DEFAULT_CHAT_TOKENS
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Items[OpenAITool] = Field([])
    tool_choice: Literal["none", "auto", "required", "any"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat(type="text")
    modalities: Items[Literal["text"]] = Field([])
    add_generation_prompt: Literal[True] = True


def completion_prompts(prompt: Any) -> list[Prompt]:
    """The prompts in a completion's `prompt` field, which holds one text or list of token IDs, or a list of those."""
    return prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]


def parse_completion(raw: Json) -> GenerationRequest:
    body = validated(CompletionBody, raw)
    if body.best_of not in (None, body.n):
        raise refusal("best_of", "it is supported only where it equals n")
    if isinstance(form := raw.get("response_format"), dict) and form.get("type") != "text":
        raise refusal("response_format", "this option is supported only in chat completions")
    prompts = completion_prompts(body.prompt)
    if len(prompts) * body.n > MAX_CHOICES:
        raise refusal("prompt", f"the number of prompts times n must be at most {MAX_CHOICES}")
    return GenerationRequest(
        prompts,
        body.completion_sampling(body.max_tokens, body.logprobs),
        reuse=body.reuse,
        tolerance=body.tolerance,
        choices_per_prompt=body.n,
        logprobs=body.logprobs is not None,
        stream=body.stream,
        stream_usage=body.stream_options.include_usage,
        ignored=ignored_names(CompletionBody, raw),
    )


def parse_chat(raw: Json) -> GenerationRequest:
    body = validated(ChatBody, raw)
    if body.top_logprobs and not body.logprobs:
        raise refusal("top_logprobs", "it needs logprobs to be true")
    for number, tool in enumerate(body.tools):
        if tool.type == "function" and tool.function is None:
            raise refusal(f"tools[{number}].function", "field required")
    return conversation_request(
        raw,
        body,
        "chat",
        _tool_choice(body),
        body.completion_sampling(body.max_completion_tokens or body.max_tokens, body.top_logprobs),
        reply_schema=_reply_schema(body.response_format),
        choices_per_prompt=body.n,
        logprobs=body.logprobs,
        stream_usage=body.stream_options.include_usage,
    )


def _tool_choice(body: ChatBody) -> Tools:
    if isinstance(choice := body.tool_choice, str):
        return Tools(required=choice in ("required", "any"), parallel=body.parallel_tool_calls)
    named = choice.function or choice.custom
    return Tools(required=True, only=(named.name,) if named else (), parallel=body.parallel_tool_calls)


def _reply_schema(response_format: ResponseFormat) -> Json | None:
    if response_format.type == "text":
        return None
    if response_format.type == "json_object":
        return {"type": "object"}
    if response_format.json_schema is None:
        raise refusal("response_format.json_schema", "field required")
    return response_format.json_schema.schema_
