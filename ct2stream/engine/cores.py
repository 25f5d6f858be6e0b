"""Sharing the cores among the calls that run."""

import threading
from dataclasses import dataclass

# A call that gives way still takes a step this often, in multiples of its own step.
_LONGEST_PAUSE = 3


@dataclass(eq=False, slots=True)
class Claim:
    weight: float = 0  # heavier calls get the cores that do not divide evenly
    background: bool = False
    bulk: bool = False
    prefilling: bool = True


class Cores:
    """`count` is in cores, or in devices or replicas where one call cannot use several."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._claims: list[Claim] = []
        self._paused = 0
        self._changed = threading.Condition()

    def join(self, claim: Claim) -> None:
        with self._changed:
            self._claims = sorted([*self._claims, claim], key=lambda other: -other.weight)

    def leave(self, claim: Claim) -> None:
        with self._changed:
            self._claims = [other for other in self._claims if other is not claim]
            self._changed.notify_all()

    def prefilled(self, claim: Claim) -> None:
        with self._changed:
            claim.prefilling = False
            self._changed.notify_all()

    def threads(self, claim: Claim) -> int:
        claims = self._claims
        # A prefill cannot be narrowed later, so one made ahead of need leaves room for requests.
        each, extra = divmod(self.count, max(len(claims), 1 + claim.background))
        return max(1, each + (claim in claims[:extra]))

    @property
    def crowding(self) -> float:
        """How many calls are competing for each core; at least one."""
        return max(1.0, (len(self._claims) - self._paused) / self.count)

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
