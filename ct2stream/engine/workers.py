"""Choosing how many cores a call starts with.

OpenMP's thread count can be set only from the thread that it applies to, and no callback runs
before a prefill. Two prefills that each claim every core are far slower than two that share them.

The engine drops a call's callback on the worker that ran it, once the results are out and the
call's memory is free. We keep the worker there, in the callback's finalizer. To start a call we
queue it, and let one worker go with the right count. If a worker is not caught, it takes its
next call with the count that it had: slower, but never wrong.
"""

import queue
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from threadpoolctl import ThreadpoolController

from ct2stream.waiting import Outcome

_POLL_SECONDS = 1e-4
_PATIENCE_SECONDS = 1.0


class OpenMP:
    """The OpenMP runtimes in this process. With torch there are two, and either may be in use."""

    def __init__(self) -> None:
        self._runtimes: list[Any] = ThreadpoolController().select(user_api="openmp").lib_controllers

    def __bool__(self) -> bool:
        return bool(self._runtimes)

    def set_threads(self, count: int) -> None:
        for runtime in self._runtimes:
            runtime.set_num_threads(count)

    def dismiss_helpers(self) -> None:
        # libgomp stops spinning at barriers once it has more threads than cores, idle ones too.
        for runtime in self._runtimes:
            if runtime.prefix == "libgomp" and hasattr(runtime.dynlib, "omp_pause_resource_all"):
                runtime.dynlib.omp_pause_resource_all(1)


class _Callback:
    """Calls `on_step`, and then `on_drop` if it is the worker that lets go of it."""

    def __init__(self, on_step: Callable[[Any], bool], on_drop: Callable[[], None]) -> None:
        self._on_step, self._on_drop = on_step, on_drop
        self._worker: int | None = None

    def __call__(self, step: Any) -> bool:
        self._worker = threading.get_ident()
        return self._on_step(step)

    def __del__(self) -> None:
        if threading.get_ident() == self._worker:
            self._on_drop()


class Workers:
    """Runs work on an engine's threads. With no `openmp` it leaves those threads alone.

    `bait` is any ordinary token: a call on it catches a worker.
    """

    def __init__(self, engine: Any, openmp: OpenMP | None = None, bait: str = "") -> None:
        self.engine, self._openmp, self._bait = engine, openmp, bait
        self.translates = hasattr(engine, "translate_batch")
        self.replicas: int = engine.num_translators if self.translates else engine.num_generators
        self.scales = bool(openmp)  # whether one call can be given more cores or fewer
        self._holding = False
        self._held: list[queue.SimpleQueue[int]] = []
        self._lock = threading.Lock()

    def set_threads(self, count: int) -> None:
        """Change a running call's share of the cores, from inside its callback."""
        if self._openmp:
            self._openmp.set_threads(count)
            if count == 1:  # otherwise the next step ends the helpers that it does not need
                self._openmp.dismiss_helpers()

    def run(
        self, submit: Callable[[Any], list[Any]], on_step: Callable[[Any], bool], threads: int
    ) -> None:
        """Make one engine call, with `submit(callback)`, and wait for its end."""
        answered = threading.Event()
        try:
            with self._lock:
                results = submit(_Callback(on_step, lambda: self._hold(answered)))
                self._usher(threads)
            # Every row ends with the call, and to fetch its failure twice aborts the process.
            for result in results:
                result.result()
        finally:
            answered.set()

    def run_beside(self, function: Callable[[], Any], threads: int) -> Any:
        """From a callback, run an engine method that has no callback, on another worker."""
        if self._openmp:
            self._openmp.dismiss_helpers()
        outcome = Outcome()
        thread = threading.Thread(target=outcome.capture, args=(function,), daemon=True)
        thread.start()
        while thread.is_alive():
            with self._lock:
                self._usher(threads)
            thread.join(20 * _POLL_SECONDS)
        self._catch(1)
        return outcome.block()

    def _hold(self, answered: threading.Event) -> None:
        if self._openmp and self._holding and answered.wait(_PATIENCE_SECONDS):
            self._openmp.dismiss_helpers()
            go: queue.SimpleQueue[int] = queue.SimpleQueue()
            self._held.append(go)
            self._openmp.set_threads(go.get())

    def _usher(self, threads: int) -> None:
        """Let workers go until one has taken what is queued."""
        again = 0.0
        while self._openmp and (queued := self.engine.num_queued_batches):
            # A held worker's call still counts as active.
            none_free = self.engine.num_active_batches - queued >= self.replicas
            if none_free and self._held and time.monotonic() >= again:
                self._held.pop().put(threads)  # the latest, whose memory is warm
                again = time.monotonic() + _PATIENCE_SECONDS
            time.sleep(_POLL_SECONDS)

    def hold_all(self) -> None:
        self._holding = True
        self._catch(self.replicas)

    def _catch(self, count: int) -> None:
        """Make calls of one token. A held worker takes none, so each catches a free one."""
        rows = [[self._bait]]
        if self.translates:
            call = partial(
                self.engine.translate_batch, rows, rows, max_decoding_length=1, beam_size=1
            )
        else:
            call = partial(self.engine.generate_batch, rows, max_length=1)
        for _ in range(count if self._openmp else 0):
            self.run(lambda callback: call(callback=callback, asynchronous=True), lambda _: True, 1)

    def release_all(self, threads: int, timeout: float) -> None:
        """Wait until the engine has let go of every callback. To exit before that aborts."""
        self._holding = False
        deadline = time.monotonic() + timeout
        while self.engine.num_active_batches and time.monotonic() < deadline:
            while self._held:
                self._held.pop().put(threads)
            time.sleep(10 * _POLL_SECONDS)
