"""Recognising prompts that share a prefix, and conversations that grow, to cache what will pay.

An entry is built from nothing, so one that replaces a shorter one pays for that one's tokens again.
As in ski rental, that is done once feeding the tails again has cost as much.
"""

import bisect
from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass

from ct2stream.scheduling.jobs import Job
from ct2stream.scheduling.prefixes import Entry, PrefixCache
from ct2stream.scheduling.tokens import count, first, shared_length, unpack

MIN_SHARED = 32  # tokens; a shorter prefix saves too little to split batches for
_MIN_PRIVATE = 64  # the same, for an entry that is built on a guess
_REMEMBERED = 512
_SNAP = 8
_GENERATION_PROMPT = 12  # the last tokens of a chat, which the next turn may spell otherwise
_LIKELY = 0.2  # the share of new conversations that must go on, for each to be worth an entry
_MEMORY = 0.95


@dataclass(slots=True)
class _Seen:
    lasting: int
    debt: int  # tokens that it and the prompts before it fed again
    opening: bool  # a chat that no earlier prompt led up to, and none has gone on from yet


class History:
    def __init__(self, cache: PrefixCache, turn_marks: Collection[int] = ()) -> None:
        self.cache, self._turn_marks = cache, turn_marks
        self._seen: OrderedDict[bytes, _Seen] = OrderedDict()
        self._sorted: list[bytes] = []  # a prompt shares most with one of its two neighbours
        self._opened = self._continued = 4.0

    def observe(self, job: Job) -> None:
        """Note a new request, and promise an entry for what it shares with an earlier one."""
        cache, tokens, length = self.cache, job.leg.tokens, job.leg.length
        if not cache.capacity or job.seeded or length < MIN_SHARED + 2:
            return
        cached = cache.use(tokens)
        job.lasting = self._lasting(tokens) if job.chat else length - 2
        shared, nearest = self._nearest(tokens)
        earlier = self._seen.get(nearest)
        grows = (
            earlier is not None
            and job.answered == job.chat
            and MIN_SHARED <= earlier.lasting <= shared
            and length > count(nearest)
        )
        self._count_opening(job, earlier if grows else None)
        job.recurs = not job.bulk and (
            grows or (job.chat and self._continued >= _LIKELY * self._opened)
        )

        shared = self._snapped(tokens, min(shared, length - 2))
        debt = 0
        if earlier is not None and shared - cached >= MIN_SHARED:
            debt = earlier.debt + shared - cached
            if shared >= 2 * cached or earlier.debt >= cached:
                key = first(tokens, job.lasting if grows and job.chat else shared)
                cache.withdraw(key)
                debt = 0 if cache.admit(key) else debt
            cache.regret += (shared - cached) * bool(cache.refused)
        self._remember(tokens, _Seen(job.lasting, debt, job.chat and not grows))

    def own_entry(self, job: Job, cached: int) -> Entry | None:
        """An entry for a row that runs alone and is likely to be back, if that is nearly free."""
        corrected = job.constrained or (job.logits and job.refed)
        length = job.leg.length - 2 if corrected else job.lasting * job.recurs
        if job.seeded or length - cached < (MIN_SHARED if job.refed else _MIN_PRIVATE):
            return None
        if cached > max(length // 4, job.refed):
            return None
        entry = self.cache.admit(first(job.leg.tokens, length))
        if entry is None:
            self.cache.regret += (length - cached) * bool(job.refed and self.cache.refused)
        else:
            job.refed = 0
        return entry

    def _nearest(self, tokens: bytes) -> tuple[int, bytes]:
        place = bisect.bisect_left(self._sorted, tokens)
        neighbours = self._sorted[max(0, place - 1) : place + 1]
        return max(((shared_length(tokens, n), n) for n in neighbours), default=(0, b""))

    def _lasting(self, tokens: bytes) -> int:
        ids = unpack(tokens)
        ends = range(len(ids) - _GENERATION_PROMPT, len(ids) - 1)
        return next((end for end in ends if ids[end - 1] in self._turn_marks), ends[0])

    def _snapped(self, tokens: bytes, shared: int) -> int:
        """Two questions may start with the same word by chance: end at the turn's start instead."""
        ids = unpack(first(tokens, shared))
        ends = range(shared, max(shared - _SNAP, MIN_SHARED - 1), -1)
        return next((end for end in ends if ids[end - 1] in self._turn_marks), shared)

    def _count_opening(self, job: Job, continued: _Seen | None) -> None:
        if continued is not None:
            self._continued += continued.opening
            continued.opening = False
        elif job.chat:
            self._opened = self._opened * _MEMORY + 1
            self._continued *= _MEMORY

    def _remember(self, tokens: bytes, seen: _Seen) -> None:
        if self._seen.pop(tokens, None) is None:
            bisect.insort(self._sorted, tokens)
        self._seen[tokens] = seen
        if len(self._seen) > _REMEMBERED:
            oldest, _ = self._seen.popitem(last=False)
            del self._sorted[bisect.bisect_left(self._sorted, oldest)]
