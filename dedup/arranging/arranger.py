"""Arranges requests for one chat template, by the outlines that each tenant may use."""

from collections.abc import Callable
from functools import cached_property

from dedup.arranging.arrangement import Arrangement, arrange
from dedup.arranging.index import OutlineIndex
from dedup.errors import PromptError
from dedup.requests.chat import Json
from dedup.requests.reader import Api
from dedup.text.template import ChatTemplate
from dedup.vocabulary import Database, Listing

_SYSTEM, _TOOL = "xSYSTEMx", "xTOOLx"


class Arranger:
    """A request's arrangement depends on that request and on what is published, and on nothing else. Thread-safe."""

    def __init__(self, database: Database, listing: Callable[[], Listing], template: ChatTemplate) -> None:
        self.outlines = OutlineIndex(database, listing)
        self._template = template

    def arrange(self, body: Json, api: Api, tenant: str) -> Arrangement:
        outlines = self.outlines.for_tenant(tenant)
        return Arrangement(body) if outlines is None else arrange(body, api, outlines, self.tools_first)

    @cached_property
    def tools_first(self) -> bool:
        return writes_tools_first(self._template)


def writes_tools_first(template: ChatTemplate) -> bool:
    """Whether a template writes the tools before the system prompt."""
    function = {"name": _TOOL, "description": "", "parameters": {"type": "object", "properties": {}}}
    try:
        text = template.opening([{"role": "system", "content": _SYSTEM}], [{"type": "function", "function": function}])
    except PromptError:
        return False
    return _TOOL in text.partition(_SYSTEM)[0]
