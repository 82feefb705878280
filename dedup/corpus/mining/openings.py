"""Renders a family's fixed text as the opening that an engine would write for one member's request."""

from collections.abc import Sequence
from dataclasses import replace

from dedup.arranging.body import EditableBody
from dedup.corpus.work.log import LoggedBody, tool_name
from dedup.errors import PromptError
from dedup.outline import Outline, lines_of
from dedup.planning.rendering import opening_of
from dedup.requests.chat import Chat, Json
from dedup.text.template import ChatTemplate


def with_fixed_texts(logged: LoggedBody, outline: Outline) -> LoggedBody | None:
    """A body with the outline's texts in place of its own, each in the message and block that it came from."""
    editable, waiting = EditableBody(*logged), list(outline.system)
    sent = set(lines_of(editable.texts))  # A pointer is not among them.
    texts: list[str | None] = []
    for text in editable.texts:
        wanted = {line for line in lines_of(waiting[:1]) if line in sent and line.strip()}
        texts.append(waiting.pop(0) if wanted and wanted.issubset(text.split("\n")) else None)
    return None if waiting else logged._replace(body=editable.rewritten(texts, "", ()))


def family_opening(chat: Chat, tools: Sequence[Json], template: ChatTemplate) -> str:
    """What the chat's engine renders for its system prompt, and for those of its tools that are the family's."""
    ranks = {tool_name(tool): rank for rank, tool in enumerate(tools)}
    shared = sorted((tool for tool in chat.tools if tool_name(tool) in ranks), key=lambda t: ranks[tool_name(t)])
    try:
        return opening_of(replace(chat, messages=chat.system_messages(), tools=shared), template)
    except PromptError:  # That engine would refuse the request.
        return ""
