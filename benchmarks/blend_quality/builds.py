"""What a workload's chunks cost to build, whether this run computes them or loads them from an earlier one's cache."""

from collections import defaultdict
from collections.abc import Mapping

from dedup.blend.movable import HEAD, MovableRecipe
from dedup.tokens import Tokens, common_prefix
from gpu.kvcache.block_store import ChunkCopy


class BuildCost:
    """The `built_tokens` of an engine that starts cold and evicts nothing, but for a few tokens of headers."""

    def __init__(self, recipe: MovableRecipe) -> None:
        self.tokens, self._recipe = 0, recipe
        self._built: dict[tuple[str, bool], list[Tokens]] = defaultdict(list)

    def add(self, lengths: Mapping[ChunkCopy, int]) -> None:
        for (chunk, is_movable), length in lengths.items():
            tokens, built = chunk.built_tokens(length), self._built[chunk.scope, is_movable]
            resident = max((common_prefix(tokens, other) for other in built), default=0)
            if is_movable and resident < min(len(tokens), HEAD):
                self.tokens += sum(len(variant.tokens) for variant in self._recipe.variants(tokens))
                resident = min(len(tokens), HEAD)
            self.tokens += len(tokens) - resident
            built.append(tokens)
