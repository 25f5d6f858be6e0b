"""The thread that holds the queue, asks the planner, and starts calls.

Its state is touched by that thread alone. Other threads `post` functions for it to run.
"""

import bisect
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress

from ct2stream.draft.speculator import Speculator
from ct2stream.engine.backend import Backend
from ct2stream.engine.call import Call, Shared, Totals
from ct2stream.engine.cores import Cores
from ct2stream.engine.costs import CPU_GUESS, GPU_GUESS, CostModel, Work
from ct2stream.engine.planner import Group, Limits, Prefix, Waiting, plan
from ct2stream.engine.prefixes import PrefixCache, State
from ct2stream.engine.request import SECONDS_PER_PRIORITY, Request
from ct2stream.errors import GenerationError
from ct2stream.host import return_freed_memory
from ct2stream.results import Result
from ct2stream.waiting import Outcome

_GATHER_SECONDS = (0.002, 0.010)  # the pause in arrivals that ends a gathering: least and most
_LONGEST_GATHER = 0.08
_IDLE_BEFORE_FLUSH = 2.0

logger = logging.getLogger("ct2stream")


class Scheduler:
    def __init__(
        self,
        backend: Backend,
        limits: Limits,
        prefixes: PrefixCache,
        more_coming: Callable[[], bool],
    ) -> None:
        self.prefixes = prefixes
        self.totals = Totals()
        self.calls: dict[Call, threading.Thread] = {}
        self.prefills: deque[tuple[Request, Outcome]] = deque()
        self._backend, self._limits, self._more_coming = backend, limits, more_coming
        # Not a SimpleQueue: before Python 3.13, its get can miss its timeout and wait for ever.
        self._inbox: deque[Callable[[], object]] = deque()
        self._silence = threading.Lock()  # released when there is news
        self._cores = Cores(limits.cores)
        self._model = CostModel(CPU_GUESS if backend.on_cpu else GPU_GUESS, backend.scales)
        speculator = Speculator(backend, self._model, self.totals, self._has_one_call)
        self._shared = Shared(backend, self._cores, self._model, speculator, self.totals, self.post)
        self._waiting: list[Request] = []
        self._prefilling: Outcome | None = None
        self._typical_reply = 128.0
        self._stale = self._stopping = self._worked = False
        self._gather_until = self._gather_limit = self._idle_since = 0.0
        self._thread = threading.Thread(target=self._loop, name="ct2stream-scheduler", daemon=True)
        self._thread.start()

    def post(self, function: Callable[[], object]) -> None:
        self._inbox.append(function)
        with suppress(RuntimeError):  # released already
            self._silence.release()

    def add(self, requests: list[Request]) -> None:
        self.post(lambda: self._add(requests))

    def prefill(self, request: Request, fitted: Outcome) -> None:
        self.post(lambda: self.prefills.append((request, fitted)))

    def sweep(self) -> None:
        """Say that a waiting request has ended."""
        self.post(lambda: setattr(self, "_stale", True))

    def stop(self) -> None:
        """Wait for the calls to end. Their channels must have been ended first."""
        self.post(lambda: setattr(self, "_stopping", True))
        self._thread.join()

    def _has_one_call(self) -> bool:
        return len(self.calls) == 1 and not self._waiting and not self._more_coming()

    def _loop(self) -> None:
        timeout = None
        while self.calls or not self._stopping:
            try:
                self._read_inbox(timeout)
                timeout = None if self._stopping else self._advance()
            except Exception as error:  # every stream must end, whatever went wrong
                logger.exception("The scheduler failed")
                waiting, self._waiting = self._waiting, []
                for request in waiting:
                    _fail(request, error)

    def _read_inbox(self, timeout: float | None) -> None:
        if not self._inbox:
            self._silence.acquire(timeout=-1 if timeout is None else timeout)
        for _ in range(len(self._inbox)):
            self._inbox.popleft()()

    def _add(self, requests: list[Request]) -> None:
        now = time.monotonic()
        if not self._gather_limit:
            self._gather_limit = now + _LONGEST_GATHER
        # A quarter of a step goes unnoticed. With no core idle, a fuller group is worth more.
        step = self._model.costs.time(Work(1, 1), self._limits.cores)
        pause = min(max(step / 4, _GATHER_SECONDS[0]), _GATHER_SECONDS[1])
        self._gather_until = now + pause * (3 if len(self.calls) >= self._limits.cores else 1)
        for request in requests:
            if request.channel.settings.seed is None:
                self.prefixes.observe(request.prompt, request.packed)
            self._enqueue(request)

    def _enqueue(self, request: Request) -> None:
        if not request.channel.done:
            bisect.insort(self._waiting, request, key=lambda other: other.due)

    def _advance(self) -> float | None:
        """Start what can start, and say how soon to look again if nothing happens."""
        now = time.monotonic()
        if self._stale:
            self._stale = False
            self._waiting = [request for request in self._waiting if not request.channel.done]
        if now < self._gather_limit and (now < self._gather_until or self._more_coming()):
            return max(min(self._gather_until, self._gather_limit) - now, 0.001)
        self._gather_limit = 0.0
        while self._waiting:
            running = [call.running for call in self.calls]
            if not self._start(plan(self._candidates(), running, self._model.costs, self._limits)):
                break
        self._start_prefill(now)
        if self.calls or self._waiting:
            return 1.0 if self.prefills else None
        self.prefixes.withdraw()
        flush = self.prefixes.refused and self._backend.can_flush
        if flush or self._worked:
            if (left := self._idle_since + _IDLE_BEFORE_FLUSH - now) > 0:
                return left
            if flush:
                self._flush()
            self._worked = False
            return_freed_memory()
        return None

    def _candidates(self) -> Iterator[Waiting]:
        for request in self._waiting:
            row = self._describe(request)
            # To wait for a prefix that is being built is quicker than to build it again.
            building = [p for p in row.prefixes[:1] if self._state(p) is State.BUILDING]
            if request.channel.done:
                self.sweep()
            elif not building:
                yield row

    def _state(self, prefix: Prefix) -> State | None:
        return self.prefixes.entries.get(prefix.key) if isinstance(prefix.key, bytes) else None

    def _describe(self, request: Request) -> Waiting:
        channel, settings = request.channel, request.channel.settings
        length = len(request.prompt) + len(channel.token_ids)
        seeded = settings.seed is not None
        return Waiting(
            request,
            request.key,
            length,
            reply=min(channel.tokens_left, max(request.min_tokens, round(self._typical_reply))),
            memory=self._backend.facts.memory(length, channel.tokens_left),
            priority=request.priority,
            prefixes=() if seeded else self.prefixes.matches(request.packed),
            # Penalties see the prompt tokens that a longer row is fed, and only those.
            same_length=settings.sampling.penalized and not self._limits.encoder_decoder,
            samples=not settings.sampling.greedy,
            seeded=seeded,
            bulk=request.bulk,
        )

    def _start(self, groups: list[Group]) -> bool:
        calls = []
        for group in groups:
            state = self._state(group.prefix)
            if state is State.BUILDING:
                continue
            if state is State.PROMISED and isinstance(group.prefix.key, bytes):
                self.prefixes.entries[group.prefix.key] = State.BUILDING
            calls.append(Call(group, state is State.PROMISED, self._shared))
            self._cores.join(calls[-1].claim)  # before any starts, so each sees its true share
        for call in calls:
            self._count(call)
            thread = threading.Thread(target=self._run, args=(call,), name="ct2stream-call")
            thread.daemon = True
            self.calls[call] = thread
            try:
                thread.start()
            except RuntimeError as error:
                call.error = error
                self._cores.leave(call.claim)
                self.post(lambda call=call: self._finished(call))  # type: ignore[misc]
        started = {request for call in calls for request in call.requests}
        self._waiting = [request for request in self._waiting if request not in started]
        return bool(calls)

    def _count(self, call: Call) -> None:
        self.totals.add("engine_calls")
        cached = 0 if call.building else call.group.prefix.length
        for request in call.requests:
            if not (request.background or request.alone or request.interrupted):
                self.totals.add("prompt_tokens", len(request.prompt))
                self.totals.add("cached_tokens", cached)
                self.totals.add("prefix_cache_hits", cached > 0)
            request.interrupted = False
            request.channel.start(cached)

    def _run(self, call: Call) -> None:
        call.run(on_prefilled=lambda: self.post(lambda: self._built(call)))
        self.post(lambda: self._finished(call))

    def _built(self, call: Call) -> None:
        # Also after a failure: the engine may hold the entry, and builds it when used if not.
        if call.building and isinstance(call.group.prefix.key, bytes):
            self.prefixes.entries[call.group.prefix.key] = State.BUILT

    def _finished(self, call: Call) -> None:
        del self.calls[call]
        self._built(call)
        self._idle_since, self._worked = time.monotonic(), True
        for request in call.requests:
            channel = request.channel
            if channel.cancelled:
                channel.cancel()
            elif channel.done:
                if isinstance(channel.outcome, Result) and not request.background:
                    self._learn_length(channel.outcome)
            elif request.interrupted:
                self._enqueue(request)
            elif call.error is None:
                channel.finish("stop")
            elif len(call.requests) > 1 and self._can_resume(request):
                request.alone = True  # only the row at fault will fail again
                self._enqueue(request)
            else:
                _fail(request, call.error)
            if request.background and self._prefilling is not None:
                failed = isinstance(channel.outcome, Exception)
                self._prefilling.set(channel.outcome if failed else True)
                self._prefilling = None

    def _learn_length(self, result: Result) -> None:
        # A reply that was cut off says only that replies can be at least that long.
        length = result.usage.completion_tokens
        if result.finish_reason == "stop" or length > self._typical_reply:
            self._typical_reply += (length - self._typical_reply) / 8

    def _can_resume(self, request: Request) -> bool:
        stateless = not (
            self._limits.encoder_decoder or request.channel.settings.sampling.penalized
        )
        return stateless or not request.channel.token_ids

    def _start_prefill(self, now: float) -> None:
        while self.prefills and self._prefilling is None:
            request, fitted = self.prefills[0]
            length = len(request.prompt) - 1  # the last token only gives the call a row
            key = request.packed[: len(request.packed) * length // (length + 1)]
            if fitted.done or self.prefixes.entries.get(key) is State.BUILT:
                self.prefills.popleft()[1].set(True)
                continue
            # Requests come first, but on a model that is never quiet its turn must still come.
            late = now > request.due + SECONDS_PER_PRIORITY
            spare = (
                self._limits.replicas if late else min(self._limits.cores, self._limits.replicas)
            )
            if (self._waiting and not late) or len(self.calls) >= spare:
                return
            if self.prefixes.entries.get(key) is State.BUILDING:
                return
            self.prefills.popleft()
            if not self.prefixes.admit(key) and not self._make_room(key):
                fitted.set(False)
                continue
            self._prefilling = fitted
            self._start([Group([self._describe(request)], Prefix(key, length))])

    def _make_room(self, key: bytes) -> bool:
        if self.calls or self._waiting or not (self.prefixes.refused and self._backend.can_flush):
            return False
        self._flush()
        return self.prefixes.admit(key)

    def _flush(self) -> None:
        self.prefixes.clear()
        try:
            self._backend.flush()
        except Exception:  # requests will fail with the engine's own account
            logger.exception("The model could not be reloaded to empty its prefix cache")


def _fail(request: Request, cause: Exception) -> None:
    error = GenerationError(f"The engine failed: {cause}")
    error.__cause__ = cause
    request.channel.fail(error)
