"""A batch of any size, fed into the queue a window at a time."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ct2stream.core.request import Request
from ct2stream.core.window import Window
from ct2stream.errors import Error
from ct2stream.waiting import Signal


class Feed:
    """Owns the requests of a batch, and creates each one only when it is first needed."""

    def __init__(
        self,
        prompts: list[Any],
        make: Callable[["Feed", int], Request],
        window: Window,
        enqueue: Callable[[list[tuple[Request, Any]], Window], None],
        on_end: Callable[["Feed"], None],
    ) -> None:
        self.size = len(prompts)
        self.signal = Signal()
        self.fresh: deque[int] = deque()  # rows with pieces that the batch's reader has not seen
        self.finished: list[int] = []  # rows in the order in which they ended
        self.cancelled = False
        self._prompts, self._make, self._window = prompts, make, window
        self._enqueue, self._on_end = enqueue, on_end
        self._requests: dict[int, Request] = {}
        self._is_fresh: set[int] = set()
        self._unfed: Sequence[int] = range(self.size)
        self._wanted = self.size  # the rows that will end, which leaves out those never created
        self._dequeued = self._settled = 0
        self._end_row: Callable[[Request], None] | None = None  # set by a cancel or a failure
        # Requests call in while holding their own locks, so never end one while holding this.
        self._mutex = threading.RLock()

    @property
    def _lock(self) -> AbstractContextManager[object]:
        """A forked child takes no lock, since the thread that held it may not exist there."""
        return nullcontext() if self.signal.inherited else self._mutex

    @property
    def waiting(self) -> int:
        return self._wanted - self._dequeued

    def request(self, index: int) -> Request:
        with self._lock:
            request = self._requests.get(index)
            if request is not None:
                return request
            request = self._requests[index] = self._make(self, index)
            request.output.keeps_steps = self.size <= self._window.size
            request.output.signal.process = self.signal.process
            end_row = self._end_row
        if end_row is not None:
            end_row(request)
        return request

    def start(self) -> None:
        if self.size:
            self._window.count(self, self.size)
            self._window.ask(self._feed)

    def _end(self) -> None:
        if not self.signal.inherited:
            self._window.forget(self)
        self._on_end(self)

    def _feed(self) -> None:
        with self._lock:
            if self._end_row is not None:
                return
            room = self._window.size
            indexes, self._unfed = self._unfed[:room], self._unfed[room:]
            requests = list(map(self.request, indexes))
        self._enqueue([(one, self._prompts[one.index]) for one in requests], self._window)
        if self._unfed:
            self._window.ask(self._feed)

    def dequeued(self, request: Request) -> None:
        with self._lock:
            self._dequeued += 1
        self._window.leave(request)

    def produced(self, request: Request) -> None:
        self.mark_fresh(request.index)
        self.signal.notify()

    def ended(self, request: Request) -> None:
        with self._lock:
            self.mark_fresh(request.index)
            self.finished.append(request.index)
            last = len(self.finished) == self._wanted
        if last:
            self._end()
        self.signal.notify()

    def mark_fresh(self, index: int) -> None:
        with self._lock:
            if index not in self._is_fresh:
                self._is_fresh.add(index)
                self.fresh.append(index)

    def next_fresh(self) -> int | None:
        with self._lock:
            if not self.fresh:
                return None
            index = self.fresh.popleft()
            self._is_fresh.discard(index)
            return index

    def settle_one(self) -> bool:
        """After a cancel or a failure, create and end one more row, and return whether it did."""
        while self._end_row is not None and self._settled < self.size:
            index, self._settled = self._settled, self._settled + 1
            if index not in self._requests:
                self.request(index)
                return True
        return False

    def cancel(self) -> None:
        self.cancelled = True
        self._end_all(Request.cancel)

    def fail(self, error: Error) -> None:
        self._end_all(lambda request: request.fail(error))

    def _end_all(self, end_row: Callable[[Request], None]) -> None:
        with self._lock:
            self._end_row = self._end_row or end_row
            requests = list(self._requests.values())
        for request in requests:
            end_row(request)
        self._end()
        self.signal.notify()

    def keep_only(self, indexes: set[int]) -> None:
        """Cancel all other rows, or never create them, because nobody can read them any more."""
        with self._lock:
            kept = sorted(index for index in indexes if index in self._unfed)
            self._wanted -= len(self._unfed) - len(kept)
            self._unfed = kept
            others = self._requests.keys() - indexes
            over = len(self.finished) >= self._wanted
        for index in others:
            self.request(index).cancel()
        if over:
            self._end()
