"""Which running rows to take out of their calls. Each goes on in a new leg."""

import math
from collections.abc import Hashable, Sequence

from ct2stream.scheduling.estimates import Estimates
from ct2stream.scheduling.jobs import Call, Job
from ct2stream.scheduling.planner import Limits, Waiting, regrouping_pays
from ct2stream.scheduling.prefixes import PrefixCache
from ct2stream.scheduling.states import EntryState, JobState

_LONGEST_PAUSE = 1.0  # seconds that a merge may keep its readers waiting


def to_preempt(
    urgent: Waiting, calls: Sequence[Call], estimates: Estimates, limits: Limits
) -> list[Job]:
    """The fewest and least urgent rows whose leaving lets `urgent` start; none if none would."""

    def yields(job: Job) -> bool:
        leaving = job.state in (JobState.RECALLED, JobState.ENDED)
        return leaving or (job.recallable and job.rank > urgent.priority)

    excess = urgent.need + sum(estimates.running(call).memory for call in calls) - limits.memory
    chosen: list[Job] = []
    if len(calls) >= limits.replicas:
        whole = [call for call in calls if not call.wish and all(map(yields, call.rows))]
        if not whole:
            return []
        cheapest = min(whole, key=lambda call: sum(job.recallable for job in call.rows))
        chosen += cheapest.rows
        excess -= estimates.running(cheapest).memory
    rows = [(job, row) for call in calls for job, row in call.rows.items() if job not in chosen]
    # First the rows that are leaving anyway, then those with least to lose.
    rows.sort(key=lambda pair: (pair[0].recallable, -pair[0].priority, -pair[0].since))
    for job, row in rows:
        if excess > 0 and yields(job):
            chosen.append(job)
            excess -= row.memory
    emptied = all(job in chosen for job, _ in rows)
    return [job for job in chosen if job.recallable] if excess <= 0 or emptied else []


def _can_merge(job: Job) -> bool:
    # A minimum that is partly used up would part the rows again.
    return job.recallable and not job.logits and not 0 < job.leg.least < job.leg.left


def to_merge(
    calls: Sequence[Call], cache: PrefixCache, estimates: Estimates, limits: Limits
) -> list[Call]:
    """Calls whose rows would end sooner together, though all their tokens are fed again."""
    busy = [call for call in calls if call.rows]
    if len(busy) <= limits.cores or limits.encoder_decoder:
        return []
    kinds: dict[Hashable, list[Call]] = {}
    for call in busy:
        rows = call.group.rows
        decoding = call.step > rows[-1].length - rows[0].length
        if decoding and all(map(_can_merge, call.rows)):
            kinds.setdefault((rows[0].key, rows[0].bulk), []).append(call)
    merged = max(kinds.values(), key=len, default=[])
    if len(merged) < 2:
        return []
    rows = [
        estimates.waiting(
            job,
            [entry for entry in cache.matches(job.leg.tokens) if entry.state is EntryState.BUILT],
            decoded=call.step + 1 + call.group.rows[0].length - job.leg.length,
        )
        for call in merged
        for job in call.rows
    ]
    refed = sum(row.length - max((p.length for p in row.prefixes), default=0) for row in rows)
    if estimates.prefill_seconds(refed) > _LONGEST_PAUSE:
        return []
    places = iter(rows)
    now = [[next(places) for _ in call.rows] for call in merged]
    others = [estimates.running(call) for call in busy if call not in merged]
    return merged if regrouping_pays(now, others, estimates.costs, limits) else []


def flush_gain(calls: Sequence[Call], cache: PrefixCache, estimates: Estimates) -> float:
    """The seconds that a full cache has cost, less those of recalling every row to empty it."""
    if not (cache.refused and cache.regret):
        return -math.inf
    live = sum(entry.length for entry in cache.live())
    if cache.capacity - live < max(cache.refused, cache.capacity // 4):
        return -math.inf
    rows = [row.length + max(call.step, 0) for call in calls for row in call.rows.values()]
    gain = estimates.prefill_seconds(cache.regret - live - sum(rows))
    for call in calls:
        if call.warming:  # it gets the cores only once every reply has paused
            gain -= estimates.prefill_seconds(call.group.rows[0].length) * (1 + len(rows))
        elif not all(job.resumable for job in call.rows):  # its like must wait for its end
            gain -= estimates.costs.time(estimates.running(call).work)
    return gain
