"""Drafts for one request, and estimates of how often each kind of draft is right."""

import math
from collections import deque
from collections.abc import Sequence

from ct2stream.draft.budget import Budget
from ct2stream.draft.corpus import Matcher
from ct2stream.draft.lookup import Lookup

DraftSource = Lookup | Matcher

_FIRST_TRUST = 0.25  # so at first a match of four tokens has an even chance of continuing
FIRST_ACCEPTANCE = 0.7
# Learning rates. An unused draft model's estimate slowly recovers, so that it is tried again.
_TRUST_STEP, _ACCEPTANCE_STEP, _RECOVERY_STEP = 0.5, 0.1, 0.003


class Drafter:
    """Follows a reply through its `sources`, and learns from their guesses, used or not."""

    def __init__(self, sources: Sequence[DraftSource], vocabulary_size: int) -> None:
        self._sources, self._vocabulary_size = sources, vocabulary_size
        self._trust = _FIRST_TRUST  # times a match's length, the odds that it continues
        self.guesses: deque[int] = deque()  # the draft model's guesses at the next tokens
        self.acceptance = FIRST_ACCEPTANCE  # how often those are right

    def push(self, token_id: int) -> None:
        if (source := self._best_source()) and (guess := source.propose(1)):
            surprise = (guess == [token_id]) - self._chance(source.length)
            self._trust *= math.exp(_TRUST_STEP * surprise)
        for source in self._sources:
            source.push(token_id)

        if not self.guesses:
            self.acceptance += _RECOVERY_STEP * (FIRST_ACCEPTANCE - self.acceptance)
        elif self.guesses.popleft() == token_id:
            self.acceptance += _ACCEPTANCE_STEP * (1 - self.acceptance)
        else:
            self.acceptance -= _ACCEPTANCE_STEP * self.acceptance
            self.guesses.clear()

    @property
    def lookup_chance(self) -> float:
        """The probability that the first token from `look_up` is right."""
        source = self._best_source()
        return self._chance(source.length) if source else 0

    def look_up(self, most: int, budget: Budget) -> list[int]:
        """Return the tokens that followed the longest match, as many as are worth checking."""
        draft: list[int] = []
        if source := self._best_source():
            chance = 1.0
            for token in source.propose(most):
                chance *= self._chance(source.length + len(draft))
                # A corpus that was given as ids may be another tokenizer's.
                if token >= self._vocabulary_size or not budget.take(chance):
                    break
                draft.append(token)
        return draft

    def _best_source(self) -> DraftSource | None:
        return max(self._sources, key=lambda source: source.length, default=None)

    def _chance(self, matched: int) -> float:
        """Return the probability that a match continues, which grows with its length."""
        odds = self._trust * matched
        return odds / (1 + odds)
