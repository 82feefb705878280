"""One request's system prompt and tools, for as long as it takes to compare them with other tenants' sketches."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import orjson

from dedup.arranging.families import SystemPrompt
from dedup.corpus.mining.openings import family_opening, with_fixed_texts
from dedup.corpus.work.log import LoggedBody, tool_name
from dedup.nominations.sketch import Digester, Sketch
from dedup.outline import END, Outline, is_pointer, tool_fingerprint
from dedup.requests.chat import Chat, Json
from dedup.requests.reader import Api, read_chat
from dedup.text.template import ChatTemplate


class PreambleSample:
    """A preamble with its sketch. `read` gives a body's chat as the engine reads it, and may raise `DedupError`.

    The sketch covers every byte that can reach an opening. So what is rendered from the parts that several sketches
    have in common is text that all of those tenants sent.
    """

    def __init__(
        self, tenant: str, body: Json, api: Api, read: Callable[[Json], Chat], template: ChatTemplate, digest: Digester
    ) -> None:
        self.tenant, self.body, self.api, self.read = tenant, body, api, read
        self._template, self._digest = template, digest
        plain, rendered = read_chat(body, api), read(body)
        self.prompt = SystemPrompt(tenant, plain.system_messages(), plain.tools)
        self._variables = _effective_variables(rendered, template)
        self._rendered_tools: defaultdict[str, list[Json]] = defaultdict(list)
        for tool in rendered.tools:
            self._rendered_tools[tool_name(tool)].append(tool)

        lines, fingerprints = Outline.of(plain.messages, None).lines, list(map(tool_fingerprint, plain.tools))
        line_digests = [digest("line", line) for line in lines]
        self._lines = dict(zip(line_digests, lines, strict=True))
        tool_digests = list(map(self._tool_digest, plain.tools))
        self._tools = dict(zip(tool_digests, plain.tools, strict=True))
        self.sizes = {key: len(line) for key, line in self._lines.items() if line.strip()}  # In characters.
        self.sizes |= {key: found.characters for key, found in zip(tool_digests, fingerprints, strict=True)}
        self.starts = [*lines, *(found.digest for found in fingerprints)]  # What an outline can start with.
        form = digest("form", f"{template.fingerprint} {self._variables!a}")
        # A published outline knows its tools only by their fingerprints, so the sketch has those too.
        self.sketch = Sketch.of(form, line_digests, [*self._tools, *(digest("print", f.digest) for f in fingerprints)])

    def stand_in_for(self, tenant: str, sketch: Sketch) -> SystemPrompt:
        """Another tenant's prompt, as far as this one reveals it. Each line that this one lacks is only its digest."""
        texts, lines = [], list[str]()
        for key in sketch.line_digests.tolist():
            if (line := self._lines.get(key, f"\0{key}")) == END:
                texts.append("\n".join(lines))
                lines = []
            else:
                lines.append(line)
        theirs = set(sketch.tool_digests.tolist())
        tools = [tool for key, tool in self._tools.items() if key in theirs]
        return SystemPrompt(tenant, [{"role": "system", "content": text} for text in texts], tools)

    def sketch_of(self, outline: Outline, tools: Sequence[Json] | None = None) -> Sketch:
        """What a request must hold to have sent an outline: to the byte if its `tools` are given, which are ours."""
        lines = (self._digest("line", line) for line in outline.lines if line.strip() and not is_pointer(line))
        if tools is None:
            return Sketch.of(0, lines, (self._digest("print", fingerprint) for fingerprint in outline.tools))
        return Sketch.of(self.sketch.form, lines, map(self._tool_digest, tools))

    def opening(self, outline: Outline, tools: Sequence[Json]) -> str:
        """The text that the engine would render for a family's fixed part, or "" if it would refuse that."""
        if (fixed := with_fixed_texts(LoggedBody(self.body, self.api), outline)) is None:
            return ""
        chat = self.read(fixed.body)
        messages = [{"role": each["role"], "content": each["content"]} for each in chat.system_messages()]  # No `name`.
        bare = replace(chat, messages=messages, chat_template_kwargs=self._variables)
        return family_opening(bare, tools, self._template)

    def _tool_digest(self, tool: Json) -> int:
        return self._digest("tool", orjson.dumps([tool, self._rendered_tools[tool_name(tool)]]).decode())


def _effective_variables(chat: Chat, template: ChatTemplate) -> Json:
    """The template's variables, or none if it ignores them, so that users who differ only in those count together."""
    if not chat.chat_template_kwargs:
        return {}
    given, plain = (family_opening(one, chat.tools, template) for one in (chat, replace(chat, chat_template_kwargs={})))
    return {} if given == plain else chat.chat_template_kwargs
