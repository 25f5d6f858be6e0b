"""Large work enters the queue a window at a time: a batch, a document, or an encoder's job."""

import threading
from collections import deque
from collections.abc import Callable, Collection, Hashable

from ct2stream.core.bounds import Bounds

_BATCHES = 4


class Window:
    """Whenever fewer than `size` items wait, up to `size` more are prepared.

    So large work holds little memory, and never has the thread that prepares it for long. All the
    work with one `request_id` shares a window, and takes turns at it.
    """

    def __init__(self, bounds: Bounds, post: Callable[[Callable[[], object]], object]) -> None:
        """`post` runs a function on the thread that prepares items."""
        self.size = _BATCHES * bounds.max_batch_size
        self._post = post
        self._counts: dict[Hashable, int] = {}  # the items of each work that has not ended
        self._total = 0
        self._waiting: set[Hashable] = set()
        self._asking: deque[Callable[[], object]] = deque()
        self._is_preparing = False
        self._lock = threading.RLock()

    @property
    def bulk(self) -> bool:
        """Work that does not fit in one window gives way to other work."""
        return self._total > self.size

    def count(self, work: Hashable, items: int) -> None:
        """It is now known to have so many in all."""
        with self._lock:
            self._total += items - self._counts.get(work, 0)
            self._counts[work] = items

    def forget(self, work: Hashable) -> None:
        """It has ended."""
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
        """It has started or ended, whether or not it ever entered."""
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
