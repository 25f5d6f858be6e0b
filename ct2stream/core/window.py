"""Admits a large job to the queue one window at a time: a batch, a document or encoder inputs."""

import threading
from collections import deque
from collections.abc import Callable, Collection, Hashable

from ct2stream.core.bounds import Bounds

_BATCHES = 4  # a window holds this many times `max_batch_size` items


class Window:
    """Whenever fewer than `size` items are waiting, it has up to `size` more prepared.

    So a large job uses little memory, and never occupies the tokenizing thread for long. Jobs with
    the same `request_id` share one window, and take turns.
    """

    def __init__(self, bounds: Bounds, post: Callable[[Callable[[], object]], object]) -> None:
        """`post` runs a function on the thread that prepares items."""
        self.size = _BATCHES * bounds.max_batch_size
        self._post = post
        self._counts: dict[Hashable, int] = {}  # how many items each unfinished job has
        self._total = 0
        self._waiting: set[Hashable] = set()
        self._asking: deque[Callable[[], object]] = deque()
        self._is_preparing = False
        self._lock = threading.RLock()

    @property
    def bulk(self) -> bool:
        """Whether the jobs exceed one window, which makes them less urgent than other work."""
        return self._total > self.size

    def count(self, work: Hashable, items: int) -> None:
        """Record the total number of items that a job is now known to have."""
        with self._lock:
            self._total += items - self._counts.get(work, 0)
            self._counts[work] = items

    def forget(self, work: Hashable) -> None:
        """Stop counting a job that has ended."""
        with self._lock:
            self._total -= self._counts.pop(work, 0)

    def ask(self, prepare: Callable[[], object]) -> None:
        """Have `prepare` called once, when there is room."""
        with self._lock:
            self._asking.append(prepare)
            self._go_on()

    def enter(self, items: Collection[Hashable]) -> None:
        with self._lock:
            self._waiting.update(items)

    def leave(self, item: Hashable) -> None:
        """Note that an item has started or ended. It need not have entered."""
        with self._lock:
            self._waiting.discard(item)
            self._go_on()

    def _go_on(self) -> None:
        if self._asking and len(self._waiting) < self.size and not self._is_preparing:
            self._is_preparing = True
            self._post(self._prepare)

    def _prepare(self) -> None:
        try:
            self._asking.popleft()()
        finally:
            with self._lock:
                self._is_preparing = False
                self._go_on()
