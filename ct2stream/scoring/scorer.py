"""One request's continuations, and their log-probs as a runner computes them."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ct2stream.results import Score
from ct2stream.sampling.distribution import Scores, check_finite, likeliest, log_softmax


class ScoredToken(NamedTuple):
    logprob: float
    rank: int
    top: dict[int, float]


class Scorer:
    """The `continuations` follow the first `start` tokens of their sequence.

    If one continuation merges with the prompt's last tokens, `start` moves back, and the others
    begin with those prompt tokens. `leads` says how many of them each continuation begins with.
    """

    def __init__(
        self, start: int, continuations: list[list[int]], leads: list[int], top: int | None
    ) -> None:
        self.start, self.continuations, self._leads, self._top = start, continuations, leads, top
        self.scored: list[list[ScoredToken]] = [[] for _ in continuations]
        self.longest = max(map(len, continuations), default=0)
        # The continuations that are not yet fully scored, by index.
        self.pending = {index: ids for index, ids in enumerate(continuations) if ids}

    def record(self, indexes: Iterable[int], offset: int, logits: Scores) -> None:
        """Score the token at `offset` in these continuations, wherever it is the next one due."""
        check_finite(logits.max())
        logprobs = log_softmax(logits)
        top = likeliest(logprobs, self._top or 0)
        for index in indexes:
            if index in self.pending and len(self.scored[index]) == offset:
                token = self.pending[index][offset]
                rank = 1 + int(np.count_nonzero(logits > logits[token]))
                self.scored[index].append(ScoredToken(float(logprobs[token]), rank, top))
                if offset + 1 == len(self.pending[index]):
                    del self.pending[index]

    def scores(self) -> list[Score]:
        """Return the scores without their leads, so that no score depends on the others."""
        return [
            self._score(ids[lead:], tokens[lead:])
            for ids, tokens, lead in zip(self.continuations, self.scored, self._leads, strict=True)
        ]

    def probabilities(self) -> list[float]:
        """Return each continuation's probability, scaled so that they add up to 1.

        Where one is a prefix of another, the longer one's is subtracted, so "1" does not include
        "10".
        """
        logprobs = np.array([sum(token.logprob for token in tokens) for tokens in self.scored])
        whole = np.exp(logprobs - logprobs.max())
        own = whole.copy()
        starts: list[int] = []  # candidates for a prefix of the current one, shortest first
        for index in sorted(range(len(own)), key=self.continuations.__getitem__):
            while starts and not self._starts_with(index, starts[-1]):
                starts.pop()
            if starts:
                own[starts[-1]] -= whole[index]
            starts.append(index)
        own = np.maximum(own, 0)
        return [float(share) for share in own / own.sum()]

    def _score(self, ids: list[int], tokens: list[ScoredToken]) -> Score:
        logprobs, ranks = [token.logprob for token in tokens], [token.rank for token in tokens]
        tops = None if self._top is None else [dict(token.top) for token in tokens]
        is_greedy = all(rank == 1 for rank in ranks)
        return Score(math.fsum(logprobs), is_greedy, ids, logprobs, ranks, tops)

    def _starts_with(self, index: int, other: int) -> bool:
        start = self.continuations[other]
        return self.continuations[index][: len(start)] == start
