"""Turns logits into the distribution that a request's options ask for, and draws from it."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ct2stream.errors import GenerationError
from ct2stream.options import Sampling

Scores = NDArray[np.float32]

_NEGLIGIBLE = 1e-12  # tokens this much less likely than the best are dropped
_SAMPLED = 16  # looking at every 16th score is enough to rule most tokens out of the top k


class Distribution(NamedTuple):
    """The tokens that can be drawn, and their weights."""

    ids: NDArray[np.intp]
    weights: Scores

    def draw(self, random: np.random.Generator) -> int:
        totals = self.weights.cumsum(dtype=np.float64)
        return int(self.ids[totals[:-1].searchsorted(random.random() * totals[-1], "right")])

    def at_least(self, min_p: float) -> "Distribution":
        kept = self.weights >= min_p * self.weights.max()
        return Distribution(self.ids[kept], self.weights[kept])

    def probabilities(self, size: int) -> Scores:
        probabilities = np.zeros(size, np.float32)
        probabilities[self.ids] = self.weights / self.weights.sum()
        return probabilities


def distribution(scores: Scores, sampling: Sampling, min_p: float = 0) -> Distribution:
    """Apply the temperature, min_p, top_k and top_p, in that order."""
    best, top_k = float(scores.max()), sampling.top_k
    floor = best + sampling.temperature * math.log(max(min_p, _NEGLIGIBLE))
    if 0 < top_k < len(some := scores[::_SAMPLED]):
        floor = max(floor, float(np.partition(some, -top_k)[-top_k]))
    ids = np.flatnonzero(scores >= floor)
    scores = scores[ids]
    if 0 < top_k < len(ids):
        kept = scores >= np.partition(scores, -top_k)[-top_k]
        ids, scores = ids[kept], scores[kept]
    weights = np.exp((scores - best) / sampling.temperature)
    if sampling.top_p < 1:
        total = weights.sum(dtype=np.float64)
        # Sorting is slow, so first drop tokens so unlikely that together they are outside top_p.
        heavy = np.flatnonzero(weights >= (1 - sampling.top_p) * total / len(weights))
        ranked = heavy[np.argsort(-weights[heavy])]
        count = np.searchsorted(weights[ranked].cumsum(dtype=np.float64), sampling.top_p * total)
        ids, weights = ids[ranked[: count + 1]], weights[ranked[: count + 1]]
    return Distribution(ids, weights)


def check_finite(best: float) -> None:
    """Raise an error unless `best`, the largest of some logits, is finite."""
    if not math.isfinite(best):
        raise GenerationError("The model's logits are not finite. Check its weights.")


def log_softmax(scores: Scores) -> Scores:
    shifted: Scores = scores - scores.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def likeliest(logprobs: Scores, count: int) -> dict[int, float]:
    """Return the `count` likeliest tokens with their log-probs, the likeliest first."""
    if not (count := min(count, len(logprobs))):
        return {}
    ids = np.argpartition(logprobs, -count)[-count:]
    return {int(i): float(logprobs[i]) for i in ids[np.argsort(-logprobs[ids])]}


def couple(token: int, drawn_from: Scores, wanted: Scores, random: np.random.Generator) -> int:
    """Turn a draw from one distribution into a draw from `wanted`: a maximal coupling.

    The token is kept with probability min(1, wanted / drawn), or else one is drawn from the
    difference of the two. That is exact, and no exact method changes the token less often.
    """
    if random.random() * drawn_from[token] < wanted[token]:
        return token
    residual = np.maximum(wanted - drawn_from, 0)
    if not residual.any():  # the two are equal, and CTranslate2 rounded the other way
        residual = wanted
    ids = np.flatnonzero(residual)
    return Distribution(ids, residual[ids]).draw(random)
