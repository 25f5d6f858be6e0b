"""The scheduler's policy. Each method but `advance` takes an event; `advance` gives commands."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice

from ct2stream.scheduling import recalls
from ct2stream.scheduling.builds import Builds
from ct2stream.scheduling.costs import Work
from ct2stream.scheduling.estimates import Estimates
from ct2stream.scheduling.history import History
from ct2stream.scheduling.jobs import (
    Answer,
    Call,
    Command,
    Fail,
    Job,
    Leg,
    Recall,
    Reload,
    Start,
    Trim,
    Wish,
)
from ct2stream.scheduling.planner import Group, Limits, Prefix, Waiting, plan
from ct2stream.scheduling.prefixes import Entry
from ct2stream.scheduling.queue import Queue
from ct2stream.scheduling.states import EntryState, JobEvent, JobState, Phase

_GATHER_SECONDS = (0.002, 0.010)  # the pause in arrivals that ends a gathering: least and most
_LONGEST_GATHER = 0.08
_MERGE_INTERVAL = 0.25
IDLE_BEFORE_FLUSH = 2.0
_IDLE_BEFORE_WARMING = 0.05  # a program that answers at once would only interrupt it
_RETRY_SECONDS = 2.0
_SLOW_PREFILL = 1.0


class Policy:
    """`can_flush` says whether the model could be reloaded now."""

    def __init__(
        self,
        limits: Limits,
        estimates: Estimates,
        history: History,
        can_flush: Callable[[], bool],
    ) -> None:
        self.cache, self.estimates = history.cache, estimates
        self.queue = Queue()
        self.calls: list[Call] = []
        self.builds = Builds(limits, estimates, self.cache, can_flush)
        self.phase = Phase.SERVING
        self._limits, self._history, self._can_flush = limits, history, can_flush
        self._commands: list[Command] = []
        self._merging: dict[Job, Call] = {}  # these wait until all have left their calls
        self._gather_until = self._gather_limit = self._merge_at = self._retry_at = 0.0
        self._trimmed = True
        self._reload_seconds = 0.0

    def arrived(self, job: Job, now: float) -> None:
        self._gather(now)
        self._history.observe(job)
        if job.recurs:
            self.builds.overtaken(job)
        job.since = now
        self.queue.add(job)

    def ended(self, job: Job) -> None:
        """The request is over, though the engine may still hold its row."""
        if job.state in (JobState.WAITING, JobState.ISOLATED):
            self.queue.remove(job)
        job.change("end")

    def stepped(self, call: Call, step: int) -> None:
        """The call has come this far, so its prefill is over."""
        if call.step < 0 and call.building and call.entry is not None:
            self.cache.built(call.entry, call.device)
        call.step = step

    def left(self, call: Call, job: Job, leg: Leg | None, now: float) -> None:
        """The engine has let go of a row. `leg` is where it goes on, or None if it is over."""
        row = call.rows.pop(job)
        call.kept += row.logits * (call.step + 1)
        if leg is None:
            job.change("end")
        elif job.state is JobState.RECALLED and job not in self._merging:
            job.since = now  # or it would take back at once what it has given up
        self._requeue(job, "leave", leg)

    def finished(self, call: Call, error: Exception | None, legs: dict[Job, Leg]) -> None:
        """The call is over. `legs` are those of the rows that it still held."""
        self.calls.remove(call)
        self._trimmed = False
        unbuilt = call.building and call.step < 0
        if unbuilt and call.entry is not None and (error or not call.wish):
            call.entry.change("fail" if error else "skip")
        if call.wish is not None and call.wish.asker is not None:
            self._commands.append(Answer(call.wish.asker, error or True))
        for job in call.rows:
            # Whose fault it was shows when each runs alone, and builds no entry.
            suspect = len(call.group.rows) > 1 or unbuilt
            again = suspect and (job.resumable or legs[job].left == job.leg.left)
            if error and not again and job.state is not JobState.ENDED:
                self._commands.append(Fail(job, error))
            if not (error and again):
                job.change("end")
            self._requeue(job, "fail", legs[job])
        call.rows = {}

    def reloaded(self, seconds: float, error: Exception | None, now: float) -> None:
        self.phase = Phase.BROKEN if error else Phase.SERVING
        if error is None:
            self._reload_seconds = seconds
            return
        self._retry_at = now + _RETRY_SECONDS
        for job in self.queue.all():
            self.ended(job)
            self._commands.append(Fail(job, error))
        self._commands += [Answer(wish.asker, error) for wish in self.builds.asked]
        self.builds.asked.clear()

    def advance(
        self, now: float, more_coming: bool = False, crowded: bool = False
    ) -> tuple[list[Command], float]:
        """What to do now, and when to ask again if nothing happens.

        `crowded` says that other programs leave no core idle.
        """
        wake = self._advance(now, more_coming, crowded)
        commands, self._commands = self._commands, []
        return commands, wake

    def _requeue(self, job: Job, event: JobEvent, leg: Leg | None) -> None:
        job.change(event)
        if job.state is not JobState.ENDED and leg is not None:
            job.refed += job.leg.length - self.cache.use(job.leg.tokens)
            job.leg = leg
            self.queue.add(job)

    def _gather(self, now: float) -> None:
        # A quarter of a step goes unnoticed. With no core idle, a fuller group is worth more.
        step = self.estimates.costs.time(Work(1, 1), self._limits.cores)
        pause = min(max(step / 4, _GATHER_SECONDS[0]), _GATHER_SECONDS[1])
        if len(self._serving) >= self._limits.cores:
            pause *= 3
        elif not self.queue and not self._serving:
            pause = _GATHER_SECONDS[0]
        self._gather_until = now + pause
        self._gather_limit = self._gather_limit or now + _LONGEST_GATHER

    @property
    def _serving(self) -> list[Call]:
        """The calls that take a replica which a request could use."""
        return [call for call in self.calls if not call.idly]

    def _advance(self, now: float, more_coming: bool, crowded: bool) -> float:
        if any(call.group.rows[0].bulk for call in self.calls):
            self.queue.bulk_served = now
        self.builds.watch(not self.queue and all(call.warming for call in self.calls), now)
        if self.phase is Phase.BROKEN:
            if now < self._retry_at and not self.queue and not self.builds.asked:
                return self._retry_at
            self._reload()
        if self.phase is Phase.SERVING and self.queue:
            gain = recalls.flush_gain(self.calls, self.cache, self.estimates)
            if gain >= self._reload_seconds and self._can_flush():
                self.phase = Phase.DRAINING
        if self.phase is Phase.RELOADING or (self.phase is Phase.DRAINING and self._drain()):
            return math.inf
        if now < self._gather_limit and (now < self._gather_until or more_coming):
            return max(min(self._gather_until, self._gather_limit), now + 0.001)
        self._gather_limit = 0.0

        while (
            self.phase is Phase.SERVING
            and (step := self.builds.next_asked(self.calls, bool(self.queue), now)) is not None
        ):
            if isinstance(step, Reload):
                self._reload()
                return math.inf
            if isinstance(step, Call):
                self._start(step)
            else:
                self._commands.append(step)
        self._start_requests(now)
        self._recall(now)
        if not self.queue:
            self.cache.withdraw()
        if self.calls or self.queue:
            late = self.builds.late_at()
            return late if late is not None and late > now else math.inf
        return self._use_idleness(now, self._limits.idle_replica and not crowded)

    def _candidates(self) -> Iterator[Waiting]:
        rows = [call.group.rows[0] for call in self.calls]
        ready = self.queue.ready(
            bulk=sum(row.bulk for row in rows) < self._limits.bulk_calls,
            sampled=not any(row.seeded for row in rows),
        )
        for job in islice(ready, 16 * self._limits.max_batch_size):
            plain = job.seeded or job.state is JobState.ISOLATED
            entries = [] if plain else self.cache.matches(job.leg.tokens)
            # To wait for a prefix that is being built is quicker than to build it again.
            if job in self._merging or (entries and entries[0].state is EntryState.BUILDING):
                continue
            row = self.estimates.waiting(job, entries)
            cached = entries[0].length if entries else 0
            if self.phase is Phase.SERVING or self._leaves_soon(job, row.length - cached):
                yield row

    def _leaves_soon(self, job: Job, prefill: int) -> bool:
        return job.resumable and self.estimates.prefill_seconds(prefill) < _SLOW_PREFILL

    def _start_requests(self, now: float) -> None:
        if not any(call.rows for call in self._merging.values()):
            self._merging = {}
        while self.queue:
            serving = self._serving
            warming = (call.group.memory for call in self.calls if call not in serving)
            limits = replace(self._limits, memory=self._limits.memory - sum(warming))
            running = [self.estimates.running(call) for call in serving]
            groups = plan(self._candidates(), running, self.estimates.costs, limits)
            if not sum(self._start_group(group, now) for group in groups):
                return

    def _start_group(self, group: Group, now: float) -> bool:
        entry = group.prefix.key if isinstance(group.prefix.key, Entry) else None
        if entry is not None and entry.state is EntryState.BUILDING:
            return False
        job: Job = group.rows[0].request
        unpromised = entry is None or entry.state is EntryState.BUILT
        alone = len(group.rows) == 1 and job.state is JobState.WAITING
        if alone and unpromised and self.builds.may_guess():
            own = self._history.own_entry(job, group.prefix.length)
            if own is not None and own.state is EntryState.PROMISED:
                entry, group = own, replace(group, prefix=Prefix(own, own.length))
        rows = {row.request: row for row in group.rows}
        for job in rows:
            self.queue.remove(job)
            job.rank = self.queue.rank(job, now)
            job.change("start")
        self._start(Call(group, entry, rows=rows))
        return True

    def _start(self, call: Call) -> None:
        holders = call.entry.devices if call.entry else set()
        load = [0] * self._limits.devices
        for other in self._serving:
            load[other.device] += 1
        call.device = min(range(len(load)), key=lambda i: (load[i], i not in holders))
        if call.entry is not None and call.device not in holders:
            call.building = True
            call.entry.change("warm" if call.warming else "build")
        self.calls.append(call)
        self._commands.append(Start(call))

    def _recall(self, now: float) -> None:
        """Pre-empt for the most urgent request, or else merge small calls."""
        estimates, limits, serving = self.estimates, self._limits, self._serving
        urgent = next(self._candidates(), None) if self.queue else None
        jobs = recalls.to_preempt(urgent, serving, estimates, limits) if urgent else []
        if not jobs and not self._merging and now >= self._merge_at:
            self._merge_at = now + _MERGE_INTERVAL
            merged = recalls.to_merge(serving, self.cache, estimates, limits)
            self._merging = {job: call for call in merged for job in call.rows}
            jobs = list(self._merging)
        for job in jobs:
            job.recalls += 1
            job.change("recall")
            self._commands.append(Recall(job))

    def _use_idleness(self, now: float, idly: bool) -> float:
        """Warm the cache, then give memory back, then flush if the cache has refused something."""
        since = self.builds.idle_since or now
        if self.builds.expected and now < since + _IDLE_BEFORE_WARMING:
            return since + _IDLE_BEFORE_WARMING
        if call := self.builds.next_warming(idly):
            self._start(call)
            return math.inf
        rest = since + IDLE_BEFORE_FLUSH
        if not self._trimmed:
            if now < rest:
                return rest
            self._trimmed = True
            self._commands.append(Trim())
        if self.cache.refused and self._can_flush():
            rest += self.estimates.prefill_seconds(sum(e.length for e in self.cache.live()))
            if now < rest:
                return rest
            self._reload()
        return math.inf

    def _drain(self) -> bool:
        """Say whether starts must stop. They go on while a row that is slow to leave runs."""
        if any(call.wish and not call.warming for call in self.calls):
            return False
        rows = {job: call for call in self.calls for job in call.rows}
        for job, call in rows.items():
            cached = 0 if call.building else call.group.prefix.length
            if not self._leaves_soon(job, (job.leg.length - cached) * (call.step < 0)):
                return False
        self._merging |= rows
        for job in rows:
            if job.state is JobState.RUNNING:
                job.change("recall")
                self._commands.append(Recall(job))
        if not self.calls:
            self._reload()
        return True

    def _reload(self) -> None:
        live, room = self.cache.live(), self.cache.capacity // 2
        self.cache.clear()
        for entry in live:
            if (room := room - entry.length) >= 0:
                self.builds.add(Wish(entry.tokens))
                if self.queue:
                    self.cache.admit(entry.tokens)
        self.phase = Phase.RELOADING
        self._commands.append(Reload())
