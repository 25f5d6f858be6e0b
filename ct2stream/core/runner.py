"""The base of both runners: one thread, with an inbox that other threads post to."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ct2stream.backend.opening import Engines
from ct2stream.config import ModelConfig
from ct2stream.core.bounds import Bounds
from ct2stream.core.request import Request
from ct2stream.core.sequence import Sequence
from ct2stream.core.totals import Totals
from ct2stream.core.waiting_queue import WaitingQueue
from ct2stream.errors import Error, GenerationError
from ct2stream.host import free_memory, return_freed_memory

TIDY_SECONDS = 2.0  # how long after a piece of work freed memory is returned to the system


class Runner:
    """Only the runner's thread changes its state. Other threads post functions for it to run."""

    def __init__(self, engines: Engines, config: ModelConfig, bounds: Bounds) -> None:
        self.engines, self.config, self.bounds = engines, config, bounds
        self.totals, self.waiting = Totals(), WaitingQueue()
        self.started: set[Request] = set()  # each stays until it ends and CTranslate2 lets go of it
        self._sequences: dict[Request, Sequence] = {}
        # Not a SimpleQueue: before Python 3.13, its get can miss its timeout and wait for ever.
        self._inbox: deque[Callable[[], object]] = deque()
        self._wakeup = threading.Lock()  # released when something is posted
        self._stopping = False
        self._thread = threading.Thread(target=self._loop, name="ct2stream-runner", daemon=True)

    def _advance(self) -> float:
        """Do the work that is due, and return the seconds until more will be."""
        raise NotImplementedError

    def _set_memory(self, running: float, cached: float) -> None:
        raise NotImplementedError

    def cached(self) -> tuple[int, int]:
        """Return the prefix cache's number of entries and its bytes. Any thread may call this."""
        raise NotImplementedError

    def start(self) -> None:
        self._set_memory(*self.bounds.memory(self.engines.on_cpu, free_memory()))
        self._thread.start()

    def add(self, sequences: list[Sequence]) -> None:
        self._post(partial(self._add, sequences))

    def abort(self, request: Request) -> None:
        self._post(partial(self._abort, request))

    def resize(self, memory: Callable[[], tuple[float, float]]) -> None:
        """Set new limits. `memory` returns the bytes for running requests and for the cache."""
        self._post(lambda: self._set_memory(*memory()))

    def stop(self) -> None:
        """Stop the thread, once CTranslate2 has let go of the requests. End them all first."""
        self._stopping = True
        self._post(lambda: None)
        self._thread.join()

    def _post(self, function: Callable[[], object]) -> None:
        self._inbox.append(function)
        with suppress(RuntimeError):  # released already
            self._wakeup.release()

    def _loop(self) -> None:
        wait = tidy_at = math.inf
        while not self._stopping:
            if wait and not self._inbox:
                timeout = min(wait, max(0, tidy_at - time.monotonic()))
                self._wakeup.acquire(timeout=-1 if timeout == math.inf else timeout)
            if wait and time.monotonic() >= tidy_at:
                tidy_at = math.inf
                return_freed_memory()
            if self._inbox:
                tidy_at = min(tidy_at, time.monotonic() + TIDY_SECONDS)
            try:
                for _ in range(len(self._inbox)):
                    self._inbox.popleft()()
                wait = self._advance()
            except BaseException as error:  # every stream must end, whatever went wrong
                logging.getLogger("ct2stream").exception("The scheduler failed")
                for request in list(self._sequences):
                    with suppress(Exception):  # `fail` ends the request even if it raises
                        request.fail(failure(error))
                wait = math.inf

    def _add(self, sequences: list[Sequence]) -> None:
        live = {sequence.request: sequence for sequence in sequences if not sequence.done}
        self._sequences |= live
        for sequence in live.values():
            self.waiting.add(sequence, time.monotonic())

    def _abort(self, request: Request) -> None:
        sequence = self._sequences.get(request)
        if sequence is not None and sequence in self.waiting:
            self.waiting.remove(sequence)
            self._forget(sequence)

    def _begin(self, sequence: Sequence, cached: int, end: int) -> None:
        """Update the counts for a sequence that is about to be computed from `cached` to `end`."""
        request, reached = sequence.request, sequence.reached
        self.totals.add(recomputed_tokens=max(0, min(end, reached) - cached))
        if sequence.prefill:
            return
        if request not in self.started:
            self.started.add(request)
            self.totals.add(prompt_tokens=request.prompt_tokens)
            request.start()
        if saved := max(0, min(cached, request.prompt_tokens) - reached):
            self.totals.add(cached_tokens=saved, prefix_cache_hits=not request.cached_tokens)
            request.cached_tokens += saved

    def _forget(self, sequence: Sequence) -> None:
        self._sequences.pop(sequence.request, None)
        self.started.discard(sequence.request)


def failure(cause: BaseException) -> Error:
    if isinstance(cause, Error):
        return cause.with_traceback(None)  # its frames may hold CTranslate2's logits
    error = GenerationError(f"Generation failed: {str(cause) or repr(cause)}")
    error.__cause__ = cause
    return error
