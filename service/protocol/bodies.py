"""The parts that OpenAI's and Anthropic's request bodies have in common."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, SkipValidation, model_validator

from dedup.requests.options import Reuse
from service.protocol.request import Json

Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]  # Or each wrong item of a long list would cost an error.
StopString = Annotated[str, Field(min_length=1, max_length=1024)]
StopStrings = Annotated[Items[StopString], Field(max_length=16)]
Count = Annotated[int, Field(ge=1)]
Switch = Literal[False, True]  # A released schema has `false` as an enum's member, and a generated client may name it.
_UNLESS_THE_MODEL_S = "The default applies only if the model's generation config sets none."

# Options of OpenAI and of other engines. A client that sends one would take a reply without it for a reply with it.
_CHANGING_THE_REPLY = (
    *("functions", "function_call", "audio", "prompt_logprobs", "use_beam_search", "include_stop_str_in_output"),
    *("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar", "structural_tag"),
    *("grammar", "json_schema", "regex", "ebnf", "stop_token_ids", "bad_words", "allowed_token_ids"),
    *("chat_template", "continue_final_message", "documents", "previous_input_messages", "truncate_prompt_tokens"),
    *("prompt_embeds", "input_embeds", "input_ids", "lora", "lora_path", "logits_processors", "custom_logit_processor"),
)


class BodyPart(BaseModel):
    """The base of every object in a request body.

    Null means absent. Unknown keys are ignored, since clients send back whatever an earlier reply held.
    """

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class Metadata(BodyPart):
    """Says who the end user is."""

    user_id: str | None = None


class RequestBody(BodyPart):
    """The base of every request body. A field that it does not declare is ignored, unless it is among `refused`."""

    refused: ClassVar[Mapping[str, str]] = dict.fromkeys(_CHANGING_THE_REPLY, "this option is not supported")

    model: str = Field("", description="Any name is served by the one model.")
    reuse: Reuse | None = Field(None, description="Within what the tenant is allowed.")
    tolerance: float | None = Field(None, gt=0, le=1, description="For blend. It counts if it is below the server's.")
    user: str | None = Field(None, description="Narrows the caller's private cache.")
    prompt_cache_key: str | None = Field(None, description="Narrows the caller's private cache.")
    cache_salt: str | None = Field(None, description="Narrows the caller's private cache.")
    metadata: SkipValidation[Metadata | None] = Field(
        None, description="Its user_id narrows the caller's private cache."
    )
    arrange: bool | None = Field(None, description="False declines the arranging that the tenant's policy turns on.")
    stream: bool = False
    temperature: float = Field(1.0, ge=0, le=2, description=_UNLESS_THE_MODEL_S)
    top_p: float = Field(1.0, ge=0, le=1, description=_UNLESS_THE_MODEL_S)
    top_k: int = Field(0, ge=-1, description=f"0 and -1 turn it off. {_UNLESS_THE_MODEL_S}")
    min_p: float = Field(0.0, ge=0, le=1, description=_UNLESS_THE_MODEL_S)
    repetition_penalty: float = Field(1.0, gt=0, description=_UNLESS_THE_MODEL_S)
    min_tokens: int = Field(0, ge=0)
    seed: int | None = None

    def sampling(self, **more: Any) -> Json:
        """The sampling options that the request sets, in the engine's terms."""
        names = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "min_tokens"}
        options = {name: getattr(self, name) for name in sorted(names & self.model_fields_set)}
        if "top_k" in options and self.top_k <= 0:
            options["top_k"] = None
        if self.top_p == 0:
            options |= {"temperature": 0.0, "top_p": 1.0}
        if self.seed is not None:
            options["seed"] = self.seed % 2**64
        return options | {name: value for name, value in more.items() if value is not None}


class Thinking(BodyPart):
    """Switches the model's thinking on or off. `adaptive`, or no type at all, leaves it to the model."""

    type: Literal["enabled", "disabled", "adaptive"] | str = "disabled"


class ReasoningSetting(BodyPart):
    """Switches the model's thinking on or off, by the fields that are given. Of the efforts, only `none` differs."""

    enabled: Switch = False
    effort: str | None = None


class ConversationBody(RequestBody):
    """The base of the bodies that hold a conversation, which `dedup.requests` reads and checks."""

    tools: Items[Any] = Field([])
    thinking: Thinking | None = None
    reasoning: ReasoningSetting | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = Field({}, description="Variables for the chat template, such as enable_thinking.")
