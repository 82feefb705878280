"""Where a hit in vLLM's prefix cache can end."""

from typing import NamedTuple


class CacheGeometry(NamedTuple):
    """The shape of an engine's prefix cache. A *block* here is the unit of a hit, which may span several of vLLM's.

    Full attention keeps every position's KV, so a hit can end at any block: the cache is *dense*. A sliding window or
    a recurrent state is kept only at *checkpoints*, and a hit must end at one.
    """

    block_size: int
    lookahead: int = 0  # Tokens after a block that its KV depends on, as an EAGLE or MTP drafter's does.
    is_dense: bool = True

    def whole_blocks(self, tokens: int) -> int:
        """How many blocks a prompt of this length determines."""
        return max(0, tokens - self.lookahead) // self.block_size

    def checkpoint(self, tokens: int) -> int:
        """The block at whose end vLLM keeps a prompt's state: the last that leaves a token to compute."""
        return max(0, tokens - max(1, self.lookahead)) // self.block_size
