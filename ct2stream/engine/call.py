"""One engine call: its callback routes each step to the channel of its `batch_id`."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ct2stream.draft.speculator import Speculator
from ct2stream.engine.backend import Backend
from ct2stream.engine.cores import Claim, Cores
from ct2stream.engine.costs import CostModel, Work
from ct2stream.engine.planner import Group, Running, group_work
from ct2stream.engine.request import Request
from ct2stream.errors import GenerationError

_STEPS_PER_SAMPLE = 8


class Totals:
    """Counters that many threads add to."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._lock = threading.Lock()

    def add(self, name: str, amount: int = 1) -> None:
        with self._lock:
            self.counts[name] += amount


@dataclass(frozen=True, slots=True)
class Shared:
    """What all calls of a model have in common."""

    backend: Backend
    cores: Cores
    cost_model: CostModel
    speculator: Speculator
    totals: Totals
    post: Callable[[Callable[[], object]], None]  # runs a function on the scheduler's thread


class Call:
    def __init__(self, group: Group, building: bool, shared: Shared) -> None:
        self.group = group
        self.building = building  # the group's prefix is not in the engine's cache yet
        self.requests: list[Request] = [row.request for row in group.rows]
        self.error: Exception | None = None
        self._shared = shared
        self._facts = shared.backend.facts
        self._work = group_work(group, self._facts.encoder_decoder)
        first = self.requests[0]
        self._costs = shared.cost_model.costs
        self.claim = Claim(self._costs.time(self._work), first.background, first.bulk)
        self._hidden = [list(request.hidden) for request in self.requests]
        self._live = len(self.requests)
        # A reader that is woken between two rows takes the GIL from the engine, so all are woken
        # after a step's last row.
        self._streaming: set[int] = set()  # the rows past their prompts, and not yet done
        self._awaited: set[int] = set()  # those of them still to come in this step
        self._unannounced: list[Request] = []
        self._step = -1
        self._threads = 1
        self._on_prefilled: Callable[[], None] = lambda: None
        # The stretch of work that is being timed for the cost model.
        self._sample = Work()
        self._since = self._sample_seconds = 0.0
        self._clocks = (0.0, 0.0)  # when it began: the wall's, and the process's processor time

    @property
    def running(self) -> Running:
        left = max(0.1, 1 - max(self._step, 0) / self._work.passes)
        row = self.group.rows[0]
        work = Work(*(amount * left for amount in self._work))
        return Running(work, self.group.memory, row.samples, row.seeded, row.bulk)

    def run(self, on_prefilled: Callable[[], None]) -> None:
        """Run to the end, on a thread of its own. A failure is left in `error`."""
        shared = self._shared
        self._on_prefilled = on_prefilled
        self._threads = shared.cores.threads(self.claim)
        self._since = time.perf_counter()
        try:
            cached = self.group.prefix.length
            shared.backend.generate(self.requests, cached, self._on_step, self._threads)
        except Exception as error:
            self.error = error
        finally:
            self._announce()
            shared.cores.leave(self.claim)

    def _on_step(self, step: Any) -> bool:
        row = step.batch_id
        request = self.requests[row]
        try:
            if step.step != self._step:
                self._announce()  # in case the engine has passed over a row
                self._awaited = self._streaming.copy()
                self._between_steps(step.step)
            done = self._deliver(request, step)
        except BaseException as error:  # one that escaped would fail every row
            failure = GenerationError(f"A token could not be handled: {error!r}")
            failure.__cause__ = error
            request.channel.fail(failure)
            done = True
        self._live -= done
        (self._streaming.discard if done else self._streaming.add)(row)
        self._awaited.discard(row)
        self._unannounced.append(request)
        if not self._awaited:
            self._announce()
        return done

    def _announce(self) -> None:
        requests, self._unannounced = self._unannounced, []
        for request in requests:
            request.channel.announce()

    def _deliver(self, request: Request, step: Any) -> bool:
        channel, token_id = request.channel, step.token_id
        if channel.done:
            return True
        if hidden := self._hidden[step.batch_id]:
            # A model with no start token takes the first of these as its start, unseen.
            if token_id in hidden and not step.is_last:
                del hidden[: hidden.index(token_id) + 1]
                return False
            hidden.clear()
        tokens = self._facts.tokens
        if not channel.token_ids and token_id < len(tokens) and step.token != tokens[token_id]:
            channel.fail(
                GenerationError(
                    f"The tokenizer is not this model's: id {token_id} is {tokens[token_id]!r} in "
                    f"one and {step.token!r} in the other. Pass the model's own tokenizer."
                )
            )
            return True
        if not request.background:
            self._shared.totals.add("generated_tokens")
        if channel.push(token_id, step.log_prob, step):
            return True
        if request.drafter is not None:
            request.drafter.push(token_id)
            if self._live == 1:
                channel.announce()  # a check takes a while
                before = time.perf_counter()
                request.interrupted = self._shared.speculator.skip_ahead(request, self._threads)
                self._since += time.perf_counter() - before
        return request.interrupted or bool(step.is_last)

    def _between_steps(self, step: int) -> None:
        """Time the work just done, then take this call's share of the cores for the next."""
        shared, first = self._shared, self._step < 0
        passes, self._step = step - self._step, step
        seconds = (time.perf_counter() - self._since) / shared.cores.crowding
        rows = passes * self._live
        context = rows * (self.group.rows[0].length + step)
        prefill = self._work.prefill + self.building * self.group.prefix.length if first else 0
        done = Work(passes + first, rows, context, prefill)
        self._sample = Work(*map(sum, zip(self._sample, done, strict=True)))
        self._sample_seconds += seconds
        if first:
            shared.cores.prefilled(self.claim)
            self._on_prefilled()
        elif shared.backend.scales:
            shared.cores.give_way(self.claim, seconds / passes)

        threads = shared.cores.threads(self.claim)
        if first or threads != self._threads or self._sample.passes >= _STEPS_PER_SAMPLE:
            self._end_sample(steady=not first and threads == self._threads)
            self._threads = shared.cores.threads(self.claim)
            shared.backend.workers.set_threads(self._threads)
        self._since = time.perf_counter()

    def _end_sample(self, steady: bool) -> None:
        shared, work, seconds = self._shared, self._sample, self._sample_seconds
        before, self._clocks = self._clocks, (time.perf_counter(), time.process_time())
        if steady and shared.backend.scales:
            cores_got = (self._clocks[1] - before[1]) / (self._clocks[0] - before[0])
            shared.cores.observe(self._threads, cores_got, seconds / self._costs.time(work))
        shared.post(partial(shared.cost_model.observe, work, self._threads, seconds))
        self._sample, self._sample_seconds = Work(), 0.0
