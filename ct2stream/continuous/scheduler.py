"""Which sequences run, and which of their tokens the next step computes. Pure.

Every reply gets its next token, and prompts take turns at what is left of the step. Pre-emption
only frees a sequence's pages, and puts it back in the line.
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

# The tokens of a step. While a prompt is read, that is the gap between a reply's tokens.
BUDGET = 128
_BUDGET_WITH_NO_REPLIES = 256
_FORCED = 8  # of the tokens that a grammar has forced on a reply, how many it may put in any step
_LONGEST_DRAFT = 32
_TURN = PAGE  # tokens; and the least that prompts get of any step


class Segment(NamedTuple):
    sequence: Sequence
    end: int  # its tokens are computed up to here
    chooses: bool  # whether those are all, and a token is to follow
    max_draft: int  # tokens
    draft: list[int]  # guesses at what follows, which the runner adds, and are computed too


class Scheduler:
    def __init__(
        self, waiting: WaitingQueue, pool: PagePool, max_running: int, totals: Totals
    ) -> None:
        self.running: dict[Sequence, PageTable] = {}
        self.memory: float = 0  # bytes, for the pages of those
        self._waiting, self._pool, self._max_running = waiting, pool, max_running
        self._totals = totals
        self._prefilling = WaitingQueue()  # running, but still being prefilled or scored
        self._overtaker: Sequence | None = None  # it started ahead of the first in the line

    def schedule(self, now: float) -> list[Segment]:
        while self._excess() > 0 and (victims := _not_alone_of_their_kind(list(self.running))):
            victim = max(victims, key=_expendability)
            self._preempt(victim, now, resumes=victim is not self._overtaker)
        self._admit(now)
        replies = {
            s: table.length for s, table in self.running.items() if s not in self._prefilling
        }
        left = BUDGET if replies else _BUDGET_WITH_NO_REPLIES
        left -= sum(min(len(s.tokens) - start, _FORCED) for s, start in replies.items())
        ends = self._plan_prefills(max(left, _TURN), now)
        # Drafts, and any more forced tokens, get only what nobody else wants.
        spare = 0 if ends else max(0, left) // max(1, len(replies))
        segments = [_reply_segment(sequence, start, spare) for sequence, start in replies.items()]
        for sequence, end in ends.items():
            chooses = end == len(sequence.tokens) and not (sequence.prefill or sequence.scorer)
            segments.append(Segment(sequence, end, chooses, 0, []))
        return segments

    def advance(self, sequence: Sequence, end: int) -> None:
        """A step has computed it up to `end`."""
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
            if not sequence.reached:  # one that resumes has left the same one waiting
                self._overtaker = None
        # The first of each priority may take another's place, wherever it stands in the line.
        for front in self._waiting.fronts()[1:]:
            if len(self.running) >= self._max_running:
                self._start(front, now)
        # A short one need not wait behind one that waits for memory. More would starve that one.
        short = next(filter(_is_short, islice(self._waiting, self._max_running)), None)
        if short and not self._overtaker and self._start(short, now):
            self._overtaker = short

    def _start(self, sequence: Sequence, now: float) -> bool:
        """Let it run if there is room, or if others must yield theirs to it."""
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
        """Those that must make room for it; or None, if all that would yield are not enough."""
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
        """The bytes that the running sequences would take over the limit, once they are read."""
        lacking = (self._pool.lacking(table, s.extent) for s, table in self.running.items())
        return self._pool.held_bytes + sum(lacking) - self.memory

    def _preempt(self, sequence: Sequence, now: float, resumes: bool) -> None:
        self.remove(sequence)
        self._waiting.add(sequence, now, resumes)
        self._totals.add(preemptions=1)

    def _plan_prefills(self, left: int, now: float) -> dict[Sequence, int]:
        """How far each prompt is to be read in this step."""
        ends: dict[Sequence, int] = {}
        coming: set[bytes] = set()  # the prefixes that this step will cache
        unfinished = []  # which want no more of this step
        while left and (sequence := self._prefilling.first()):
            table, keys, length = self.running[sequence], sequence.keys, len(sequence.tokens)
            if sequence.scorer and table.length == length:
                length += branch_tokens(sequence, sequence.scorer)
            elif sequence not in ends:
                self._pool.reuse(table, known := sequence.known)
                # In the next step it can skip what another is about to read.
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
    """Those that are less urgent, or whose owner has more than its share of the places."""
    places = Counter(sequence.owner for sequence in running)
    share = places[newcomer.owner] + 1
    return [
        other
        for other in running
        if other.yields_to(newcomer)
        or (other.priority >= newcomer.rank and places[other.owner] > share)
    ]


def _not_alone_of_their_kind(running: list[Sequence]) -> list[Sequence]:
    """A lone short sequence and a lone long one keep running, whatever they need."""
    kinds = Counter(map(_is_short, running))
    return [sequence for sequence in running if kinds[_is_short(sequence)] > 1]


def _expendability(sequence: Sequence) -> tuple[float, int]:
    """The least urgent goes first, and of those the newest."""
    return sequence.priority, sequence.request.id


def _is_short(sequence: Sequence) -> bool:
    return sequence.extent <= SHORT


def _reply_segment(sequence: Sequence, start: int, spare: int) -> Segment:
    if (end := start + _FORCED + spare) < len(sequence.tokens):
        return Segment(sequence, end, False, 0, [])
    max_draft = min(spare, _LONGEST_DRAFT, sequence.request.remaining - 1)
    return Segment(sequence, len(sequence.tokens), True, max_draft, [])
