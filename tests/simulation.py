"""A scripted twin of the backend, with a clock of its own, for driving the pure policy."""

import math
import random
from dataclasses import dataclass, field

from ct2stream.facts import Facts
from ct2stream.scheduling.costs import CPU_GUESS, CostModel
from ct2stream.scheduling.estimates import Estimates
from ct2stream.scheduling.history import History
from ct2stream.scheduling.jobs import Answer, Fail, Job, Leg, Recall, Reload, Start, Wish
from ct2stream.scheduling.planner import Limits
from ct2stream.scheduling.policy import Policy
from ct2stream.scheduling.prefixes import PrefixCache
from ct2stream.scheduling.tokens import pack

TICK = 0.02  # one step
PREFILLED_A_TICK = 30
FACTS = Facts([""] * 10, 10**6, frozenset(), False, bytes_per_token=1000, heads=0)
MARK = 1  # starts a turn


@dataclass(eq=False)
class Asked:
    prompt: list
    length: int
    key: object = None
    poison: bool = False  # fails any call that it is in
    misses: frozenset = frozenset()  # the tokens that end a leg
    reply: list = field(default_factory=list)
    outcome: str | None = None
    recalled: bool = False
    cached: int | None = None
    legs: int = 0
    times: list = field(default_factory=list)

    def leg(self):
        return Leg(pack(self.prompt + self.reply), self.length - len(self.reply), 0, self.key)


class Simulation:
    def __init__(self, capacity=0, flushes=True, faults=0, seed=0, **limits):
        defaults = {"replicas": 4, "cores": 2, "max_batch_size": 8, "memory": math.inf}
        self.limits = Limits(**{**defaults, **limits})
        history = History(PrefixCache(capacity), {MARK})
        estimates = Estimates(FACTS, self.limits, CostModel(CPU_GUESS, scales=True))
        self.policy = Policy(self.limits, estimates, history, lambda: flushes)
        self.now, self.faults, self.draw = 1.0, faults, random.Random(seed)
        self.engine = set()  # the device and tokens of each entry that it really holds
        self.running = {}  # each call, and the step that it takes next: below 0 in its prefill
        self.calls, self.jobs, self.answers = [], [], {}
        self.reloading, self.reloads, self.reload_fails = None, 0, False

    def ask(self, prompt, length=8, *, key=None, poison=False, misses=(), **flags):
        key = (key, flags.get("samples"), flags.get("penalized"), flags.get("logits"))
        asked = Asked(list(prompt), length, key, poison, frozenset(misses), times=[self.now])
        asked.job = Job(asked, asked.leg(), **flags)
        self.jobs.append(asked)
        self.policy.arrived(asked.job, self.now)
        return asked

    def prefill(self, prompt):
        asker = object()
        self.answers[asker] = None
        self.policy.builds.add(Wish(pack(prompt), asker, self.now))
        return asker

    def end(self, asked, outcome):
        if asked.outcome is None:
            asked.outcome = outcome
            self.policy.ended(asked.job)
            if outcome == "stop" and asked.job.recurs:
                self.policy.builds.add(Wish(pack(asked.prompt + asked.reply)))

    def run(self, seconds=None, until=None):
        deadline = self.now + (seconds or 3600)
        while self.now < deadline and not (until and until()):
            self.tick()
        assert seconds or until(), "it never happened"

    def settle(self):
        def over():
            waits = any(a.outcome is None for a in self.jobs) or None in self.answers.values()
            return not (waits or self.running or self.reloading)

        self.run(until=over)

    def tick(self):
        self.now += TICK
        commands, wake = self.policy.advance(self.now)
        assert wake > self.now, "it would spin"
        if not (commands or self.running or self.reloading):
            assert wake < math.inf or not (self.policy.queue or self.policy.builds.asked), (
                "it would hang"
            )
        for command in commands:
            match command:
                case Start(call):
                    self._start(call)
                case Recall(job):
                    assert job.resumable
                    job.request.recalled = True
                case Fail(job, _):
                    self.end(job.request, "failed")
                case Answer(asker, outcome):
                    assert self.answers[asker] is None
                    self.answers[asker] = outcome
                case Reload():
                    assert not self.running
                    self.engine, self.reloading = set(), self.now
        self._check()
        for call in list(self.running):
            self._step(call)
        if self.reloading and self.now > self.reloading + 0.1:
            self.reloading, self.reloads = None, self.reloads + 1
            error = OSError() if self.reload_fails or self.draw.random() < self.faults else None
            self.policy.reloaded(0.1, error, self.now)

    def _start(self, call):
        assert not self.reloading
        rows, cached = call.group.rows, call.group.prefix.length
        if call.entry and not call.building:
            assert (call.device, call.entry.tokens) in self.engine
        for job in call.rows:
            asked = job.request
            assert job.leg == asked.leg() and job.leg.key == rows[0].request.leg.key
            assert not cached or job.leg.tokens.startswith(call.entry.tokens)
            assert not cached or job.leg.length >= cached + 2
            asked.recalled, asked.legs = False, asked.legs + 1
            if asked.cached is None:
                asked.cached = 0 if call.building else cached
        prefill = len(rows) * (rows[0].length - cached) + call.building * cached
        self.running[call] = -(prefill // PREFILLED_A_TICK)
        self.calls.append(call)

    def _check(self):
        serving = [c for c in self.running if not c.idly]
        assert len(serving) <= self.limits.replicas
        held = [job for call in self.running for job in call.rows]
        assert len(held) == len(set(held))
        sampling = [c.group.rows[0] for c in self.running if c.group.rows[0].samples]
        assert len(sampling) == 1 or not any(row.seeded for row in sampling)
        for device in range(self.limits.devices):
            size = sum(len(tokens) // 4 for place, tokens in self.engine if place == device)
            assert size <= self.policy.cache.size <= self.policy.cache.capacity
        # Only one short row and one long one may go beyond the memory.
        needs = sorted(row.memory for call in self.running for row in call.rows.values())
        assert sum(needs[:-2]) <= self.limits.memory

    def _step(self, call):
        if call.idly and len(self.running) > 1:
            return
        step = self.running[call]
        self.running[call] += 1
        poisoned = any(job.request.poison for job in call.rows)
        if (poisoned and step >= 0) or self.draw.random() < self.faults / 10:
            return self._finish(call, RuntimeError())
        if step < 0:
            return
        if call.building and not step:
            self.engine.add((call.device, call.entry.tokens))
        self.policy.stepped(call, step)
        for job, row in list(call.rows.items()):
            if step >= row.length - call.group.rows[0].length:
                self._token(call, job.request)
        if not call.rows:
            self._finish(call, None)

    def _token(self, call, asked):
        if asked.outcome is None:
            asked.reply.append(2 + hash((*asked.prompt[-9:], len(asked.reply))) % 999)
            asked.times.append(self.now)
            if len(asked.reply) == asked.length:
                self.end(asked, "stop")
        if asked.outcome or asked.recalled or len(asked.reply) in asked.misses:
            self.policy.left(call, asked.job, None if asked.outcome else asked.leg(), self.now)

    def _finish(self, call, error):
        del self.running[call]
        self.policy.finished(call, error, {job: job.request.leg() for job in call.rows})
