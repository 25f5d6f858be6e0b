"""Starts calls. A row cannot join a running call, so a new request takes a spare worker."""

import math
import time
from collections import Counter
from contextlib import nullcontext
from functools import partial
from itertools import islice

from ct2stream.backend.backend import Backend
from ct2stream.backend.opening import Engines
from ct2stream.batched.call import Call, ReplyCall
from ct2stream.batched.grouping import Row, group, make_row
from ct2stream.batched.prefixes import StaticPrompts
from ct2stream.batched.scoring import ScoringCall, make_scoring_row, needs_own_call
from ct2stream.config import ModelConfig
from ct2stream.core.bounds import SHORT, Bounds, always_runs
from ct2stream.core.cores import shared_cores
from ct2stream.core.executor import Executor
from ct2stream.core.runner import Runner, failure
from ct2stream.core.sequence import Sequence

# New requests are gathered until there is a pause in arrivals, a longer one if the cores are busy.
_GATHER_SECONDS, _BUSY_GATHER_SECONDS, _LONGEST_GATHER = 0.003, 0.03, 0.08
_WINDOW = 8  # how many batches of waiting sequences are searched for rows that can share a call


class BatchedRunner(Runner):
    def __init__(self, engines: Engines, config: ModelConfig, bounds: Bounds) -> None:
        super().__init__(engines, config, bounds)
        self._backend, self.prefixes = Backend(engines, config), StaticPrompts(config.state_tokens)
        self.calls: dict[Call, Executor] = {}
        self.memory = 0.0
        self._idle = [Executor("ct2stream-call") for _ in range(self._backend.workers)]
        self._threads = list(self._idle)
        # One owner must leave workers for others, and bulk work gets at most one for each core.
        self._calls_each = max(1, self._backend.workers - 2)
        self._bulk_calls_each = max(1, min(self._backend.cores, self._backend.workers - 1))
        self._rows: dict[Sequence, Row] = {}  # for the waiting sequences
        self._gather_until = self._gather_limit = 0.0

    def cached(self) -> tuple[int, int]:
        return self.prefixes.entries, self.prefixes.size * self.config.bytes_per_token

    def stop(self) -> None:
        super().stop()
        for thread in self._threads:
            thread.stop()
        self.started.clear()

    def _set_memory(self, running: float, cached: float) -> None:
        self.memory = running
        if self.config.caches_prefixes and self._backend.knows_cache:
            self.prefixes.capacity = cached / self.config.bytes_per_token

    def _add(self, sequences: list[Sequence]) -> None:
        for sequence in filter(self._uses_cache, sequences):
            self.prefixes.observe(sequence)
        for sequence in sequences:
            sequence.drafter = None  # a call cannot check a draft
            if sequence.prefill and not self.prefixes.match(sequence):
                sequence.request.cancel()
        super()._add(sequences)
        for sequence in filter(self.waiting.__contains__, sequences):
            self._prepare(sequence)
        now, busy = time.monotonic(), len(self.calls) >= self._backend.cores
        self._gather_limit = self._gather_limit or now + _LONGEST_GATHER
        pause = _BUSY_GATHER_SECONDS if busy else _GATHER_SECONDS
        self._gather_until = min(now + pause, self._gather_limit)

    def _uses_cache(self, sequence: Sequence) -> bool:
        """A seeded reply skips the cache, because in int8 a cached prefix could change it."""
        seeded = sequence.request.settings.seed is not None
        return bool(self.prefixes.capacity) and not seeded and not needs_own_call(sequence)

    def _prepare(self, sequence: Sequence, alone: bool = False) -> None:
        if (scorer := sequence.scorer) and needs_own_call(sequence):
            most = self.bounds.max_batch_size
            row = make_scoring_row(sequence, scorer, self.config, self.memory, most)
        else:
            cached = self._uses_cache(sequence) and not alone
            static = self.prefixes.match(sequence) if cached else None
            row = make_row(sequence, static, self.config, self.memory, alone)
        self._rows[sequence] = row

    def _forget(self, sequence: Sequence) -> None:
        super()._forget(sequence)
        self._rows.pop(sequence, None)

    def _advance(self) -> float:
        if (now := time.monotonic()) < self._gather_until:
            return self._gather_until - now
        self._gather_limit = 0.0
        for call in self.calls:
            for row in call.live:
                self.waiting.send_back(row.sequence, now)
        while window := self._window():
            free = self.memory - sum(call.bytes for call in self.calls)
            if not self._idle or not (first := self._first_to_fit(window, free)):
                self._preempt_for(min(window, key=lambda row: row.sequence.priority))
                break
            self._start(group(first, window, self.bounds.max_batch_size, free), now)
        return math.inf

    def _window(self) -> list[Row]:
        owners = ({row.sequence.owner for row in call.live} for call in self.calls)
        calls = Counter(owner for each in owners for owner in each)
        free = (
            s
            for s in self.waiting
            if calls[s.owner] < (self._bulk_calls_each if s.bulk else self._calls_each)
        )
        rows = [self._rows[s] for s in islice(free, _WINDOW * self.bounds.max_batch_size)]
        return sorted(rows, key=lambda row: not row.has_preempted)

    def _first_to_fit(self, window: list[Row], free: float) -> Row | None:
        """Return the row to start next. Only a short row may overtake one that waits for memory."""
        running = [row.length for call in self.calls for row in call.live]
        if window[0].bytes <= free or always_runs(window[0].length, running):
            return window[0]
        if always_runs(SHORT, running):
            return next((row for row in window if row.length <= SHORT), None)
        return None

    def _preempt_for(self, newcomer: Row) -> None:
        def yields(call: Call) -> bool:
            urgent = newcomer.sequence
            return all(row.resumable and row.sequence.yields_to(urgent) for row in call.live)

        if all(call.live and not call.preempted for call in self.calls) and (
            victim := min(filter(yields, self.calls), key=lambda call: len(call.live), default=None)
        ):
            victim.preempted = newcomer.has_preempted = True
            self.totals.add(preemptions=len(victim.live))
            for row in victim.live:
                row.sequence.preemptions += 1

    def _start(self, rows: list[Row], now: float) -> None:
        busy = [call.device for call in self.calls]
        device, static = min(range(len(self.engines.each)), key=busy.count), rows[0].static
        cached = len(static.tokens) if static and device in static.devices else 0
        cache_static = static is None or self.prefixes.may_use_engine_cache(static, device)
        call = (ScoringCall if rows[0].paths else ReplyCall)(
            rows,
            device,
            self._backend,
            cache_static,
            on_start=lambda call: self._post(partial(self._note_prefix, call)),
            on_leave=lambda call, row: self._post(partial(self._leave, call, row)),
        )
        for row in rows:
            del self._rows[row.sequence]
            self.waiting.take(row.sequence, now)
            self._begin(row.sequence, cached, row.length)
        self.totals.add(engine_calls=1)
        self.calls[call] = self._idle.pop()
        self.calls[call].post(partial(self._run, call))

    def _run(self, call: Call) -> None:
        """Make the call. This runs on the call's own thread."""
        error: BaseException | None = None
        try:
            with shared_cores().long_call() if self.engines.on_cpu else nullcontext():
                call.run()
        except BaseException as caught:
            error = caught
        self._post(partial(self._finish, call, error))

    def _note_prefix(self, call: Call) -> None:
        """Record that the call has reached its first token, so its static prompt is cached."""
        row = call.rows[0]
        if row.static:
            self.prefixes.built(row.static, call.device)
        if row.sequence.prefill:
            row.sequence.request.cached_tokens = row.length
            row.sequence.request.finish("stop")

    def _leave(self, call: Call, row: Row, alone: bool = False) -> None:
        call.live.remove(row)
        if row.sequence.done:
            self._forget(row.sequence)
        else:
            self.waiting.add(row.sequence, time.monotonic(), resumes=not call.preempted)
            self._prepare(row.sequence, alone)

    def _finish(self, call: Call, error: BaseException | None) -> None:
        self._idle.append(self.calls.pop(call))
        for row in list(call.live):
            sequence = row.sequence
            # After an error, retry each row alone and uncached, to find the one at fault.
            suspect = len(call.rows) > 1 or (row.static is not None and not sequence.prefill)
            begun = len(sequence.tokens) > row.length
            if not (error and suspect and (row.resumable or not begun)) and not sequence.done:
                cause = error or RuntimeError("its call ended without finishing this reply")
                sequence.request.fail(failure(cause))
            self._leave(call, row, alone=True)
