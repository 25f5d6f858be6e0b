"""Sharing the cores among the calls that run."""

import threading
import time
from dataclasses import dataclass

from ct2stream.host import Neighbours

# A call that gives way still takes a step this often, in multiples of its own step.
_LONGEST_PAUSE = 3
_STARVED = 0.8  # of the processor time that a call's threads should get
_VERDICT_SECONDS = 5.0
_TOLERATED = 0.35  # of a core, that other programs may take before it counts as theirs


class Width:
    """How many cores to spread calls over.

    A call's threads wait for each other hundreds of times a step, so one that shares its core with
    another program makes the call slower than it would be without that thread. When a lone call
    gets too little processor time it tries fewer threads, and keeps them for a while if that helps.
    """

    def __init__(self, count: int) -> None:
        self._count = self._narrowed = count
        self._wide_pace: float | None = None  # set during a trial
        self._until = 0.0

    def at(self, now: float) -> int:
        return self._narrowed if now < self._until else self._count

    def observe(self, threads: int, cores_got: float, pace: float, now: float) -> None:
        """`pace` is the time that some steps took, in proportion to their work."""
        if threads != self.at(now):
            return
        if now >= self._until:
            if threads > 1 and cores_got < _STARVED * threads:
                self._narrowed, self._wide_pace = max(1, int(cores_got)), pace
                self._until = now + _VERDICT_SECONDS
        elif self._wide_pace is not None:
            if pace >= self._wide_pace:
                self._narrowed = self._count
            self._wide_pace = None


@dataclass(eq=False, slots=True)
class Claim:
    weight: float = 0  # heavier calls get the cores that do not divide evenly
    background: bool = False
    bulk: bool = False
    prefilling: bool = True


class Cores:
    """`count` is in cores, or in devices or replicas where one call cannot use several.

    With `in_turns`, each call uses every core whatever we say, so the calls step one at a time.
    """

    def __init__(self, count: int, in_turns: bool = False) -> None:
        self.count, self._in_turns = count, in_turns
        self._width, self._neighbours = Width(count), Neighbours()
        self._claims: list[Claim] = []
        self._turns: list[Claim] = []
        self._paused = 0
        self._changed = threading.Condition()

    def join(self, claim: Claim) -> None:
        with self._changed:
            self._claims = sorted([*self._claims, claim], key=lambda other: -other.weight)

    def leave(self, claim: Claim) -> None:
        with self._changed:
            self._claims = [other for other in self._claims if other is not claim]
            self._turns = [other for other in self._turns if other is not claim]
            self._changed.notify_all()

    def prefilled(self, claim: Claim) -> None:
        with self._changed:
            claim.prefilling = False
            self._changed.notify_all()

    @property
    def width(self) -> int:
        """The cores that are ours to use now."""
        free = self._neighbours.free_cores() + _TOLERATED
        return max(1, int(min(self._width.at(time.monotonic()), free)))

    @property
    def crowded(self) -> bool:
        """Whether other programs leave no core idle."""
        return self._neighbours.free_cores() + _TOLERATED < 1

    def threads(self, claim: Claim) -> int:
        claims = self._claims
        # A prefill cannot be narrowed later, so one made ahead of need leaves room for requests.
        each, extra = divmod(self.width, max(len(claims), 1 + claim.background))
        return max(1, each + (claim in claims[:extra]))

    def observe(self, threads: int, cores_got: float, pace: float) -> None:
        if len(self._claims) == 1:
            self._width.observe(threads, cores_got, pace, time.monotonic())

    @property
    def crowding(self) -> float:
        """How many calls are competing for each core; at least one."""
        return 1.0 if self._in_turns else max(1.0, (len(self._claims) - self._paused) / self.count)

    def take_turn(self, claim: Claim) -> None:
        """Between two steps, wait until the other calls have each taken one."""
        if self._in_turns:
            with self._changed:
                self._turns = [*(other for other in self._turns if other is not claim), claim]
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._turns[0] is claim)

    def give_way(self, claim: Claim, step_seconds: float) -> None:
        """Pause between two steps, while a more urgent call lacks a core. No core goes idle."""

        def wanted() -> bool:
            urgent = (c for c in self._claims if not c.bulk and not c.background)
            return any(c.prefilling or claim.bulk for c in urgent)

        if len(self._claims) <= self.count:
            return
        with self._changed:
            if len(self._claims) - self._paused > self.count and wanted():
                self._paused += 1
                self._changed.wait_for(
                    lambda: len(self._claims) - self._paused < self.count or not wanted(),
                    _LONGEST_PAUSE * step_seconds,
                )
                self._paused -= 1
