"""Builds published chunks, each as a sequence of its own that holds no text of any request."""

from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass

import numpy as np

from dedup.blend.movable import HEAD, MovableRecipe, spread_past_head
from dedup.planning.published import PublishedChunk
from dedup.tokens import Tokens, common_prefix
from gpu.kvcache.block_store import BlockStore, ChunkCopy, Lease
from gpu.kvcache.indices import POSITION, Slots
from gpu.kvcache.tree import RadixTree
from gpu.model.runner import ModelRunner
from gpu.scheduler.blending.head import HeadBuild
from gpu.scheduler.work import Work
from gpu.tiers.storage import TieredStorage


@dataclass(eq=False)
class Build:
    """The start of a chunk's built form that a job needs, and the slots that the job has for it so far."""

    copy: ChunkCopy
    tokens: Tokens
    slots: Slots
    scratch: int  # The slots that it borrows from the job's promise while it runs, beyond the missing ones.
    computed: int = 0  # How many tokens the job had to put through the model for it.
    head: HeadBuild | None = None  # While the job is computing a movable copy's head.
    work: Work | None = None  # While the job is computing the rest.
    first_computed: int = 0

    @property
    def chunk(self) -> PublishedChunk:
        return self.copy.chunk

    @property
    def missing(self) -> int:
        return len(self.tokens) - len(self.slots)


class ChunkBuilder:
    """Provides the KV of published chunks, by loading it from the tiers or by prefilling it."""

    def __init__(
        self,
        store: BlockStore,
        runner: ModelRunner,
        recipe: MovableRecipe,
        storage: TieredStorage | None,
        is_published: Callable[[PublishedChunk], bool],
    ) -> None:
        self.built_tokens, self.recipe, self.is_published = 0, recipe, is_published
        self._store, self._runner, self._storage = store, runner, storage
        self._under_way: list[Build] = []

    def find(self, lengths: Mapping[ChunkCopy, int]) -> dict[ChunkCopy, Build]:
        """What is resident of each copy. The caller must lease it before anything else can evict it."""
        builds = {}
        for copy, length in lengths.items():
            tokens = copy.chunk.built_tokens(length)
            slots = self._store.tree_of(copy).lookup(tokens)
            scratch = self.recipe.scratch(len(tokens), len(slots)) if copy.is_movable else 0
            builds[copy] = Build(copy, tokens, slots, scratch)
        return builds

    def complete(self, build: Build, lease: Lease, *, is_use: bool = True) -> Generator[Work | None, None, None]:
        """Fill `build.slots`. If another job is building the same tokens, wait for its copy rather than make one."""
        tree = self._store.tree_of(build.copy)
        while build.missing:
            resident = tree.lookup(build.tokens)[len(build.slots) :]
            lease.adopt(resident)
            build.slots = np.concatenate([build.slots, resident])
            if any(self._overlap(build, other) for other in self._under_way):
                yield None
            elif build.missing:
                self._under_way.append(build)
                try:
                    yield from self._fill(build, tree, lease)
                finally:
                    self._under_way.remove(build)
        if self.is_published(build.chunk):
            tree.insert(build.tokens, build.slots, build.chunk.id, is_use=is_use)
            if build.computed:
                self.write(build)
                if self._storage:
                    self._storage.share(tree.owner, build.chunk.id, build.tokens, build.slots)
            self._store.enforce_quota(tree.quota)

    def keep_unfinished(self, build: Build) -> int:
        """Cache what a preempted job has computed of a chunk, so that it resumes from there. Returns how much."""
        tree, is_kept = self._store.tree_of(build.copy), self.is_published(build.chunk)
        if build.head:
            computed = build.head.computed
            if is_kept:
                build.head.keep_unfinished()
        elif build.work:
            length = len(build.tokens) - len(build.work.positions)
            computed = length - build.first_computed
            if length and is_kept:
                tree.insert(build.tokens[:length], build.work.block_table[:length], build.chunk.id, is_use=False)
        else:
            return 0
        self._store.enforce_quota(tree.quota)
        build.head = build.work = None
        self._count(build, computed)
        return build.computed

    def write(self, build: Build) -> bool:
        """At once, and not when it is evicted, so that a restart finds it. False if the disk is too far behind."""
        tree = self._store.tree_of(build.copy)
        if self._storage is None or not tree.may_spill:
            return True
        return self._storage.write(tree.owner, build.chunk.id, build.tokens, build.slots)

    def _fill(self, build: Build, tree: RadixTree, lease: Lease) -> Generator[Work | None, None, None]:
        start, block_table = len(build.slots), self._with_missing(build, lease)
        if self._storage:
            start = yield from self._storage.load_chunk(tree.owner, build.chunk.id, build.tokens, block_table, start)
        if build.copy.is_movable and start < min(len(build.tokens), HEAD):
            lease.give_back(block_table[start:])
            build.slots = np.concatenate([block_table[:start], (yield from self._build_head(build, lease, start))])
            start, block_table = len(build.slots), self._with_missing(build, lease)
        if start < len(block_table):
            if build.copy.is_movable:
                spread = self._store.pool.spread
                spread[block_table[start:]] = spread_past_head(spread[block_table[:HEAD]])
            positions = np.arange(start, len(block_table), dtype=POSITION)
            build.work, build.first_computed = Work(build.tokens, block_table, positions), start
            yield build.work
            build.work = None
            self._count(build, len(positions))
        build.slots = block_table

    def _build_head(self, build: Build, lease: Lease, start: int) -> Generator[Work, None, Slots]:
        exact_tree, variants = self._store.published(build.chunk.scope), self.recipe.variants(build.tokens)
        build.head = head = HeadBuild(self._store.pool, self._runner, exact_tree, variants)
        yield from head.prefill(lease)
        build.head = None
        self._count(build, head.computed)
        return head.finish(lease, start)

    def _count(self, build: Build, computed: int) -> None:
        self.built_tokens += computed
        build.computed += computed

    @staticmethod
    def _with_missing(build: Build, lease: Lease) -> Slots:
        positions = np.arange(len(build.slots), len(build.tokens), dtype=POSITION)
        return np.concatenate([build.slots, lease.allocate(positions, shared=True)])

    @staticmethod
    def _overlap(build: Build, other: Build) -> bool:
        is_alike = (other.chunk.scope, other.copy.is_movable) == (build.chunk.scope, build.copy.is_movable)
        return is_alike and common_prefix(build.tokens, other.tokens) > len(build.slots)
