"""Keeps the indexes of a vocabulary current while requests go on."""

import threading
import warnings
from collections.abc import Iterable, Iterator

from dedup.errors import PromptError
from dedup.planning.published import IndexLayer, MaskedLayer, Published, PublishedChunk
from dedup.text.tokenizer import Tokenizer
from dedup.vocabulary import (
    COMMIT_SECONDS,
    BusyError,
    ChunkKey,
    ChunkTable,
    Listing,
    Vocabulary,
    follow_listing,
    scopes_of,
)

SMALL_LAYER_TOKENS = 65_536  # Indexing this many takes a few milliseconds, which a request can afford.


class Catalog:
    """A vocabulary's chunks, tokenised and indexed for one tokenizer. Thread-safe.

    Each scope is indexed apart and on first use, so one tenant's chunks neither crowd nor delay another's.
    """

    def __init__(self, vocabulary: Vocabulary, tokenizer: Tokenizer, header: str) -> None:
        self.database = vocabulary.database
        self.tokenizer = tokenizer
        self.header = header
        self._snapshot = follow_listing(self.database)
        self._swept = self._snapshot.last  # The listing whose empty scopes last lost their indexes.
        self._scopes: dict[str, _ScopeIndex] = {}

    @property
    def last_listing(self) -> Listing:
        """The state that `listing` last found. It touches no file and no lock."""
        return self._snapshot.last

    def listing(self, patience: float = COMMIT_SECONDS) -> Listing:
        """The vocabulary's current state: the same object for as long as nothing changes.

        If the file has changed and then stays locked for `patience` seconds, it is the last state that was read.
        """
        listing = self._snapshot.get_or_last(patience)
        if listing is not self._swept and listing is self._snapshot.last:
            self._swept = listing
            for scope in list(self._scopes):
                if scope not in listing.chunks:
                    self._scopes.pop(scope, None)
        return listing

    def for_tenant(self, tenant: str, wait: bool = False) -> Published:
        """The chunks that a tenant may use now."""
        listing = self.listing()
        return self.for_scopes(scopes_of(tenant, listing.groups), listing, wait)

    def ready_for(self, tenant: str) -> Published | None:
        """The same without waiting, or None if the file would have to be read or a chunk indexed."""
        if not self._snapshot.is_current():
            return None
        listing, layers = self._snapshot.last, []
        for scope in scopes_of(tenant, listing.groups):
            if live := listing.chunks.get(scope):
                if (index := self._scopes.get(scope)) is None or not index.is_for(live):
                    return None
                layers += [MaskedLayer(layer, live) for layer in index.built if layer.chunks]
        return Published(tuple(layers))

    def refresh(self, tenant: str) -> None:
        """Update the indexes that a tenant's scopes have. A scope without one has nothing to free, and gets none."""
        listing = self.listing()
        self.for_scopes([scope for scope in scopes_of(tenant, listing.groups) if scope in self._scopes], listing, False)

    def for_scopes(self, scopes: Iterable[str], listing: Listing, wait: bool) -> Published:
        """The chunks of some scopes.

        Without `wait`, those that another thread is still indexing, or whose text a writer has locked, are left out.
        """
        layers = []
        for scope in scopes:
            if live := listing.chunks.get(scope):
                index = self._scopes.get(scope) or self._scopes.setdefault(scope, _ScopeIndex(self, scope))
                layers += [MaskedLayer(layer, live) for layer in index.layers(live, wait) if layer.chunks]
        return Published(tuple(layers))

    def indexed(self, scope: str, listing: Listing) -> Published:
        """Those of a scope's chunks that are indexed already. It reads no file, tokenises nothing and takes no lock."""
        index, live = self._scopes.get(scope), listing.chunks.get(scope, frozenset())
        return Published(tuple(MaskedLayer(layer, live) for layer in index.built) if index else ())


class _ScopeIndex:
    """One scope's index: a large base layer, and a small layer of recently published chunks.

    A change rebuilds only the small layer. Once enough has changed, a background thread merges both into a new base.
    """

    def __init__(self, catalog: Catalog, scope: str) -> None:
        self._catalog, self._scope = catalog, scope
        self._chunks = ChunkTable(catalog.database)
        self._layers = (IndexLayer(), IndexLayer())
        self._indexed: frozenset[ChunkKey] | None = None
        self._lock = threading.Lock()
        self._merger: threading.Thread | None = None

    @property
    def built(self) -> tuple[IndexLayer, IndexLayer]:
        return self._layers

    def is_for(self, live: frozenset[ChunkKey]) -> bool:
        return self._indexed is live

    def layers(self, wanted: frozenset[ChunkKey], wait: bool) -> tuple[IndexLayer, IndexLayer]:
        """The base and the recent layer, brought up to date with the vocabulary itself, since `wanted` may be stale."""
        while self._indexed is not wanted and (wait or self._indexed is None or not self._lock.locked()):
            # Read before locking: a thread in a transaction may be waiting for this lock.
            layers, indexed = self._layers, self._indexed
            live = self._catalog.listing().chunks.get(self._scope, frozenset())
            missing = live.difference(*(layer.chunks for layer in layers))
            try:
                texts = self._texts(missing, None if wait else COMMIT_SECONDS)
            except BusyError:
                if wait:
                    raise
                break
            if removed := missing.difference(texts):  # They must not count as indexed, in case they come back.
                live -= removed
            with self._lock:
                if self._layers is layers and self._indexed is indexed:
                    if indexed != live:
                        self._catch_up(live, texts)
                    self._indexed = live
                    return self._layers
        return self._layers

    def _texts(self, keys: Iterable[ChunkKey], patience: float | None) -> dict[ChunkKey, str]:
        """One statement for each, so that a large scope keeps no writer from committing."""
        return {key: text for key in keys if (text := self._chunks.text(key.id, patience)) is not None}

    def _catch_up(self, live: frozenset[ChunkKey], texts: dict[ChunkKey, str]) -> None:
        base, recent = self._layers
        kept = [chunk for key, chunk in base.chunks.items() if key in live]
        added = [chunk for key, chunk in recent.chunks.items() if key in live]
        added += self._tokenise(texts)
        if _size(kept) <= SMALL_LAYER_TOKENS:
            self._layers = (IndexLayer(kept + added), IndexLayer())
            return
        self._layers = (base, IndexLayer(added))
        changed = _size(added) + _size(base.chunks.values()) - _size(kept)
        if changed > SMALL_LAYER_TOKENS and not (self._merger and self._merger.is_alive()):
            self._merger = threading.Thread(target=self._merge, args=(kept + added,), name="dedup-index")
            self._merger.start()

    def _tokenise(self, texts: dict[ChunkKey, str]) -> Iterator[PublishedChunk]:
        for key, text in texts.items():
            try:
                yield PublishedChunk(key, self._scope, text, self._catalog.tokenizer, self._catalog.header)
            except PromptError as error:  # No prompt can hold this text either, so it must not fail them all.
                warnings.warn(f"the chunk {key.id[:12]} will never match: {error}", stacklevel=1)

    def _merge(self, chunks: list[PublishedChunk]) -> None:
        base = IndexLayer(chunks)
        with self._lock:
            current = {key: chunk for layer in self._layers for key, chunk in layer.chunks.items()}
            newer = (self._indexed or frozenset()).difference(base.chunks).intersection(current)
            self._layers = (base, IndexLayer(current[key] for key in newer))


def _size(chunks: Iterable[PublishedChunk]) -> int:
    return sum(map(len, chunks))
