"""The sequences that wait, most urgent first. Pure.

The sequences of one owner, such as a batch, have one place in the line between them, and go to the
back each time that one is served. So however many they are, they delay the others by one turn.
"""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain

from ct2stream.core.sequence import SECONDS_PER_PRIORITY, Sequence


@dataclass(slots=True)
class _Place:
    since: float
    sequences: OrderedDict[Sequence, None] = field(default_factory=OrderedDict)


class WaitingQueue:
    """No change to it, and no look at its front, takes longer as more sequences wait."""

    def __init__(self) -> None:
        self._levels: dict[float, OrderedDict[object, _Place]] = {}  # by priority
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __contains__(self, sequence: Sequence) -> bool:
        place = self._place(sequence)
        return place is not None and sequence in place.sequences

    def __iter__(self) -> Iterator[Sequence]:
        return chain.from_iterable(self._by_priority())

    def add(self, sequence: Sequence, now: float, resumes: bool = False) -> None:
        """One that `resumes` goes to the front."""
        level = self._levels.setdefault(sequence.priority, OrderedDict())
        place = level.setdefault(sequence.owner, _Place(now))
        place.sequences[sequence] = None
        self._count += 1
        if resumes:
            place.since = min(place.since, next(iter(level.values())).since)
            place.sequences.move_to_end(sequence, last=False)
            level.move_to_end(sequence.owner, last=False)

    def remove(self, sequence: Sequence) -> None:
        level = self._levels[sequence.priority]
        del level[sequence.owner].sequences[sequence]
        self._count -= 1
        if not level[sequence.owner].sequences:
            del level[sequence.owner]
        if not level:
            del self._levels[sequence.priority]

    def rank(self, sequence: Sequence, now: float) -> float:
        """Its priority, less what it has earned by waiting."""
        waited = now - self._levels[sequence.priority][sequence.owner].since
        return sequence.priority - waited / SECONDS_PER_PRIORITY

    def take(self, sequence: Sequence, now: float) -> None:
        """It starts, and keeps its rank."""
        sequence.rank = self.rank(sequence, now)
        self.remove(sequence)
        self.send_back(sequence, now)

    def send_back(self, sequence: Sequence, now: float) -> None:
        """Its owner is being served, so those of its sequences that wait go to the back."""
        if place := self._place(sequence):
            place.since = now
            self._levels[sequence.priority].move_to_end(sequence.owner)

    def first(self) -> Sequence | None:
        return next(iter(self), None)

    def fronts(self) -> list[Sequence]:
        """The first of each priority, in the line's order."""
        return [next(sequences) for sequences in self._by_priority()]

    def _by_priority(self) -> Iterator[Iterator[Sequence]]:
        """The sequences of each priority, in the line's order."""
        for _, level in sorted(self._levels.items(), key=self._urgency):
            yield (sequence for place in level.values() for sequence in place.sequences)

    def _place(self, sequence: Sequence) -> _Place | None:
        level = self._levels.get(sequence.priority)
        return level.get(sequence.owner) if level else None

    @staticmethod
    def _urgency(item: tuple[float, OrderedDict[object, _Place]]) -> float:
        priority, level = item
        return next(iter(level.values())).since + SECONDS_PER_PRIORITY * priority
