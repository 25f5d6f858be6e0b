"""A smaller model that guesses at replies, in steps of its own between those of the main model.

Its KV cache follows a sequence only while drafts are worth making, and catches up when they are.
"""

import logging
from collections.abc import Container
from dataclasses import dataclass

from ct2stream.backend.opening import Engines
from ct2stream.backend.stepper import Span, Stepper
from ct2stream.config import ModelConfig, PageLayout
from ct2stream.continuous.pages import PagePool, PageTable
from ct2stream.continuous.scheduler import Segment
from ct2stream.core.cores import shared_cores
from ct2stream.core.sequence import Sequence
from ct2stream.draft.budget import READING, Budget
from ct2stream.draft.drafter import Drafter
from ct2stream.sampling.distribution import Scores

_CATCHING_UP = 256  # tokens between two of the main model's steps


@dataclass(slots=True)
class _Draft:
    segment: Segment
    drafter: Drafter
    table: PageTable
    chance: float = 1  # that all of it so far is accepted


class DraftModel:
    """`config` has the tokens that both models share. `cost` is its size over the main model's."""

    def __init__(
        self, engines: Engines, config: ModelConfig, layout: PageLayout, cost: float
    ) -> None:
        self.engines, self.layout, self.pool = engines, layout, PagePool(layout)
        self._config, self._cost = config, cost
        self._stepper = Stepper(engines, layout, config.tokens[0])
        self._tables: dict[Sequence, PageTable] = {}

    def keep_only(self, running: Container[Sequence]) -> None:
        for sequence in [sequence for sequence in self._tables if sequence not in running]:
            self.pool.retire(self._tables.pop(sequence), sequence)

    def draft(self, segments: list[Segment], budget: Budget) -> None:
        """Add to each segment's draft for as long as that is worth a step of this model."""
        try:
            drafts = self._caught_up(segments, budget)
            while drafts:
                drafts = self._worth_a_step(self._guess(drafts, budget), budget)
        except Exception:  # a draft is only a guess, so the replies can do without
            logging.getLogger("ct2stream").exception("The draft model failed")
            for sequence, *_ in segments:
                sequence.drafter = None

    def _caught_up(self, segments: list[Segment], budget: Budget) -> list[_Draft]:
        """The drafts that are worth starting, and whose sequences one step can finish reading."""
        drafts = [
            _Draft(segment, drafter, self._table(segment.sequence))
            for segment in segments
            if (drafter := segment.sequence.drafter)
        ]
        ready, left = [], _CATCHING_UP
        for draft in self._worth_a_step(drafts, budget):
            tokens, table = draft.segment.sequence.tokens, draft.table
            if not table.length:
                self.pool.reuse(table, len(tokens))
            if len(tokens) - table.length <= left:
                ready.append(draft)
                left -= len(tokens) - table.length
            elif left:
                self._run([self._span(table, tokens[table.length : table.length + left], 0)], [])
                self.pool.advance(table, table.length + left, draft.segment.sequence.bulk)
                left = 0
        return ready

    def _table(self, sequence: Sequence) -> PageTable:
        if sequence not in self._tables:
            self._tables[sequence] = self.pool.new_table(sequence.keys)
        return self._tables[sequence]

    def _worth_a_step(self, drafts: list[_Draft], budget: Budget) -> list[_Draft]:
        time = 1 + self._cost * (READING / max(1, len(drafts)) + 1)
        return [
            draft
            for draft in drafts
            if len(draft.segment.draft) < draft.segment.room
            and draft.segment.end + len(draft.segment.draft) <= self._config.context_length
            and budget.is_worth(draft.chance * draft.drafter.acceptance, time)
        ]

    def _guess(self, drafts: list[_Draft], budget: Budget) -> list[_Draft]:
        """One step. Returns the drafts that it has added to."""
        spans = []
        for draft in drafts:
            (sequence, end, *_), guesses = draft.segment, draft.segment.draft
            if guesses:
                spans.append(self._span(draft.table, guesses[-1:], 1, end + len(guesses) - 1))
            else:
                spans.append(self._span(draft.table, sequence.tokens[draft.table.length :], 1))
        guessed = self._run(spans, [draft.segment for draft in drafts])
        budget.spend(self._cost * (READING + len(drafts)))
        longer = []
        for draft, (token, chance) in zip(drafts, guessed, strict=True):
            segment = draft.segment
            if not segment.draft:  # guesses are never cached, since they may be wrong
                self.pool.advance(draft.table, segment.end, segment.sequence.bulk)
                draft.drafter.guesses.clear()
            draft.drafter.guesses.append(token)
            draft.chance *= chance
            if budget.take(draft.chance):
                segment.draft.append(token)
                longer.append(draft)
        return longer

    def _span(self, table: PageTable, ids: list[int], outputs: int, start: int = 0) -> Span:
        start = start or table.length
        self.pool.extend(table, start + len(ids))
        # The main model may have more ids, which pad its vocabulary.
        known = [token if token < len(self._config.tokens) else 0 for token in ids]
        return Span(start, known, outputs, table.addresses(start + len(ids)))

    def _run(self, spans: list[Span], guessing: list[Segment]) -> list[tuple[int, float]]:
        """Returns each segment's next guess, and its chance."""
        guessed: list[tuple[int, float]] = []

        def choose(logits: Scores) -> list[tuple[int, float]]:
            for segment, row in zip(guessing, logits, strict=False):
                known = row[: len(self._config.tokens)]
                guessed.append(segment.sequence.rules.guess(known, len(segment.draft)))
            return []

        cores = shared_cores()
        with cores.turn(self.engines.cores):
            threads = cores.begin_step(self.engines.cores)
            self._stepper.run(spans, threads, False, choose, lambda _: True)
        return guessed
