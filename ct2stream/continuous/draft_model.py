"""A smaller model that drafts replies, in its own steps between those of the main model.

It computes a sequence's tokens only while drafting is worthwhile, so it may have to catch up first.
"""

import logging
from collections.abc import Container
from dataclasses import dataclass

import numpy as np

from ct2stream.backend.opening import open_engines
from ct2stream.backend.stepper import Span, Stepper
from ct2stream.config import PAGE
from ct2stream.continuous.pages import PagePool, PageTable
from ct2stream.continuous.scheduler import Segment
from ct2stream.convert.folder import ModelFolder
from ct2stream.convert.paging import paged_layers
from ct2stream.core.cores import shared_cores
from ct2stream.core.sequence import Sequence
from ct2stream.draft.budget import BASE_TIME, Budget
from ct2stream.draft.drafter import FIRST_ACCEPTANCE, Drafter
from ct2stream.sampling.distribution import Scores

logger = logging.getLogger("ct2stream")

_CATCHING_UP = 256  # the most tokens that it catches up on between two of the main model's steps


@dataclass(slots=True)
class _Draft:
    segment: Segment
    drafter: Drafter
    chance: float = 1  # the probability that the whole draft so far is accepted


def _token_time(cost: float, drafts: int) -> float:
    """Return the time to draft and check one token, when `drafts` replies share each step."""
    return cost * (BASE_TIME / drafts + 1) + 1


def load_draft_model(folder: ModelFolder, main: ModelFolder, cores: int) -> "DraftModel | None":
    cost = folder.step_bytes / main.step_bytes
    if Budget(1).is_worth(FIRST_ACCEPTANCE, _token_time(cost, 1)):
        return DraftModel(folder, min(len(folder.tokens), len(main.tokens)), cost, cores)
    logger.warning(
        "The draft_model is %s of the main model's size, so its drafts would not pay, and it is "
        "not loaded. Choose one of about a tenth.",
        f"{cost:.0%}",
    )
    return None


class DraftModel:
    """Both models share the ids below `size`. `cost` is its time for a step over the main's."""

    def __init__(self, folder: ModelFolder, size: int, cost: float, cores: int) -> None:
        self._size, self._cost = size, cost
        self._context_length = folder.review.context_length(None, None)
        self.memory: float = 0  # the limit on running sequences' pages, in bytes
        self.engines = open_engines(
            folder.path,
            kind="decoder",
            paged=True,
            device="cpu",
            indexes=[0],
            compute_type="default",
            threads=cores,
        )
        self._stepper = Stepper(self.engines, paged_layers(folder.contents), folder.tokens[0])
        self.pool = PagePool(self._stepper.layout)
        self._tables: dict[Sequence, PageTable] = {}

    def keep_only(self, running: Container[Sequence]) -> None:
        for sequence in [sequence for sequence in self._tables if sequence not in running]:
            self.pool.retire(self._tables.pop(sequence), sequence)

    def draft(self, segments: list[Segment], budget: Budget) -> None:
        """Extend each reply's draft while that pays, and cache the tokens of any `prefill`."""
        try:
            for sequence, end, *_ in segments:
                if sequence.prefill and end <= self._context_length:
                    self._take_from_cache(sequence)
                    if self._has_memory_for(sequence):
                        self._read(sequence, end, _CATCHING_UP, budget)
            drafts = self._caught_up(segments, budget)
            while drafts:
                drafts = self._worth_a_step(self._guess(drafts, budget), budget)
        except Exception:  # a draft is only a guess, so the replies can do without
            logger.exception("The draft model failed")
            for sequence, *_ in segments:
                sequence.drafter = None

    def _caught_up(self, segments: list[Segment], budget: Budget) -> list[_Draft]:
        """Return the drafts that are worth making and can start now. The others catch up a bit."""
        drafts = [_Draft(s, s.sequence.drafter) for s in segments if s.sequence.drafter]
        ready, left = [], _CATCHING_UP
        for draft in self._worth_a_step(drafts, budget):
            sequence, end, *_ = draft.segment
            self._take_from_cache(sequence)
            unread = end - self._tables[sequence].length
            # Drafts save about half of a reply's time. Skip it if catching up would cost more.
            if self._cost * unread > sequence.request.remaining * BASE_TIME / 2:
                continue
            if not self._has_memory_for(sequence):
                continue
            if unread <= left:
                ready.append(draft)
            else:
                self._read(sequence, end, left, budget)
            left = max(0, left - unread)
        return ready

    def _read(self, sequence: Sequence, end: int, most: int, budget: Budget) -> None:
        """Compute up to `most` more of the sequence's tokens, as far as `end`, without drafting."""
        table = self._tables[sequence]
        if ids := sequence.tokens[table.length : min(end, table.length + most)]:
            self._run([self._span(table, table.length, ids, 0)], budget)
            self.pool.advance(table, table.length + len(ids), sequence.bulk)

    def _take_from_cache(self, sequence: Sequence) -> None:
        """Give the sequence a table, with any prefix that is cached by now."""
        if sequence not in self._tables:
            self._tables[sequence] = self.pool.new_table(sequence.keys)
        table, length = self._tables[sequence], len(sequence.tokens)
        if not table.length or length - table.length > PAGE:
            self.pool.reuse(table, length)

    def _has_memory_for(self, sequence: Sequence) -> bool:
        lacking = self.pool.lacking(self._tables[sequence], len(sequence.tokens))
        return self.pool.held_bytes + lacking <= self.memory

    def _worth_a_step(self, drafts: list[_Draft], budget: Budget) -> list[_Draft]:
        return [
            draft
            for draft in drafts
            if len(draft.segment.draft) < draft.segment.max_draft
            and draft.segment.end + len(draft.segment.draft) <= self._context_length
            and budget.is_worth(
                draft.chance * draft.drafter.acceptance, _token_time(self._cost, len(drafts))
            )
        ]

    def _guess(self, drafts: list[_Draft], budget: Budget) -> list[_Draft]:
        """Run one step, and return the drafts that grew by a token."""
        spans = []
        for draft in drafts:
            sequence, end, *_, guesses = draft.segment
            table = self._tables[sequence]
            if guesses:
                spans.append(self._span(table, end + len(guesses) - 1, guesses[-1:], 1))
            else:
                spans.append(self._span(table, table.length, sequence.tokens[table.length :], 1))
        longer = []
        for draft, (token, chance) in zip(drafts, self._run(spans, budget), strict=True):
            sequence, end, *_, guesses = draft.segment
            if not guesses:  # cache only the real tokens, since guesses may be wrong
                self.pool.advance(self._tables[sequence], end, sequence.bulk)
                draft.drafter.guesses.clear()
            draft.drafter.guesses.append(token)
            draft.chance *= chance
            if budget.take(draft.chance):
                guesses.append(token)
                longer.append(draft)
        return longer

    def _span(self, table: PageTable, start: int, ids: list[int], outputs: int) -> Span:
        """Replace any id that only the main model has. At worst, that spoils a guess."""
        return self.pool.span(table, start, [i if i < self._size else 0 for i in ids], outputs)

    def _run(self, spans: list[Span], budget: Budget) -> list[tuple[int, float]]:
        """Return the likeliest token for each output, with its probability."""
        guessed: list[tuple[int, float]] = []

        def choose(logits: Scores) -> list[tuple[int, float]]:
            for row in logits[:, : self._size]:
                token = int(row.argmax())
                guessed.append((token, 1 / float(np.exp(row - row[token]).sum())))
            return []

        cores = shared_cores()
        with cores.turn(self.engines.cores):
            threads = cores.begin_step(self.engines.cores)
            self._stepper.run(spans, threads, False, choose, lambda _: True)
        budget.spend(self._cost * (BASE_TIME + sum(len(span.ids) for span in spans)))
        return guessed
