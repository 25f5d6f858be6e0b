"""Which waiting requests to start, in which groups. Pure: no thread, clock or engine.

A call prefills only its shortest prompt's length and feeds the rest a token a step, while every
extra call pays for its own trips through the weights. The planner weighs the two.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from operator import mul
from typing import Any, NamedTuple

from ct2stream.scheduling.costs import Costs, Work

# An extra call must save more than a reader would notice, and more than the costs may be off by.
_WORTH_SECONDS = 0.02
_WORTH_FRACTION = 0.05
_BULK_MEMORY = 0.75
_WORTH_REGROUPING = 0.25  # more, as it rests on a guess at how long replies will be
_SHORT_PROMPT = 256  # tokens


class Prefix(NamedTuple):
    key: Hashable
    length: int


NO_PREFIX = Prefix(None, 0)


@dataclass(slots=True)
class Waiting:
    request: Any  # opaque to the planner
    key: Hashable  # only requests with equal keys can share a call
    length: int  # of the prompt
    reply: int  # tokens expected
    memory: float = 0
    logits: int = 0  # bytes that its call keeps for each of its steps
    steps: int = 0  # the most tokens that it may take
    priority: int = 0
    prefixes: Sequence[Prefix] = ()  # cached prefixes that it can use, longest first
    same_length: bool = False  # can share a call only with prompts of its own length
    samples: bool = False
    seeded: bool = False
    bulk: bool = False

    @property
    def need(self) -> float:
        """Its memory if it runs alone."""
        return self.memory + self.logits * self.steps

    @property
    def short(self) -> bool:
        return self.length <= _SHORT_PROMPT and not self.bulk


@dataclass(frozen=True, slots=True)
class Running:
    work: Work  # what is left
    memory: float = 0
    samples: bool = False
    seeded: bool = False
    bulk: bool = False
    short: int = 0  # rows
    long: int = 0


@dataclass(frozen=True, slots=True)
class Limits:
    replicas: int
    cores: int
    max_batch_size: int
    memory: float
    encoder_decoder: bool = False
    devices: int = 1
    idle_replica: bool = False  # one more, which runs only on cores that nothing else wants

    @property
    def bulk_calls(self) -> int:
        """Enough to fill the cores, with replicas to spare for interactive requests."""
        return max(1, min(self.cores, self.replicas - max(1, self.replicas // 4)))


@dataclass(frozen=True, slots=True)
class Group:
    rows: list[Waiting]  # shortest first
    prefix: Prefix = NO_PREFIX

    def logits(self, row: Waiting) -> float:
        """They are kept for the steps in which a row is fed its prompt too."""
        return row.logits * (row.length - self.rows[0].length + row.steps)

    @property
    def memory(self) -> float:
        return sum(row.memory + self.logits(row) for row in self.rows)


def plan(
    waiting: Iterable[Waiting], running: Sequence[Running], costs: Costs, limits: Limits
) -> list[Group]:
    """Return the groups to start now. `waiting` comes most urgent first, and is read lazily."""
    if len(running) >= limits.replicas or not (window := _window(waiting, running, limits)):
        return []
    return _admit(_arrange(window, running, costs, limits), window, running, limits)


def regrouping_pays(
    calls: list[list[Waiting]], others: Sequence[Running], costs: Costs, limits: Limits
) -> bool:
    """Whether the rows of these running calls would end clearly sooner if they started afresh."""
    groups = _arrange([row for rows in calls for row in rows], others, costs, limits)
    going_on = [
        Work(
            max(row.reply for row in rows),
            sum(row.reply for row in rows),
            sum(row.reply * (row.length + row.reply / 2) for row in rows),
        )
        for rows in calls
    ]
    before, after = (
        _finish_time(works, [call.work for call in others], costs, limits.cores)
        for works in (going_on, [group_work(group) for group in groups])
    )
    return len(groups) < len(calls) and after < before * (1 - _WORTH_REGROUPING) - _WORTH_SECONDS


def _arrange(
    window: list[Waiting], running: Sequence[Running], costs: Costs, limits: Limits
) -> list[Group]:
    busy = [call.work for call in running if any(call.work)]

    def finish(groups: list[Group]) -> float:
        works = [group_work(group, limits.encoder_decoder) for group in groups]
        return _finish_time(works, busy, costs, limits.cores)

    # Each request's longest prefix saves most prefill; a shorter one or none makes larger groups.
    choices = [_partition(window, lambda row: (*row.prefixes, NO_PREFIX)[0], costs, limits)]
    if len(window) > 1 and any(row.prefixes for row in window):
        choices.append(_partition(window, lambda r: (NO_PREFIX, *r.prefixes)[-1], costs, limits))
        choices.append(_partition(window, lambda _: NO_PREFIX, costs, limits))
    groups = _best(choices, finish)

    # Separate calls use cores better than one call's threads do. One replica stays spare.
    most = min(limits.replicas - 1, limits.cores) - len(busy)
    choices = [groups]
    while len(groups) < most and (divisible := [g for g in groups if len(g.rows) > 1]):
        heaviest = max(divisible, key=lambda g: costs.time(group_work(g, limits.encoder_decoder)))
        half = (len(heaviest.rows) + 1) // 2
        groups = [group for group in groups if group is not heaviest]
        groups += [replace(heaviest, rows=r) for r in (heaviest.rows[:half], heaviest.rows[half:])]
        choices.append(groups)
    return _best(choices, finish)


def _best(choices: list[list[Group]], finish: Callable[[list[Group]], float]) -> list[Group]:
    """The first choice, unless a later one is clearly quicker."""
    best, *others = choices
    best_time = finish(best) if others else 0
    for groups in others:
        time = finish(groups)
        if time < best_time * (1 - _WORTH_FRACTION) - _WORTH_SECONDS:
            best, best_time = groups, time
    return best


def _window(
    waiting: Iterable[Waiting], running: Sequence[Running], limits: Limits
) -> list[Waiting]:
    """The most urgent requests that are free to start: a bounded number, however many wait."""
    bulk_full = sum(call.bulk for call in running) >= limits.bulk_calls
    sampling = any(call.samples for call in running)
    reserved = any(call.seeded for call in running)
    window: list[Waiting] = []
    for row in waiting:
        if (row.bulk and bulk_full) or (row.samples and reserved):
            continue
        if row.seeded:
            # It needs the random generator to itself. Those behind it wait, so its turn comes.
            reserved = True
            if sampling:
                continue
        if len(window) >= limits.max_batch_size and row.priority > window[0].priority:
            break
        sampling |= row.samples
        window.append(row)
        if len(window) == 4 * limits.max_batch_size:
            break
    return window


def _partition(
    window: list[Waiting], choose: Callable[[Waiting], Prefix], costs: Costs, limits: Limits
) -> list[Group]:
    classes: dict[tuple[Prefix, Hashable], list[Waiting]] = {}
    for row in window:
        # The engine mishandles a one-token prompt among longer ones.
        exact = row.same_length or row.length == 1
        kind = (row.key, row.bulk, exact and row.length, row.seeded and id(row))
        classes.setdefault((choose(row), kind), []).append(row)
    return [
        Group(part, prefix)
        for (prefix, _), rows in classes.items()
        for part in _cut(sorted(rows, key=lambda row: row.length), prefix.length, costs, limits)
    ]


def _cut(rows: list[Waiting], cached: int, costs: Costs, limits: Limits) -> list[list[Waiting]]:
    """Cut rows, sorted by length, into the runs that cost least in all: a dynamic program."""
    a, b, c, d = costs.seconds
    least = [0.0] * (len(rows) + 1)
    ends = [0] * len(rows)
    for start in reversed(range(len(rows))):
        least[start] = float("inf")
        works = _growing(
            rows[start : start + limits.max_batch_size], cached, limits.encoder_decoder
        )
        for end, (passes, tokens, context, prefill) in enumerate(works, start + 1):
            total = a * passes + b * tokens + c * context + d * prefill + _WORTH_SECONDS
            if total + least[end] <= least[start] * (1 + 1e-9):  # on a tie, the fuller group
                least[start], ends[start] = total + least[end], end
    parts, start = [], 0
    while start < len(rows):
        parts.append(rows[start : ends[start]])
        start = ends[start]
    return parts


def _growing(
    rows: list[Waiting], cached: int, encoder_decoder: bool
) -> Iterable[tuple[float, float, float, float]]:
    """The work of a call on the first row, then on the first two, and so on."""
    shortest = rows[0].length
    longest = tokens = context = 0.0
    for count, row in enumerate(rows, 1):
        # An encoder takes in every prompt at once, padded to the longest.
        at_once = row.length if encoder_decoder else shortest
        steps = row.length - at_once + row.reply
        longest = max(longest, steps)
        tokens += steps
        context += steps * (at_once + steps / 2)
        yield longest + 1, tokens, context, count * (at_once - cached)


def group_work(group: Group, encoder_decoder: bool = False) -> Work:
    *_, whole = _growing(group.rows, group.prefix.length, encoder_decoder)
    return Work(*whole)


def _finish_time(new: list[Work], others: list[Work], costs: Costs, cores: int) -> float:
    """When the last of `new` ends, if all calls share the cores evenly."""
    jobs = [(work, 1.0, True) for work in new] + [(work, 1.0, False) for work in others]
    now = 0.0
    while any(is_new for _, _, is_new in jobs):
        prices = costs.at(cores / len(jobs))
        whole = [sum(map(mul, prices, work)) + 1e-12 for work, _, _ in jobs]
        step = min(time * left for time, (_, left, _) in zip(whole, jobs, strict=True))
        now += step
        jobs = [
            (work, left - step / time, is_new)
            for time, (work, left, is_new) in zip(whole, jobs, strict=True)
            if left - step / time > 1e-9
        ]
    return now


def _admit(
    groups: list[Group], window: list[Waiting], running: Sequence[Running], limits: Limits
) -> list[Group]:
    """Take groups in order of their most urgent row, as far as replicas and memory go."""
    place = {id(row): index for index, row in enumerate(window)}
    used = sum(call.memory for call in running)
    short, long = sum(call.short for call in running), sum(call.long for call in running)
    bulk_calls = sum(call.bulk for call in running)
    started: list[Group] = []
    blocked = False
    for group in sorted(groups, key=lambda g: min(place[id(row)] for row in g.rows)):
        bulk = group.rows[0].bulk
        if bulk and bulk_calls >= limits.bulk_calls:
            continue
        budget = limits.memory * (_BULK_MEMORY if bulk else 1)
        fitting: list[Waiting] = []
        for row in sorted(group.rows, key=lambda row: place[id(row)]):
            need = row.memory + group.logits(row)
            fits = used + need <= budget and not blocked
            # One short and one long row may run whatever they need, so neither kind shuts out
            # the other.
            excused = not short if row.short else not (long or blocked) and short <= 1
            if fits or excused:
                fitting.append(row)
                used, short, long = used + need, short + row.short, long + (not row.short)
            elif bulk and (bulk_calls or fitting):
                break
            else:  # nothing else overtakes it, or it might wait for ever
                blocked = True
        if fitting:
            started.append(replace(group, rows=sorted(fitting, key=lambda row: row.length)))
            bulk_calls += bulk
        if len(running) + len(started) == limits.replicas:
            break
    return started
