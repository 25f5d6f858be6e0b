"""The queue of waiting sequences, most urgent first. Pure.

All the sequences of one owner, such as a batch, share one place in the queue, which moves to the
back whenever one of them is served. So even a huge batch delays other requests by only one turn.
"""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain

from ct2stream.core.sequence import SECONDS_PER_PRIORITY, Sequence


@dataclass(slots=True)
class _Place:
    since: float  # when the owner began to wait, or was last served
    sequences: OrderedDict[Sequence, None] = field(default_factory=OrderedDict)


class WaitingQueue:
    """Adding, removing and finding the first take no longer as the queue grows."""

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
        """Add a sequence at the back of its priority, or at the front if it `resumes`."""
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
        """Return its priority, lowered by the time that it has waited. Lower is more urgent."""
        waited = now - self._levels[sequence.priority][sequence.owner].since
        return sequence.priority - waited / SECONDS_PER_PRIORITY

    def take(self, sequence: Sequence, now: float) -> None:
        """Remove a sequence that is starting, and record its rank at this moment."""
        sequence.rank = self.rank(sequence, now)
        self.remove(sequence)
        self.send_back(sequence, now)

    def send_back(self, sequence: Sequence, now: float) -> None:
        """Move the place of this sequence's owner to the back, because it is being served."""
        if place := self._place(sequence):
            place.since = now
            self._levels[sequence.priority].move_to_end(sequence.owner)

    def first(self) -> Sequence | None:
        return next(iter(self), None)

    def fronts(self) -> list[Sequence]:
        """Return the first sequence of each priority, in the queue's order."""
        return [next(sequences) for sequences in self._by_priority()]

    def _by_priority(self) -> Iterator[Iterator[Sequence]]:
        """Yield the sequences of each priority, starting with the priority that is served next."""
        for _, level in sorted(self._levels.items(), key=self._urgency):
            yield (sequence for place in level.values() for sequence in place.sequences)

    def _place(self, sequence: Sequence) -> _Place | None:
        level = self._levels.get(sequence.priority)
        return level.get(sequence.owner) if level else None

    @staticmethod
    def _urgency(item: tuple[float, OrderedDict[object, _Place]]) -> float:
        priority, level = item
        return next(iter(level.values())).since + SECONDS_PER_PRIORITY * priority
