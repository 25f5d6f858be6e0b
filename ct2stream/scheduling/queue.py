"""The requests that wait, in order of urgency."""

import bisect
import heapq
from collections.abc import Iterator

from ct2stream.scheduling.jobs import Job

# One level of priority is a head start of this long, so a request that has waited gets its turn.
SECONDS_PER_PRIORITY = 10.0


def _due(job: Job) -> tuple[float, int]:
    return job.since + SECONDS_PER_PRIORITY * job.priority, job.number


class Queue:
    """Bulk and sampled requests have lanes of their own, as each kind can be held up as a whole.

    So a look at the queue never has to read past requests that cannot start.
    """

    def __init__(self) -> None:
        self._lanes: dict[tuple[bool, bool], list[Job]] = {
            (bulk, samples): [] for bulk in (False, True) for samples in (False, True)
        }
        self.bulk_served = float("-inf")  # when bulk work last ran

    def __len__(self) -> int:
        return sum(map(len, self._lanes.values()))

    def add(self, job: Job) -> None:
        bisect.insort(self._lanes[job.bulk, job.samples], job, key=_due)

    def remove(self, job: Job) -> None:
        lane = self._lanes[job.bulk, job.samples]
        del lane[bisect.bisect_left(lane, _due(job), key=_due)]

    def all(self) -> list[Job]:
        return [job for lane in self._lanes.values() for job in lane]

    def ready(self, *, bulk: bool, sampled: bool) -> Iterator[Job]:
        """Most urgent first, without the kinds that are switched off."""
        lanes = [
            _up_to_a_seed(lane) if samples else lane
            for (is_bulk, samples), lane in self._lanes.items()
            if (bulk or not is_bulk) and (sampled or not samples)
        ]
        return heapq.merge(*lanes, key=self._urgency)

    def rank(self, job: Job, now: float) -> float:
        """The priority that a request which arrives now must beat, to go before this one."""
        return job.priority - (now - self._since(job)) / SECONDS_PER_PRIORITY

    def _urgency(self, job: Job) -> float:
        return self._since(job) + SECONDS_PER_PRIORITY * job.priority

    def _since(self, job: Job) -> float:
        # A bulk row has not been kept waiting while the rows before it ran.
        return max(job.since, self.bulk_served) if job.bulk else job.since


def _up_to_a_seed(lane: list[Job]) -> Iterator[Job]:
    """A seeded request samples alone, and nothing may overtake it."""
    for job in lane:
        yield job
        if job.seeded:
            return
