"""A thread that runs functions in order. Unlike a ThreadPoolExecutor, it does not delay exit."""

import logging
import queue
import threading
from collections.abc import Callable


class Executor:
    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self.post = self._jobs.put  # reentrant, so `__del__` may call it
        self._stopping = False
        self._thread = threading.Thread(target=self._loop, name=name, daemon=True)
        self._thread.start()

    def _loop(self) -> None:
        while (job := self._jobs.get()) is not None and not self._stopping:
            try:
                job()
            except BaseException:
                logging.getLogger("ct2stream").exception("A background job failed")
            del job  # or it would keep its request alive while this thread waits

    def stop(self) -> None:
        self._stopping = True
        self.post(None)
        self._thread.join()
