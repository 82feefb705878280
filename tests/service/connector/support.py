import pytest
import torch

from tests.support import ids, text

OPENING = ids(1, 150)  # Nine whole blocks of 16, and six tokens.
WHOLE = 144
PRIVATE = ids(2, 90)
BLOCK_BYTES = 2048  # Of the stand-in model.
DENSE = ["full", "latent", "quantised"]
SPARSE = ["sliding", "only sliding", "chunked", "recurrent", "only recurrent", "all three", "partial blocks"]
each_place = pytest.mark.parametrize("place", [{}, {"pinned_share": 0}], ids=["pinned", "in host memory"])


def publish(vocabulary, tokens=OPENING, **details):
    return vocabulary.publish(text(tokens), opening=True, **details)


def out_of_memory(*_):
    raise torch.OutOfMemoryError("no room")
