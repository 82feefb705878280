"""How a published chunk's movable copy is built.

Its head is prefilled behind each of two unlike texts. The copy is the mean of those builds, and their spread tells how
much each token depends on what stands before it. The rest of a long chunk is prefilled once, behind that mean.
"""

from typing import NamedTuple

import numpy as np

from dedup.errors import PromptError
from dedup.identity import digest
from dedup.text.tokenizer import Tokenizer
from dedup.tokens import Tokens, common_prefix

HEAD = 256
_HEAD_END = 64  # The head's last tokens, whose mean spread stands for that of all the later ones.
# Prose with people, places, an amount and a thing for a chunk to refer back to; and data with none of those.
_LEADS = (
    "Dr. Ines Varga flew from Porto to Tallinn in March, and her brother Kofi paid 85 francs for the violin that she "
    "had left on the train.\n\n",
    '{"name": "get_tide", "description": "Look up high water at a beach.", '
    '"parameters": {"day": {"type": "string"}}}\n',
)
_STAND_IN_TOKENS = 4


class Variant(NamedTuple):
    """One build of a head: the built form's tokens, with a lead put in at `lead`."""

    tokens: Tokens
    lead: slice

    @property
    def head_positions(self) -> np.ndarray:
        """Where each token of the head stands in `tokens`."""
        return np.delete(np.arange(len(self.tokens), dtype=np.int32), self.lead)


class MovableRecipe:
    """The leads as one model's tokens. A movable copy's prefix depends on that prefix's tokens and on nothing else."""

    def __init__(self, tokenizer: Tokenizer, header: str, id_count: int) -> None:
        self._header = tokenizer.encode(header)
        self._leads = [_encoded(tokenizer, lead) % id_count for lead in _LEADS]
        self.longest_lead = max(map(len, self._leads))
        texts = str([tokens.tolist() for tokens in (self._header, *self._leads)])
        self.identity = digest(head=str([HEAD, _HEAD_END]), texts=texts)  # Part of every stored block's key.

    def variants(self, built: Tokens) -> list[Variant]:
        """The sequences to prefill for the head of a built form. The lead goes behind the template's header."""
        at = common_prefix(built, self._header)
        return [
            Variant(np.concatenate([built[:at], lead, built[at:HEAD]]), slice(at, at + len(lead)))
            for lead in self._leads
        ]

    def scratch(self, length: int, resident: int = 0) -> int:
        """Upper bound on the slots that building `length` tokens takes for a while, beyond those of the copy."""
        head = min(length, HEAD)
        return sum(head + len(lead) for lead in self._leads) if resident < head else 0


def spread_past_head(head_spread: np.ndarray) -> float:
    """It is not lowered with depth: a real context is longer than a lead, and so fades more slowly."""
    return float(head_spread[HEAD - _HEAD_END : HEAD].astype(np.float64).mean())


def _encoded(tokenizer: Tokenizer, text: str) -> Tokens:
    """A tokenizer that has no words, such as that of a model without one, gets a few arbitrary tokens."""
    try:
        return tokenizer.encode(text)
    except PromptError:
        return np.frombuffer(text.encode()[:_STAND_IN_TOKENS], np.uint8).astype(np.int32)
