"""Timing one engine call for the cost model, and keeping it to its share of the cores."""

import time
from collections.abc import Callable

from ct2stream.backend.backend import Backend
from ct2stream.engine.cores import Claim, Cores
from ct2stream.scheduling.costs import Costs, Work
from ct2stream.scheduling.jobs import Call
from ct2stream.scheduling.planner import group_work

_STEPS_PER_SAMPLE = 8


class Pacer:
    """`observe` is given each stretch of work, with its threads and its seconds."""

    def __init__(
        self,
        call: Call,
        backend: Backend,
        cores: Cores,
        costs: Costs,
        observe: Callable[[Work, int, float], None],
    ) -> None:
        self._backend, self._cores, self._costs, self._observe = backend, cores, costs, observe
        group = call.group
        work = group_work(group, backend.facts.encoder_decoder)
        self._prefill = work.prefill + call.building * group.prefix.length
        self._length = group.rows[0].length
        self._claim = Claim(costs.time(work), bulk=group.rows[0].bulk)
        self._sample = Work()
        self._since = self._sample_seconds = 0.0
        self._clocks = (0.0, 0.0)  # when it began: the wall's, and the process's processor time
        self.threads = 1
        cores.join(self._claim)

    def begin(self) -> None:
        self.threads = self._cores.threads(self._claim)
        self._since = time.perf_counter()

    def discount(self, seconds: float) -> None:
        """Leave out time that the engine did not spend on this call."""
        self._since += seconds

    def end(self) -> None:
        self._cores.leave(self._claim)

    def between_steps(self, before: int, step: int, live: int) -> None:
        """Time the work just done, then take this call's share of the cores for the next."""
        cores, claim, first = self._cores, self._claim, before < 0
        passes = step - before
        seconds = (time.perf_counter() - self._since) / cores.crowding
        rows = passes * live
        done = Work(passes + first, rows, rows * (self._length + step), self._prefill * first)
        self._sample = Work(*map(sum, zip(self._sample, done, strict=True)))
        self._sample_seconds += seconds
        if first:
            cores.prefilled(claim)
        elif self._backend.scales:
            cores.give_way(claim, seconds / passes)
        else:
            cores.take_turn(claim)

        threads = cores.threads(claim)
        if first or threads != self.threads or self._sample.passes >= _STEPS_PER_SAMPLE:
            self._end_sample(steady=not first and threads == self.threads)
            self.threads = cores.threads(claim)
            self._backend.set_threads(self.threads)
        self._since = time.perf_counter()

    def _end_sample(self, steady: bool) -> None:
        work, seconds = self._sample, self._sample_seconds
        before, self._clocks = self._clocks, (time.perf_counter(), time.process_time())
        if steady and self._backend.scales:
            cores_got = (self._clocks[1] - before[1]) / (self._clocks[0] - before[0])
            self._cores.observe(self.threads, cores_got, seconds / self._costs.time(work))
        self._observe(work, self.threads, seconds)
        self._sample, self._sample_seconds = Work(), 0.0
