"""Renders chat messages through the tokenizer's own template."""

import inspect
import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from jinja2 import TemplateError

from dedup.errors import PromptError
from dedup.identity import digest
from dedup.text import probes, rewrites
from dedup.text.messages import (
    Message,
    TemplateKwargs,
    Tool,
    require_bounded,
    require_messages,
    require_tools,
    require_variables,
)
from dedup.text.probes import MARK
from dedup.text.rewrites import Messages

Tools = Sequence[Tool] | None

_USER: Message = {"role": "user", "content": "Hello"}
_TOOL: Tool = {
    "type": "function",
    "function": {"name": MARK, "description": "", "parameters": {"type": "object", "properties": {}}},
}
_RENDERER_NAMES = ("self", "messages", "conversations")  # Taken inside `apply_chat_template`.
_REFUSALS = (TemplateError, TypeError, ValueError, LookupError, ArithmeticError, AttributeError)
_TOO_DEEP = "the messages or tools are nested too deeply"


class Fitted(NamedTuple):
    """A conversation in a form that the template renders whole, and that rendering."""

    messages: Messages
    tools: Tools
    text: str


class ChatTemplate:
    """A tokenizer's chat template, probed once for what it supports.

    A conversation that it would refuse, or render with a text left out, is first rewritten. `header` is what it writes
    before the first message's content.
    """

    def __init__(self, loaded: Any) -> None:
        self._loaded = loaded
        source = loaded.chat_template
        self.source = str(source or "")
        self.fingerprint = digest(template=json.dumps(source, sort_keys=True))[:32] if source else None
        # Such a tokenizer encodes special tokens that a user quotes as plain text, which rendered text can't express.
        self.needs_own_encoding = bool(getattr(loaded, "sanitize_control_tokens", False))
        # A special token is written once a message, so a long stand-in for one would multiply the prompt's size.
        arguments = inspect.signature(type(loaded).apply_chat_template).parameters
        self._reserved = frozenset([*arguments, *_RENDERER_NAMES, *loaded.SPECIAL_TOKENS_ATTRIBUTES])

        self._traits: dict[Callable[[ChatTemplate], bool], bool] = {}
        self._place_reasoning: probes.Rewrite = list
        self.knows_tools = MARK in (self._try([_USER], [_TOOL]) or "")
        self._knows_calls = "tool_calls" in self.source
        as_part = self._try([{"role": "user", "content": [{"type": "text", "text": MARK}]}])
        self._knows_parts = as_part == self._try([{"role": "user", "content": MARK}])
        self.header = self._find_header()
        # A tokenizer may have another template for prompts with tools.
        bare, with_tools = self._try, partial(self._try, tools=[_TOOL] if self.knows_tools else None)
        self._place_reasoning = probes.find_reasoning_form(with_tools, self._knows_parts)
        self._remedies = {False: probes.find_remedy(bare), True: probes.find_remedy(with_tools)}

    def has_trait(self, probe: "Callable[[ChatTemplate], bool]") -> bool:
        """What `probe` finds out about this template. It runs only the first time."""
        if probe not in self._traits:
            self._traits[probe] = probe(self)
        return self._traits[probe]

    def render(self, messages: Messages, tools: Tools, chat_template_kwargs: TemplateKwargs | None = None) -> str:
        """The prompt's text, ending where the assistant's reply begins."""
        return self.fit(messages, tools, chat_template_kwargs).text

    def render_as_given(self, messages: Messages, tools: Tools, variables: TemplateKwargs | None = None) -> str:
        """The prompt's text with nothing rewritten, as other engines render it. The template may leave text out."""
        self._require_renderable(messages, tools, variables or {})
        try:
            return str(self._apply(messages, tools, variables, places_reasoning=False))
        except _REFUSALS as error:
            raise _cannot_render(error) from None
        except RecursionError:
            raise PromptError(_TOO_DEEP) from None

    def encode(self, messages: Messages, tools: Tools, chat_template_kwargs: TemplateKwargs | None = None) -> list[int]:
        messages, tools, _ = self.fit(messages, tools, chat_template_kwargs)
        try:
            return list(self._apply(messages, tools, chat_template_kwargs, tokenize=True))
        except _REFUSALS as error:
            raise _cannot_render(error) from None

    def opening(self, messages: Messages, tools: Tools, chat_template_kwargs: TemplateKwargs | None = None) -> str:
        """The text that starts every prompt in which a user speaks after `messages`."""
        # The last mark is ours, whatever the messages hold.
        text = self.render([*messages, {"role": "user", "content": MARK}], tools, chat_template_kwargs)
        return text.rpartition(MARK)[0]

    def fit(self, messages: Messages, tools: Tools, chat_template_kwargs: TemplateKwargs | None = None) -> Fitted:
        """The least rewritten form of a conversation that the template renders whole. Raises `PromptError` if none."""
        variables = {} if chat_template_kwargs is None else chat_template_kwargs
        self._require_renderable(messages, tools, variables)
        try:
            return self._fit(messages, tools, variables)
        except PromptError:
            raise
        except _REFUSALS as error:
            raise _cannot_render(error) from None
        except RecursionError:
            raise PromptError(_TOO_DEEP) from None

    def _require_renderable(self, messages: Messages, tools: Tools, variables: TemplateKwargs) -> None:
        if self.fingerprint is None:
            raise PromptError("this tokenizer has no chat template: give the prompt as a string or as token IDs")
        require_messages(messages)
        if tools is not None:
            require_tools(tools)
        require_variables(variables, self._reserved)
        require_bounded(messages, tools, variables)

    def _fit(self, messages: Messages, tools: Tools, variables: TemplateKwargs) -> Fitted:
        if not self._knows_parts:
            messages = rewrites.with_parts_joined(messages)
        has_tools_as_text = False
        if tools and not self.knows_tools:
            messages, tools, has_tools_as_text = rewrites.with_tools_as_text(messages, tools), None, True
        if not self._knows_calls and any(message.get("tool_calls") for message in messages):
            messages, has_tools_as_text = rewrites.with_calls_as_text(messages), True

        remedy, refusal = self._remedies[bool(tools)], None
        try:
            if fitted := self._if_whole(messages, tools, variables):
                return fitted
        except _REFUSALS as error:
            refusal = error
        # A template that knows no tools, and refuses their text, most likely takes two roles in turn and no more.
        is_plain = has_tools_as_text and refusal is not None
        for start in ([] if is_plain else [list]) + [rewrites.as_alternating_turns]:
            rewritten = remedy(start(messages))
            require_bounded(rewritten, tools, variables)
            try:
                if fitted := self._if_whole(rewritten, tools, variables):
                    return fitted
            except _REFUSALS as error:
                refusal = error
        raise _cannot_render(refusal or "it would leave some of their text out")

    def _if_whole(self, messages: Messages, tools: Tools, variables: TemplateKwargs) -> Fitted | None:
        text = str(self._apply(messages, tools, variables))
        # Real tools would be most of the check's cost.
        render = partial(self._try, tools=[_TOOL] if tools else tools, variables=variables)
        return None if probes.drops_text(messages, render) else Fitted(messages, tools, text)

    def _apply(
        self,
        messages: Messages,
        tools: Tools,
        variables: TemplateKwargs | None,
        tokenize: bool = False,
        places_reasoning: bool = True,
    ) -> Any:
        return self._loaded.apply_chat_template(
            self._place_reasoning(messages) if places_reasoning else messages,
            tools=tools,
            add_generation_prompt=True,
            tokenize=tokenize,
            return_dict=False,
            **variables or {},
        )

    def _try(self, messages: Messages, tools: Tools = None, variables: TemplateKwargs | None = None) -> str | None:
        try:
            return str(self._apply(messages, tools, variables))
        except _REFUSALS:
            return None

    def _find_header(self) -> str:
        """What the template writes before the first message, which is a system message if it supports those."""
        for messages in ([{"role": "system", "content": MARK}, _USER], [{"role": "user", "content": MARK}]):
            header, found, _ = (self._try(messages) or "").partition(MARK)
            if found:
                return header
        return str(self._loaded.bos_token or "")


def _cannot_render(cause: object) -> PromptError:
    return PromptError(f"the chat template can't render these messages: {cause}")
