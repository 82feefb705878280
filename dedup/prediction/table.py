"""A vocabulary's predictions, arranged to answer in microseconds."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from dedup.prediction.features import Features, feature_value
from dedup.prediction.learned import Learned


class Table:
    """Immutable. A *cue* is a chunk of the prompt in hand. No answer takes longer for there being more chunks."""

    def __init__(self, learned: Mapping[str, Learned], tokenizer: str) -> None:
        self._learned = learned
        self.shares = dict(sorted(((chunk, entry.share) for chunk, entry in learned.items()), key=by_probability))
        self.popular = list(self.shares)
        # How far each link stands above what popularity alone would give, which makes the sum over cues sparse.
        self._lifts = {
            cue: [(chunk, p - entry.rest * self.shares[chunk]) for chunk, p in entry.next.items() if chunk in learned]
            for cue, entry in learned.items()
        }
        texts = {chunk: e.text for chunk, e in learned.items() if e.text and e.text.tokenizer == tokenizer}
        self.reads_text = bool(texts)
        self.foreign_classifiers = sum(entry.text is not None for entry in learned.values()) - len(texts)
        self._labels = list(texts)
        self._biases = np.array([text.bias for text in texts.values()])
        every = np.array([feature for text in texts.values() for feature in text.features], dtype=np.uint32)
        self._features, self._slots = np.unique(every, return_inverse=True)
        self._weights = np.array([weight for text in texts.values() for weight in text.weights])
        self._rows = np.repeat(np.arange(len(texts)), [len(text.features) for text in texts.values()])

    def next(self, cues: Iterable[str]) -> tuple[float, dict[str, float]]:
        """`rest` and `lifts`: a chunk is in the next request with the probability `rest * share + lift`."""
        weighted = self._weighted(cues)
        lifts: defaultdict[str, float] = defaultdict(float)
        for cue, weight in weighted:
            for chunk, lift in self._lifts[cue]:
                lifts[chunk] += weight * lift
        return sum(weight * self._learned[cue].rest for cue, weight in weighted) if weighted else 1.0, lifts

    def likeliest(self, rest: float, lifts: Mapping[str, float], count: int) -> dict[str, float]:
        """From what `next` gave, the probabilities of at least the `count` likeliest chunks."""
        sunk = sum(lift < 0 for lift in lifts.values())
        likely = {chunk: rest * self.shares[chunk] for chunk in self.popular[: count + sunk]}
        return likely | {chunk: rest * self.shares[chunk] + lift for chunk, lift in lifts.items()}

    def together(self, cues: Iterable[str]) -> dict[str, float]:
        likely: dict[str, float] = {}
        for cue, _ in self._weighted(cues):
            for chunk, probability in self._learned[cue].together.items():
                if probability > likely.get(chunk, 0):
                    likely[chunk] = probability
        return likely

    def kinds(self, cues: Iterable[str]) -> dict[str, float]:
        likely: defaultdict[str, float] = defaultdict(float)
        for cue, weight in self._weighted(cue for cue in cues if cue in self._learned and self._learned[cue].kinds):
            for kind, probability in self._learned[cue].kinds.items():
                likely[kind] += weight * probability
        return dict(sorted(likely.items(), key=by_probability))

    def from_text(self, features: Features) -> dict[str, float]:
        """Chunks that no feature of the text speaks of are left out."""
        if not len(self._features):
            return {}
        places = np.minimum(self._features.searchsorted(features), len(self._features) - 1)
        is_present = np.zeros(len(self._features), dtype=np.bool_)
        is_present[places[self._features[places] == features]] = True
        hits = is_present.take(self._slots).nonzero()[0]
        sums = np.bincount(self._rows[hits], self._weights[hits], len(self._labels))
        probabilities = sigmoid(self._biases + feature_value(len(features)) * sums).tolist()
        return {self._labels[row]: probabilities[row] for row in sums.nonzero()[0].tolist()}

    def _weighted(self, cues: Iterable[str]) -> list[tuple[str, float]]:
        """A rare cue says more than one that every prompt holds."""
        rarities = [(cue, 1 / max(self.shares[cue], 1e-9)) for cue in cues if cue in self.shares]
        total = sum(rarity for _, rarity in rarities)
        return [(cue, rarity / total) for cue, rarity in rarities]


def by_probability(item: tuple[str, float]) -> tuple[float, str]:
    """A sort key: the likeliest first, and ties in an order that is the same everywhere."""
    return -item[1], item[0]


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.asarray(0.5 + 0.5 * np.tanh(logits / 2))  # Unlike exp, tanh can't overflow.
