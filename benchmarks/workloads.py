"""Requests that arrive on a schedule, and what is measured of them."""

import math
import random
import statistics
import time
from dataclasses import dataclass, field

import numpy as np


@dataclass
class Job:
    """A request for exactly `new_tokens`: every contender holds off the end token."""

    ids: list[int]
    new_tokens: int
    delay: float = 0.0  # from the start of the run
    sampling: dict[str, object] = field(default_factory=lambda: {"temperature": 0})
    arrival: float = 0.0
    times: list[float] = field(default_factory=list)  # when each token reached the caller

    def tick(self) -> None:
        self.times.append(time.perf_counter())

    @property
    def first_token(self) -> float:
        return self.times[0] - self.arrival

    @property
    def whole(self) -> float:
        return self.times[-1] - self.arrival


class Prompts:
    """Stretches of real text. No two start alike, so no cache helps unless it is meant to."""

    def __init__(self, ids: list[int], seed: int) -> None:
        self._ids, self._random, self._seed = ids, random.Random(seed), seed

    def take(self, length: int) -> list[int]:
        start = self._random.randrange(len(self._ids) - length)
        return self._ids[start : start + length]

    def _log_normal(self, draw: random.Random) -> list[int]:
        return self.take(min(400, max(8, round(draw.lognormvariate(math.log(45), 0.8)))))

    def lone(self) -> list[Job]:
        return [Job(self.take(24), 64)]

    def burst(self) -> list[Job]:
        draw = random.Random(self._seed)
        return [Job(self._log_normal(draw), 48) for _ in range(16)]

    def mixed(self) -> list[Job]:
        """The burst, with no two requests' options alike."""
        jobs = self.burst()
        for i, job in enumerate(jobs):
            job.sampling = {"temperature": 0.5 + i / 32, "top_k": 20 + i, "top_p": 0.8 + i / 100}
        return jobs

    def long(self, length: int = 2000) -> list[Job]:
        return [Job(self.take(length), 1)]

    def apart(self, gap: float = 0.08) -> list[Job]:
        draw = random.Random(self._seed)
        return [Job(self.take(draw.randint(20, 80)), 48, delay=i * gap) for i in range(8)]

    def schemas(self) -> list[Job]:
        """The burst, with a schema of its own for each request."""
        jobs = self.burst()
        for job in jobs:
            story = {"type": "string", "minLength": 900}
            name = f"story_{self._random.randrange(10**6)}"
            schema = {"type": "object", "properties": {name: story}, "required": [name]}
            job.sampling = {"temperature": 0, "json_schema": schema}
        return jobs


def tokens_per_second(jobs: list[Job]) -> float:
    assert all(len(job.times) == job.new_tokens for job in jobs), "a reply has the wrong length"
    seconds = max(job.times[-1] for job in jobs) - min(job.arrival for job in jobs)
    return sum(job.new_tokens for job in jobs) / seconds


def median_first_token(jobs: list[Job]) -> float:
    return statistics.median(job.first_token for job in jobs)


def median_gap_ms(jobs: list[Job]) -> float:
    gaps = np.concatenate([np.diff(job.times) for job in jobs])
    return 1000 * float(np.median(gaps))
