"""A batch of any size, fed into the queue a window at a time."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from ct2stream.engine.channel import Channel
from ct2stream.errors import Error
from ct2stream.options import Settings
from ct2stream.waiting import Signal


class Feed:
    """Owns the channels of a batch, and makes each only when it is first needed."""

    def __init__(
        self,
        prompts: list[Any],
        settings: Settings,
        window: int,
        refill: Callable[["Feed"], None],
        on_row_end: Callable[[Channel], None],
        on_end: Callable[["Feed"], None],
    ) -> None:
        self.size = len(prompts)
        self.bulk = self.size > window
        self.signal = Signal()
        self.fresh: deque[int] = deque()  # rows with pieces that the batch's reader has not seen
        self.finished: list[int] = []  # rows in the order in which they ended
        self.cancelled = False
        self._prompts, self._settings, self._window = prompts, settings, window
        self._refill, self._on_row_end, self._on_end = refill, on_row_end, on_end
        self._channels: dict[int, Channel] = {}
        self._is_fresh: set[int] = set()
        self._queued: set[int] = set()
        self._dequeued = self._fed = self._settled = 0
        self._refilling = True
        self._verdict: Callable[[Channel], None] | None = None
        # Channels call in while they hold their own locks, so none is called under this one.
        self._lock = threading.RLock()

    @property
    def waiting(self) -> int:
        return self.size - self._dequeued

    def channel(self, index: int) -> Channel:
        with self._lock:
            channel = self._channels.get(index)
            if channel is not None:
                return channel
            channel = self._channels[index] = Channel(self._settings, self, index)
            channel.keeps_steps = not self.bulk
            verdict = self._verdict
        if verdict is not None:
            verdict(channel)
        return channel

    def take(self) -> list[tuple[Channel, Any]]:
        """The next rows for which the window has room."""
        with self._lock:
            self._refilling = False
            end = min(self.size, self._fed + self._window - len(self._queued))
            indexes, self._fed = range(self._fed, end), end
            self._queued.update(indexes)
        rows = [(self.channel(index), self._prompts[index]) for index in indexes]
        for channel, _ in rows:
            if channel.done:
                self._vacate(channel.index)
        return [row for row in rows if not row[0].done]

    def _vacate(self, index: int) -> None:
        with self._lock:
            self._queued.discard(index)
            low = len(self._queued) <= self._window * 3 // 4
            if low and self._fed < self.size and not self._refilling and self._verdict is None:
                self._refilling = True
                self._refill(self)

    def dequeued(self, channel: Channel) -> None:
        with self._lock:
            self._dequeued += 1
        self._vacate(channel.index)

    def produced(self, channel: Channel) -> None:
        self.mark_fresh(channel.index)
        self.signal.notify()

    def ended(self, channel: Channel) -> None:
        with self._lock:
            self.mark_fresh(channel.index)
            self.finished.append(channel.index)
            last = len(self.finished) == self.size
        self._on_row_end(channel)
        if last:
            self._on_end(self)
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
        """After a cancel or a failure, end one more row that was never made, if any is left."""
        while self._verdict is not None and self._settled < self.size:
            index, self._settled = self._settled, self._settled + 1
            if index not in self._channels:
                self.channel(index)
                return True
        return False

    def cancel(self) -> None:
        self.cancelled = True
        self._end_all(Channel.cancel)

    def fail(self, error: Error) -> None:
        self._end_all(lambda channel: channel.fail(error))

    def _end_all(self, verdict: Callable[[Channel], None]) -> None:
        with self._lock:
            self._verdict = self._verdict or verdict
            channels = list(self._channels.values())
        for channel in channels:
            verdict(channel)
        self._on_end(self)
        self.signal.notify()

    def keep_only(self, indexes: set[int]) -> None:
        """Cancel the other rows: nobody can read them any more."""
        if not indexes:
            self.cancel()
            return
        for index in range(self.size):
            if index not in indexes:
                self.channel(index).cancel()
