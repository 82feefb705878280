"""Names a text by what a person would recognise: the client that sends it, and its first words."""

import re
from collections import Counter
from collections.abc import Sequence

from dedup.corpus.work.log import tool_name
from dedup.outline import Outline, pointer
from dedup.requests.chat import Json

_LONGEST = 48
_MARKUP = re.compile(r"<[^<>\n]{1,40}>(?:system|user|assistant|tool)?|\[/?[A-Z_]{3,20}\]|\\n|[#*`]")
_SENTENCE_END = re.compile(r"(?<=\w\w)[.!?:](?:\s|\Z)")


def first_words(text: str) -> str:
    """The start of the first sentence, without a chat template's markers."""
    words = (word for word in _MARKUP.sub(" ", text[:2000]).split() if word.isprintable())
    start = " ".join(words).lstrip(".,;:!?)- ")
    end = _SENTENCE_END.search(start, _LONGEST // 4)
    sentence = start[: end.start()] if end else start
    if len(sentence) <= _LONGEST:
        return sentence.strip()
    return (sentence[:_LONGEST].rpartition(" ")[0] or sentence[:_LONGEST]).rstrip(",;:") + "…"


def family_name(outline: Outline, tools: Sequence[Json]) -> str:
    text = "\n".join(outline.system).replace(pointer(1), "")
    return first_words(text) or first_words(f"Tools {', '.join(map(tool_name, tools))}")


def product_of(clients: Sequence[str | None], min_tenants: int) -> str | None:
    """The start of a User-Agent, such as "pilot/1.2", that enough tenants send. The rest describes their machines."""
    products = [found[0] for client in clients if client and (found := re.match(r"[\w./+-]{1,40}", client))]
    for names in (products, [product.partition("/")[0] for product in products]):
        for name, count in Counter(names).most_common(1):
            if count >= max(min_tenants, len(clients) / 2):
                return name
    return None
