"""The process's cores, as its models share them."""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from ct2stream.host import Neighbours, usable_cores

_TOLERATED = 0.35  # of a core, that other programs may take before it counts as theirs


class Cores:
    """Steps and encoders' calls are short, and take turns. Longer calls divide the cores."""

    def __init__(self) -> None:
        self._count = usable_cores()
        self._taken = self._long_calls = 0
        self._line: deque[object] = deque()
        self._changed = threading.Condition()
        self._neighbours = Neighbours()
        self.last_step = -math.inf  # when any model last began to make a token

    @contextmanager
    def turn(self, threads: int) -> Iterator[None]:
        """Wait, in order of arrival, until there are cores for so many threads."""
        threads, place = min(threads, self._count), object()
        with self._changed:
            self._line.append(place)
            self._changed.wait_for(
                lambda: self._line[0] is place and self._taken + threads <= self._count
            )
            self._line.popleft()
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
        """Returns the threads that it should have, whether or not it is part of a long call.

        Other programs keep their cores, since a call's threads all wait for the slowest.
        """
        self.last_step = time.monotonic()
        ours = min(max(most, self._count), self._neighbours.free_cores() + _TOLERATED)
        return max(1, min(most, int(ours) // max(1, self._long_calls + (self._taken > 0))))


_by_process: dict[int, Cores] = {}  # a forked child has none of its parent's calls


def shared_cores() -> Cores:
    return _by_process.get(os.getpid()) or _by_process.setdefault(os.getpid(), Cores())
