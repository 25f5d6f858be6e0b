"""Which sequences run, and which of their tokens the next step computes. Pure.

Every reply gets its next token, and prompts take turns at what is left of the step. Pre-emption
only frees a sequence's pages, and puts it back in the line.
"""

from collections import Counter
from itertools import islice
from typing import NamedTuple

from ct2stream.config import PAGE
from ct2stream.continuous.pages import PagePool, PageTable
from ct2stream.core.bounds import SHORT
from ct2stream.core.line import Line
from ct2stream.core.sequence import Sequence
from ct2stream.core.totals import Totals

# The tokens of a step. While a prompt is read, that is the gap between a reply's tokens.
BUDGET = 128
_BUDGET_WITH_NO_REPLIES = 256
_TURN = PAGE  # tokens; and the least that prompts get of any step


class Segment(NamedTuple):
    sequence: Sequence
    end: int  # its tokens are computed up to here
    outputs: int  # how many tokens it can choose
    draft: list[int]  # guesses at all but the last of those, which are computed too


class Scheduler:
    def __init__(self, waiting: Line, pool: PagePool, max_running: int, totals: Totals) -> None:
        self.running: dict[Sequence, PageTable] = {}
        self.memory: float = 0  # bytes, for the pages of those
        self._waiting, self._pool, self._max_running = waiting, pool, max_running
        self._totals = totals
        self._reading = Line()  # those of the running whose prompts are not yet read

    def schedule(self, now: float) -> list[Segment]:
        while self._lacks_memory() and (victims := self._sharing_memory()):
            self._preempt(max(victims, key=_expendability), now, resumes=True)
        self._admit(now)
        replies = [sequence for sequence in self.running if sequence not in self._reading]
        left = BUDGET if replies else _BUDGET_WITH_NO_REPLIES
        left -= sum(len(sequence.tokens) - self.running[sequence].length for sequence in replies)
        ends = self._read_prompts(max(left, _TURN), now)
        # Drafts get only what nobody else wants.
        spare = 0 if ends else max(0, left) // max(1, len(replies))
        segments = [_reply_segment(sequence, spare) for sequence in replies]
        for sequence, end in ends.items():
            chooses = end == len(sequence.tokens) and not sequence.prefill
            segments.append(Segment(sequence, end, int(chooses), []))
        return segments

    def advance(self, sequence: Sequence, end: int, now: float) -> None:
        """A step has computed it up to `end`."""
        self._pool.advance(self.running[sequence], end)
        sequence.reached = max(sequence.reached, end)
        if len(sequence.tokens) - end > _TURN and sequence not in self._reading:
            self._reading.add(sequence, now)  # a grammar has forced a long text

    def remove(self, sequence: Sequence) -> None:
        table = self.running.pop(sequence)
        if sequence in self._reading:
            self._reading.remove(sequence)
        # Where a prompt was cut off is no end that its sender chose.
        if table.length > sequence.request.prompt_tokens:
            self._pool.publish(table, table.length)
        self._pool.release(table)

    def _admit(self, now: float) -> None:
        for served in self.running:
            self._waiting.send_back(served, now)
        while (sequence := self._waiting.first()) and self._start(sequence, now):
            pass
        # A short one need not wait behind one that waits for memory.
        short = filter(_is_short, islice(self._waiting, self._max_running))
        if not any(map(_is_short, self.running)) and (sequence := next(short, None)):
            self._start(sequence, now)

    def _start(self, sequence: Sequence, now: float) -> bool:
        """Let it run if there is room, or if others must yield theirs to it."""
        if len(self.running) >= self._max_running and not self._yielding_to(sequence):
            return False
        table = self.running[sequence] = self._pool.new_table(sequence.keys)
        self._pool.reuse(table, len(sequence.tokens))
        while len(self.running) > self._max_running or self._is_crowded_by(sequence):
            if not (victims := self._yielding_to(sequence)):
                self._pool.release(self.running.pop(sequence))
                return False
            victim = max(victims, key=_expendability)
            victim.preemptions += 1
            self._preempt(victim, now, resumes=False)
        self._waiting.take(sequence, now)
        self._reading.add(sequence, now)
        return True

    def _is_crowded_by(self, newcomer: Sequence) -> bool:
        sharing = self._sharing_memory() if self._lacks_memory() else []
        return newcomer in sharing if _is_short(newcomer) else bool(sharing)

    def _yielding_to(self, newcomer: Sequence) -> list[Sequence]:
        """Those that are less urgent, or whose owner has more than its share of the places."""
        others = [sequence for sequence in self.running if sequence is not newcomer]
        places = Counter(sequence.owner for sequence in others)
        return [
            other
            for other in others
            if other.yields_to(newcomer)
            or (
                other.priority >= newcomer.priority
                and places[other.owner] > places[newcomer.owner] + 1
            )
        ]

    def _lacks_memory(self) -> bool:
        lacking = (self._pool.lacking(table, len(s.tokens)) for s, table in self.running.items())
        return self._pool.held_bytes + sum(lacking) > self.memory

    def _sharing_memory(self) -> list[Sequence]:
        """All but a lone short sequence and a lone long one, which run whatever they need."""
        kinds = Counter(map(_is_short, self.running))
        return [sequence for sequence in self.running if kinds[_is_short(sequence)] > 1]

    def _preempt(self, sequence: Sequence, now: float, resumes: bool) -> None:
        self.remove(sequence)
        self._waiting.add(sequence, now, resumes)
        self._totals.add(preemptions=1)

    def _read_prompts(self, left: int, now: float) -> dict[Sequence, int]:
        """How far each prompt is to be read in this step."""
        ends: dict[Sequence, int] = {}
        coming: set[bytes] = set()  # the prefixes that this step will cache
        followers = []
        while left and (sequence := self._reading.first()):
            table, keys, length = self.running[sequence], sequence.keys, len(sequence.tokens)
            if sequence not in ends:
                self._pool.reuse(table, length)
                # In the next step it can skip what another is about to read.
                following = keys.ends(table.length, min(length, table.length + PAGE))
                if table.length < length - 1 and not coming.isdisjoint(map(keys.key, following)):
                    self._reading.remove(sequence)
                    followers.append(sequence)
                    continue
            start = ends.get(sequence, table.length)
            end = ends[sequence] = min(length, start + min(left, _TURN))
            left -= end - start
            if self._pool.capacity:
                coming.update(map(keys.key, keys.ends(start, end)))
            self._reading.send_back(sequence, now)
            if end == length:
                self._reading.remove(sequence)
        for sequence in reversed(followers):
            self._reading.add(sequence, now, resumes=True)
        return ends


def _expendability(sequence: Sequence) -> tuple[float, int]:
    """The least urgent goes first, and of those the newest."""
    return sequence.priority, sequence.request.id


def _is_short(sequence: Sequence) -> bool:
    return len(sequence.tokens) <= SHORT


def _reply_segment(sequence: Sequence, spare: int) -> Segment:
    most = min(spare, sequence.request.remaining - 1)
    draft = sequence.drafter.draft(most) if sequence.drafter and most > 0 else []
    return Segment(sequence, len(sequence.tokens), 1 + len(draft), draft)
