"""Answers for one prompt of one tenant, from the vocabulary's table and that tenant's own profile."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from operator import itemgetter

from xxhash import xxh3_128

from dedup.catalog import Catalog
from dedup.cord import Segment
from dedup.per_tenant import PerTenant
from dedup.prediction.features import cues, features, literal_ends, matched
from dedup.prediction.forecast import Forecast, Prediction, Source
from dedup.prediction.profile import Profile
from dedup.prediction.store import parsed
from dedup.prediction.table import Table
from dedup.prediction_rows import read_rows
from dedup.tokens import Tokens
from dedup.vocabulary import Listing, Vocabulary, scopes_of

DEFAULT_LIMIT = 8
DEFAULT_LEAST = 0.01
_PROFILE_COUNTS = 32_768  # For all of a tenant's salts together: about 3 MiB.


class Predictor:
    """A forecast depends on the vocabulary, the prompt and that tenant's own profile alone. Safe between threads.

    `segments` are the prompt's, as a cord has them, or None to match here. Any that is not of a published chunk
    in the tenant's scopes counts as literal.
    """

    def __init__(self, vocabulary: Vocabulary, catalog: Catalog) -> None:
        self._vocabulary = vocabulary
        self._catalog = catalog
        self._profiles = PerTenant(Profile, _PROFILE_COUNTS)
        self._table = Table({}, catalog.tokenizer.fingerprint)
        self._revision: int | None = None
        self._digest = b""
        self._loading = threading.Lock()

    def predict(
        self,
        tenant: str,
        salt: str | None,
        tokens: Tokens,
        segments: Sequence[Segment] | None = None,
        *,
        profile: bool = False,
        limit: int = DEFAULT_LIMIT,
        least: float = DEFAULT_LEAST,
    ) -> Forecast:
        """Up to `limit` chunks in each part, of probability `least` or more. It changes nothing that it predicts."""
        table, is_usable, shared = self._look(tenant, tokens, segments)
        present = cues(shared)
        rest, lifts = table.next(present)
        likely = table.likeliest(rest, lifts, limit)
        own: Mapping[str, float] = {}
        if profile:
            state = self._profiles.get(tenant, salt)
            with state.lock:
                weight, own = state.likely_next(present, table)
                state.drop(is_usable, own)
            likely |= {chunk: rest * table.shares.get(chunk, 0) for chunk in own.keys() - likely.keys()}
            likely = {chunk: weight * probability + own.get(chunk, 0) for chunk, probability in likely.items()}

        def next_source(chunk: str) -> Source:
            if own.get(chunk, 0) > likely[chunk] / 2:
                return "profile"
            return "pairs" if chunk in lifts else "popularity"

        paired = table.together(present)
        read = table.from_text(features(literal_ends(tokens, shared))) if table.reads_text else {}
        together = paired | {chunk: p for chunk, p in read.items() if p > paired.get(chunk, 0)}
        for segment in shared:
            together.pop(segment.chunk or "", None)
        return Forecast(
            [Prediction(chunk, p, next_source(chunk)) for chunk, p in _best(likely, is_usable, limit, least)],
            [
                Prediction(chunk, p, "pairs" if p == paired.get(chunk) else "text")
                for chunk, p in _best(together, is_usable, limit, least)
            ],
            {kind: p for kind, p in table.kinds(present).items() if p >= least},
        )

    def observe(self, tenant: str, salt: str | None, tokens: Tokens, segments: Sequence[Segment] | None = None) -> None:
        """Add a request to the tenant's profile, of which each salt has its own. It keeps IDs of chunks, never text."""
        table, _, shared = self._look(tenant, tokens, segments)
        state = self._profiles.get(tenant, salt)
        with state.lock:
            state.observe(cues(shared), table)

    def forget(self, tenant: str) -> None:
        self._profiles.forget(tenant)

    def table(self, listing: Listing) -> Table:
        """While one thread loads a changed table, the others go on with the last."""
        if listing.revision == self._revision:
            return self._table
        if self._revision is None or not self._loading.locked():
            rows = read_rows(self._vocabulary)  # Before locking: a thread in a transaction may be waiting for the lock.
            with self._loading:
                self._load(rows)
                self._revision = listing.revision
        return self._table

    def _load(self, rows: Mapping[str, str]) -> None:
        """Most changes, such as a tenant's to its own chunks, leave these rows as they are."""
        digest = xxh3_128()
        for chunk_id, data in rows.items():
            digest.update(f"{chunk_id}{data}".encode())
        if digest.digest() != self._digest:
            self._table, self._digest = Table(parsed(rows), self._catalog.tokenizer.fingerprint), digest.digest()

    def _look(
        self, tenant: str, tokens: Tokens, segments: Sequence[Segment] | None
    ) -> tuple[Table, Callable[[str], bool], list[Segment]]:
        listing = self._catalog.listing()
        scopes = scopes_of(tenant, listing.groups)
        live = [listing.chunks[scope] for scope in scopes if scope in listing.chunks]

        def is_usable(chunk: str) -> bool:
            return any((chunk, False) in keys or (chunk, True) in keys for keys in live)

        if segments is None:
            segments = matched(self._catalog.for_scopes(scopes, listing, wait=False), tokens)
        return self.table(listing), is_usable, [s for s in segments if s.chunk and is_usable(s.chunk)]


def _best(
    likely: Mapping[str, float], is_usable: Callable[[str], bool], limit: int, least: float
) -> Iterable[tuple[str, float]]:
    ranked = sorted(item for item in likely.items() if item[1] >= least and item[1] > 0)  # Ties go by ID.
    ranked.sort(key=itemgetter(1), reverse=True)
    return islice(((chunk, min(p, 1.0)) for chunk, p in ranked if is_usable(chunk)), limit)
