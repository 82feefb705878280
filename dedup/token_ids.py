"""Checks token IDs that come from outside."""

from typing import Any

import numpy as np

from dedup.errors import PromptError
from dedup.tokens import Tokens


def checked_token_ids(ids: Any, id_count: int) -> Tokens:
    """A copy of a list, array or tensor of IDs, each of which lies in `range(id_count)`."""
    if hasattr(ids, "cpu"):
        ids = ids.cpu().numpy()
    if isinstance(ids, np.ndarray):
        ids = ids[0] if ids.ndim == 2 and len(ids) == 1 else ids  # A batch of one, as tokenizers return it.
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise PromptError(f"token IDs must be one row of integers, not {ids.dtype} of shape {ids.shape}")
        array = ids
    elif isinstance(ids, list | tuple):
        for kind in set(map(type, ids)):
            if kind is bool or not issubclass(kind, int | np.integer):
                raise PromptError(f"token IDs must be integers, not {kind.__name__}")
        try:
            array = np.fromiter(ids, dtype=np.int64, count=len(ids))
        except OverflowError:
            raise PromptError(f"a token ID is out of range: IDs run from 0 to {id_count - 1}") from None
    else:
        raise PromptError(f"a prompt is a string, a list of messages or token IDs, not {type(ids).__name__}")
    if not array.size:
        raise PromptError("the prompt is empty")
    if array.min() < 0 or array.max() >= id_count:
        position = int(((array < 0) | (array >= id_count)).argmax())
        raise PromptError(
            f"token ID {array[position]} at position {position} is out of range: IDs run from 0 to {id_count - 1}"
        )
    return np.array(array, dtype=np.int32)
