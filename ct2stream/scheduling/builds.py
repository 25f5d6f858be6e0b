"""Building cache entries ahead of need: those that `prefill` asks for, and the expected ones."""

from collections import deque
from collections.abc import Callable, Sequence

from ct2stream.scheduling.costs import Work
from ct2stream.scheduling.estimates import Estimates
from ct2stream.scheduling.history import MIN_SHARED
from ct2stream.scheduling.jobs import Answer, Call, Job, Reload, Wish
from ct2stream.scheduling.planner import Group, Limits, Prefix
from ct2stream.scheduling.prefixes import Entry, PrefixCache
from ct2stream.scheduling.states import EntryState
from ct2stream.scheduling.tokens import count

PREFILL_PATIENCE = 1.0  # seconds for which `prefill` lets requests go first
_MOST_EXPECTED = 64
_LONGEST_LULL = 30.0
_LULL_USED = 0.75


class Builds:
    def __init__(
        self,
        limits: Limits,
        estimates: Estimates,
        cache: PrefixCache,
        can_flush: Callable[[], bool],
    ) -> None:
        self.asked: deque[Wish] = deque()
        self.expected: deque[Wish] = deque(maxlen=_MOST_EXPECTED)
        self.idle_since: float | None = None
        self._limits, self._estimates = limits, estimates
        self._cache, self._can_flush = cache, can_flush
        self._lull = 4.0  # how long the model usually stays idle

    def add(self, wish: Wish) -> None:
        (self.expected if wish.asker is None else self.asked).append(wish)

    def withdraw(self, asker: object) -> None:
        self.asked = deque(wish for wish in self.asked if wish.asker is not asker)

    def overtaken(self, job: Job) -> None:
        """The next turn has come before its entry. Its own reply will bring a longer wish."""
        for wish in [wish for wish in self.expected if job.leg.tokens.startswith(wish.tokens)]:
            self.expected.remove(wish)

    def watch(self, idle: bool, now: float) -> None:
        if idle and self.idle_since is None:
            self.idle_since = now
        elif not idle and self.idle_since is not None:
            self._lull += (min(now - self.idle_since, _LONGEST_LULL) - self._lull) / 4
            self.idle_since = None

    def may_guess(self) -> bool:
        """A cache that can never be emptied keeps half its room for prefixes known to be shared."""
        return self._cache.size < self._cache.capacity / 2 or self._can_flush()

    def next_asked(
        self, calls: Sequence[Call], queued: bool, now: float
    ) -> Call | Answer | Reload | None:
        """What can be done now for the first caller of `prefill`."""
        if not self.asked or any(call.wish and not call.warming for call in calls):
            return None
        wish, cache = self.asked[0], self._cache
        entry = cache.entries.get(wish.tokens)
        if entry is not None and entry.state is EntryState.BUILT:
            return Answer(self.asked.popleft().asker, True)
        if not self._may_start(wish, entry, [call for call in calls if not call.idly], queued, now):
            return None
        if (entry := cache.admit(wish.tokens)) is not None:
            return self._call(entry, self.asked.popleft())
        if self.idle_since is not None and cache.size and self._can_flush():
            return None if calls else Reload()
        return Answer(self.asked.popleft().asker, False)

    def _may_start(
        self, wish: Wish, entry: Entry | None, calls: Sequence[Call], queued: bool, now: float
    ) -> bool:
        """Requests come first, but on a model that is never quiet its turn must still come."""
        limits, estimates = self._limits, self._estimates
        state, late = entry and entry.state, now >= wish.made + PREFILL_PATIENCE
        if state is EntryState.BUILDING or len(calls) >= limits.replicas:
            return False
        if state is EntryState.WARMING:  # which ends soon, unless requests keep its cores
            return late and any(call.rows for call in calls)
        used = sum(estimates.running(call).memory for call in calls)
        fits = not calls or used + estimates.build(count(wish.tokens)).memory <= limits.memory
        return late or (not queued and len(calls) < limits.cores and fits)

    def late_at(self) -> float | None:
        return self.asked[0].made + PREFILL_PATIENCE if self.asked else None

    def next_warming(self, idly: bool) -> Call | None:
        """For an idle model. `idly` says that the idle replica can take it."""
        while self.expected:
            if call := self._warming(self.expected.popleft(), idly):
                return call
        return None

    def _warming(self, wish: Wish, idly: bool) -> Call | None:
        limits, cache, length = self._limits, self._cache, count(wish.tokens)
        tail = length - max((entry.length for entry in cache.matches(wish.tokens)), default=0)
        costs, work = self._estimates.costs, Work(prefill=length)
        on_one, on_all = costs.time(work), costs.time(work, limits.cores)
        if (
            tail < max(MIN_SHARED, 0 if on_all <= self._lull else length // 8)
            or wish.tokens in cache.entries
            or limits.replicas + idly < 2
            or self._estimates.build(length).memory > limits.memory / 2
            or not self.may_guess()
            or (entry := cache.admit(wish.tokens)) is None
        ):
            return None
        # Several threads slow the request that interrupts them, so one is used where it will do.
        return self._call(entry, wish, on_all <= self._lull * _LULL_USED < on_one, idly)

    def _call(self, entry: Entry, wish: Wish, wide: bool = True, idly: bool = False) -> Call:
        group = Group([self._estimates.build(entry.length)], Prefix(entry, entry.length))
        return Call(group, entry, wish=wish, wide=wide, idly=idly)
