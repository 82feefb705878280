"""Finds the opening that a request shares with other tenants, if publishing it would gain anything."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import NamedTuple

from dedup.arranging.arrangement import arrange
from dedup.arranging.families import find_families
from dedup.corpus.mining.naming import family_name
from dedup.corpus.tokenising import encode_chat
from dedup.hashing import BLOCK
from dedup.identity import PUBLIC, chunk_id, digest
from dedup.nominations.sample import PreambleSample
from dedup.nominations.sightings import Sighting, SightingStore
from dedup.nominations.sketch import Sketch
from dedup.outline import Outline, tool_fingerprint
from dedup.planning.planner import CordPlanner
from dedup.requests.chat import Json
from dedup.tokens import MIN_RUN, Tokens, common_prefix
from dedup.vocabulary import MAX_CHUNK_CHARACTERS

_LEAST_GAIN = 0.02  # Of an opening's length. Each published variant takes device memory of its own.
_REMEMBERED = 1024


class FoundOpening(NamedTuple):
    """An opening that enough tenants have sent. The counts of tokens are for the request in which it was found."""

    name: str
    text: str
    outline: Outline
    sketch: Sketch
    tokens: int
    gained_tokens: int  # Beyond what is published already, if the request is arranged.
    unarranged_tokens: int  # Those that the request starts with as it was sent.


class OpeningFinder:
    """Mines each sample together with the closest sketches of other tenants. Not thread-safe."""

    def __init__(self, sightings: SightingStore, min_tenants: int) -> None:
        self._sightings, self._min_tenants = sightings, min_tenants
        self._fruitless: OrderedDict[str, None] = OrderedDict()  # Spares mining the same for each new user of an agent.

    def find(self, sample: PreambleSample, planner: CordPlanner, known: Mapping[Sketch, int]) -> FoundOpening | None:
        """`known` has the tokens of each opening that is not published and is not to be found again."""
        lookup = planner.arranger.outlines.for_tenant(sample.tenant)
        published = {sample.sketch_of(outline): outline for outline in (lookup(sample.starts) if lookup else ())}
        versions = {sketch: sample.sketch.holds(sketch) for sketch in (*published, *known)}

        def is_of_this_version(peer: Sketch) -> bool:
            """Or an agent's first new user would be mined with the users of its last version."""
            return not any(peer.holds(sketch) for sketch, is_ours in versions.items() if not is_ours)

        own = Sighting(sample.tenant, sample.sketch, 0)
        if not (closest := self._sightings.closest(own, sample.sizes, self._min_tenants - 1, is_of_this_version)):
            return None
        (peers, common), ours = closest, [sketch for sketch, is_ours in versions.items() if is_ours]
        circumstances = [sample.api, sample.sketch.form, planner.catalog.listing().revision, *(s.id for s in ours)]
        if (key := digest(common=common, circumstances=str(circumstances))) in self._fruitless:
            self._fruitless.move_to_end(key)
            return None
        followed = max((published[s] for s in ours if s in published), key=lambda o: len(o.tools), default=None)
        found = self._mine(sample, peers, planner, followed, max((known.get(sketch, 0) for sketch in ours), default=0))
        if found is None:
            self._fruitless[key] = None
            if len(self._fruitless) > _REMEMBERED:
                self._fruitless.popitem(last=False)
        return found

    def forget(self) -> None:
        self._fruitless.clear()

    def _mine(
        self,
        sample: PreambleSample,
        peers: list[Sighting],
        planner: CordPlanner,
        followed: Outline | None,
        known_tokens: int,
    ) -> FoundOpening | None:
        prompts = [sample.prompt, *(sample.stand_in_for(peer.tenant, peer.sketch) for peer in peers)]
        if not (families := find_families(prompts, self._min_tenants)):
            return None
        tools = _published_first(families[0].tools, followed)
        outline = Outline.of(families[0].messages, tools)
        text, sketch = sample.opening(outline, tools), sample.sketch_of(outline, tools)
        is_sent_by_all = all(each.holds(sketch) for each in (sample.sketch, *(peer.sketch for peer in peers)))
        if not (is_sent_by_all and outline.describes(text) and len(text) <= MAX_CHUNK_CHARACTERS):
            return None

        def tokens_of(body: Json) -> Tokens:
            return encode_chat(planner.encoder, sample.read(body), keep=False)

        tokens, tools_first = planner.encoder.tokenizer.encode(text), planner.arranger.tools_first
        today = tokens_of(planner.arranger.arrange(sample.body, sample.api, sample.tenant).body)
        chunks = planner.catalog.for_tenant(sample.tenant, wait=True)
        if chunks.get(chunk_id(PUBLIC, text)):  # The operator has published it without an outline.
            return None
        hit_today = chunks.longest_prefix(today)[1]
        hit = common_prefix(tokens, tokens_of(arrange(sample.body, sample.api, lambda _: [outline], tools_first).body))
        if hit < MIN_RUN or hit - max(hit_today, known_tokens) < max(BLOCK, _LEAST_GAIN * hit):
            return None
        unarranged = common_prefix(tokens, tokens_of(sample.body))
        return FoundOpening(
            family_name(outline, tools), text, outline, sketch, len(tokens), hit - hit_today, unarranged
        )


def _published_first(tools: list[Json], followed: Outline | None) -> list[Json]:
    """An opening with further tools then starts as the published one does, and shares its blocks."""
    ranks = {fingerprint: rank for rank, fingerprint in enumerate(followed.tools if followed else ())}
    return sorted(tools, key=lambda tool: ranks.get(tool_fingerprint(tool).digest, len(ranks)))
