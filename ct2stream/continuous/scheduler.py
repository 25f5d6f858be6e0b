"""Decides which sequences run, and which of their tokens the next step computes. Pure.

Every reply gets its next token, and prompts take turns at the rest of the step's budget.
Pre-emption just frees a sequence's pages and puts it back in the queue.
"""

from collections import Counter
from itertools import islice
from typing import NamedTuple

from ct2stream.config import PAGE
from ct2stream.continuous.pages import PagePool, PageTable
from ct2stream.continuous.scoring import branch_tokens
from ct2stream.core.bounds import SHORT, always_runs
from ct2stream.core.sequence import Sequence
from ct2stream.core.totals import Totals
from ct2stream.core.waiting_queue import WaitingQueue

# The tokens in a step. During a prefill, this sets the delay between the tokens of other replies.
BUDGET = 128
_BUDGET_WITH_NO_REPLIES = 256
_FORCED = 8  # how many grammar-forced tokens a reply may add to a step, even a full one
_LONGEST_DRAFT = 32
_TURN = PAGE  # the tokens in one prompt's turn, and the least that prompts get of any step


class Segment(NamedTuple):
    sequence: Sequence
    end: int  # the step computes its tokens up to here
    chooses: bool  # whether that is all of them, so that the step chooses the next token
    max_draft: int  # the most draft tokens that may be added
    draft: list[int]  # guessed next tokens, which the runner adds and the step computes too


class Scheduler:
    def __init__(
        self, waiting: WaitingQueue, pool: PagePool, max_running: int, totals: Totals
    ) -> None:
        self.running: dict[Sequence, PageTable] = {}
        self.memory: float = 0  # the limit on running sequences' pages, in bytes
        self._waiting, self._pool, self._max_running = waiting, pool, max_running
        self._totals = totals
        self._prefilling = WaitingQueue()  # running, but still being prefilled or scored
        self._overtaker: Sequence | None = None  # a short one that started out of turn

    def schedule(self, now: float) -> list[Segment]:
        while self._excess() > 0 and (victims := _preemptible(list(self.running))):
            victim = max(victims, key=_expendability)
            self._preempt(victim, now, resumes=victim is not self._overtaker)
        self._admit(now)
        replies = {
            s: table.length for s, table in self.running.items() if s not in self._prefilling
        }
        left = BUDGET if replies else _BUDGET_WITH_NO_REPLIES
        left -= sum(min(len(s.tokens) - start, _FORCED) for s, start in replies.items())
        ends = self._plan_prefills(max(left, _TURN), now)
        # Drafts, and forced tokens beyond `_FORCED`, get only the budget that nothing else needs.
        spare = 0 if ends else max(0, left) // max(1, len(replies))
        segments = [_reply_segment(sequence, start, spare) for sequence, start in replies.items()]
        for sequence, end in ends.items():
            chooses = end == len(sequence.tokens) and not (sequence.prefill or sequence.scorer)
            segments.append(Segment(sequence, end, chooses, 0, []))
        return segments

    def advance(self, sequence: Sequence, end: int) -> None:
        """Record that a step has computed the sequence up to `end`."""
        self._pool.advance(self.running[sequence], end, expendable=sequence.bulk)
        sequence.reached = max(sequence.reached, end)

    def remove(self, sequence: Sequence) -> None:
        self._pool.retire(self.running.pop(sequence), sequence)
        if sequence in self._prefilling:
            self._prefilling.remove(sequence)
        if sequence is self._overtaker:
            self._overtaker = None

    def _admit(self, now: float) -> None:
        places = Counter(sequence.owner for sequence in self.running)
        for served in sorted(self.running, key=lambda sequence: places[sequence.owner]):
            self._waiting.send_back(served, now)
        while (sequence := self._waiting.first()) and self._start(sequence, now):
            if not sequence.reached:  # a new request has started, so the queue has moved on
                self._overtaker = None
        # The first of each priority may pre-empt another, wherever it stands in the queue.
        for front in self._waiting.fronts()[1:]:
            if len(self.running) >= self._max_running:
                self._start(front, now)
        # One short sequence at a time may overtake one that waits for memory. More could starve it.
        short = next(filter(_is_short, islice(self._waiting, self._max_running)), None)
        if short and not self._overtaker and self._start(short, now):
            self._overtaker = short

    def _start(self, sequence: Sequence, now: float) -> bool:
        """Start a sequence if there is room or pre-emption can make room. Return whether it did."""
        others, sequence.rank = list(self.running), self._waiting.rank(sequence, now)
        if len(others) >= self._max_running and not _yielding_to(sequence, others):
            return False
        table = self.running[sequence] = self._pool.new_table(sequence.keys)
        self._pool.reuse(table, sequence.known)
        if (victims := self._victims_for(sequence, others)) is None:
            self._pool.release(self.running.pop(sequence))
            return False
        for victim in victims:
            victim.preemptions += 1
            self._preempt(victim, now, resumes=False)
        self._waiting.take(sequence, now)
        self._prefilling.add(sequence, now)
        return True

    def _victims_for(self, newcomer: Sequence, others: list[Sequence]) -> list[Sequence] | None:
        """Return the sequences to pre-empt for it, or None if that cannot make enough room."""
        victims, staying, excess = [], list(others), self._excess()
        while len(staying) >= self._max_running or (
            excess > 0 and not always_runs(newcomer.extent, [s.extent for s in staying])
        ):
            if not (yielding := _yielding_to(newcomer, staying)):
                return None
            victims.append(victim := max(yielding, key=_expendability))
            staying.remove(victim)
            table = self.running[victim]
            excess -= table.unshared_bytes() + self._pool.lacking(table, victim.extent)
        return victims

    def _excess(self) -> float:
        """Return the bytes by which the running sequences will exceed the limit, once prefilled."""
        lacking = (self._pool.lacking(table, s.extent) for s, table in self.running.items())
        return self._pool.held_bytes + sum(lacking) - self.memory

    def _preempt(self, sequence: Sequence, now: float, resumes: bool) -> None:
        self.remove(sequence)
        self._waiting.add(sequence, now, resumes)
        self._totals.add(preemptions=1)

    def _plan_prefills(self, left: int, now: float) -> dict[Sequence, int]:
        """Share `left` tokens among the prompts, and return where each will end in this step."""
        ends: dict[Sequence, int] = {}
        coming: set[bytes] = set()  # the prefixes that this step will cache
        unfinished = []  # sequences that are done with this step, but need another
        while left and (sequence := self._prefilling.first()):
            table, keys, length = self.running[sequence], sequence.keys, len(sequence.tokens)
            if sequence.scorer and table.length == length:
                length += branch_tokens(sequence, sequence.scorer)
            elif sequence not in ends:
                self._pool.reuse(table, known := sequence.known)
                # If this step computes the same tokens for another sequence, wait and reuse them.
                following = keys.ends(table.length, min(known, table.length + PAGE))
                if table.length < known - 1 and not coming.isdisjoint(map(keys.key, following)):
                    self._prefilling.remove(sequence)
                    unfinished.append(sequence)
                    continue
            start = ends.get(sequence, table.length)
            end = ends[sequence] = min(length, start + min(left, _TURN))
            left -= end - start
            if self._pool.capacity:
                coming.update(map(keys.key, keys.ends(start, min(end, len(sequence.tokens)))))
            self._prefilling.send_back(sequence, now)
            if end == length:
                self._prefilling.remove(sequence)
                if sequence.scorer:
                    unfinished.append(sequence)
        for sequence in reversed(unfinished):
            self._prefilling.add(sequence, now, resumes=True)
        return ends


def _yielding_to(newcomer: Sequence, running: list[Sequence]) -> list[Sequence]:
    """Return those that are less urgent, or whose owner has more than its share of the slots."""
    places = Counter(sequence.owner for sequence in running)
    share = places[newcomer.owner] + 1
    return [
        other
        for other in running
        if other.yields_to(newcomer)
        or (other.priority >= newcomer.rank and places[other.owner] > share)
    ]


def _preemptible(running: list[Sequence]) -> list[Sequence]:
    """Leave out a lone short sequence and a lone long one, which may exceed the memory limit."""
    kinds = Counter(map(_is_short, running))
    return [sequence for sequence in running if kinds[_is_short(sequence)] > 1]


def _expendability(sequence: Sequence) -> tuple[float, int]:
    """The least urgent sequence is pre-empted first, and among equals the newest."""
    return sequence.priority, sequence.request.id


def _is_short(sequence: Sequence) -> bool:
    return sequence.extent <= SHORT


def _reply_segment(sequence: Sequence, start: int, spare: int) -> Segment:
    if (end := start + _FORCED + spare) < len(sequence.tokens):
        return Segment(sequence, end, False, 0, [])
    max_draft = min(spare, _LONGEST_DRAFT, sequence.request.remaining - 1)
    return Segment(sequence, len(sequence.tokens), True, max_draft, [])
