"""How the models in one process share its cores."""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from ct2stream.host import Neighbours, usable_cores

_TOLERATED = 0.35  # the fraction of a core that other programs may use before we leave it to them


class Cores:
    """Steps and encoder calls are short, so they take turns. Long calls divide the cores."""

    def __init__(self) -> None:
        self._count = usable_cores()
        self._taken = self._long_calls = 0
        self._waiters: deque[object] = deque()
        self._changed = threading.Condition()
        self._neighbours = Neighbours()
        self.last_step = -math.inf  # when any model last began a step

    @contextmanager
    def turn(self, threads: int) -> Iterator[None]:
        """Wait, in order of arrival, until this many cores are free, and hold them."""
        threads, place = min(threads, self._count), object()
        with self._changed:
            self._waiters.append(place)
            self._changed.wait_for(
                lambda: self._waiters[0] is place and self._taken + threads <= self._count
            )
            self._waiters.popleft()
            self._taken += threads
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._taken -= threads
                self._changed.notify_all()

    @contextmanager
    def long_call(self) -> Iterator[None]:
        with self._changed:
            self._long_calls += 1
        try:
            yield
        finally:
            with self._changed:
                self._long_calls -= 1

    def begin_step(self, most: int) -> int:
        """Return how many threads a step should use, up to `most`.

        Cores that other programs are using do not count, since a step waits for its slowest thread.
        """
        self.last_step = time.monotonic()
        ours = min(max(most, self._count), self._neighbours.free_cores() + _TOLERATED)
        return max(1, min(most, int(ours) // max(1, self._long_calls + (self._taken > 0))))


_by_process: dict[int, Cores] = {}  # a forked child has none of its parent's calls


def shared_cores() -> Cores:
    return _by_process.get(os.getpid()) or _by_process.setdefault(os.getpid(), Cores())
