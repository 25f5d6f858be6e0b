"""How a loaded model shuts down: when it is closed or dropped, at exit, and in a forked child."""

import atexit
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from ct2stream.core.executor import Executor
from ct2stream.errors import ClosedError, OverloadedError, forked_error
from ct2stream.waiting import Outcome


def overloaded(max_queue: int) -> OverloadedError:
    return OverloadedError(
        f"{max_queue} requests are waiting already. Try again shortly, or raise max_queue."
    )


class Lifetime:
    """A subclass calls `__init__` last, because from then on the model can be shut down."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._deadline: float | None = None  # set once closing has begun
        self._closing = threading.Lock()
        self._closed = Outcome()
        self._process = os.getpid()
        # `__del__` may run at any point in any thread, so it cannot lock. It posts work here.
        self._finalizers = Executor("ct2stream-finalizers")
        self.later = self._finalizers.post
        _open.add(self)
        _share_memory()

    def share_memory(self, models: Callable[[], list["Lifetime"]]) -> None:
        """Adjust the memory limits when any model loads or closes. `models` lists the open ones."""

    def _is_busy(self) -> bool:
        raise NotImplementedError

    def _stop(self, error: ClosedError) -> None:
        """End every request with this error, stop the threads and unload."""
        raise NotImplementedError

    @property
    def closed(self) -> bool:
        return self._deadline is not None or self._inherited

    @property
    def _inherited(self) -> bool:
        return self._process != os.getpid()

    def check_open(self) -> None:
        if self._inherited:
            raise forked_error()
        if self.closed:
            raise ClosedError("The model is closed. Load it again to make more requests.")

    def close(self, drain: float = 0) -> Outcome:
        """Refuse new requests at once, and shut down in the background."""
        if self._inherited:  # only the parent process can stop the threads and CTranslate2
            self._closed.set(None)
        elif self._set_deadline(drain):
            with suppress(RuntimeError):  # the interpreter is exiting, so `_close_all` will do it
                threading.Thread(
                    target=self._shut_down, name="ct2stream-close", daemon=True
                ).start()
        return self._closed

    def _set_deadline(self, drain: float) -> bool:
        with self._lock:
            earlier, deadline = self._deadline, time.monotonic() + drain
            self._deadline = deadline if earlier is None else min(earlier, deadline)
        return earlier is None

    def _shut_down(self) -> None:
        with self._closing:
            if self._closed.done:
                return
            while self._is_busy() and time.monotonic() < (self._deadline or 0):
                time.sleep(0.01)
            self._finalizers.stop()
            error = ClosedError("The model was closed before this request ended.")
            self._closed.capture(lambda: self._stop(error))
            _open.discard(self)
            _share_memory()

    def close_now(self) -> None:
        if not self._inherited:
            self._set_deadline(0)
            self._shut_down()


_open: set[Lifetime] = set()


def _share_memory() -> None:
    def models() -> list[Lifetime]:
        return [model for model in _open.copy() if not model._inherited]

    for model in models():
        model.share_memory(models)


@atexit.register
def _close_all() -> None:
    # The process aborts if the interpreter exits while CTranslate2 holds a Python callback.
    try:
        for engine in _open.copy():
            engine.close_now()
    except KeyboardInterrupt:  # the user will not wait for a long prefill
        os._exit(130)
