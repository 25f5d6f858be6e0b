"""The planner and the cost model, by simulation on machines that we do not have."""

import math
import random

import pytest

from ct2stream.engine.cores import Claim, Cores, Width
from ct2stream.host import free_memory, usable_cores
from ct2stream.scheduling.costs import CPU_GUESS, CostModel, Costs, Work
from ct2stream.scheduling.planner import Group, Limits, Prefix, Running, Waiting, group_work, plan

CPU = Costs(Work(0.022, 0.01, 1e-5, 0.007), Work(0.5, 0.05, 0.05, 0.2))
SERVER = Costs(Work(0.4, 0.03, 2e-5, 0.02), Work(0.1, 0.02, 0.02, 0.01))
GPU = Costs(Work(0.008, 4e-5, 3e-8, 2e-5), Work(1, 1, 1, 1))
MACHINES = {
    "2 cores": (CPU, Limits(6, 2, 32, math.inf)),
    "32 cores": (SERVER, Limits(16, 32, 32, math.inf)),
    "GPU": (GPU, Limits(5, 1, 32, math.inf)),
    "4 GPUs": (GPU, Limits(20, 4, 32, math.inf)),
}
LIMITS = MACHINES["2 cores"][1]
machines = pytest.mark.parametrize(("costs", "limits"), MACHINES.values(), ids=MACHINES)


def row(length=20, key=0, **fields):
    return Waiting(None, key, length, 48, **fields)


def ragged(count, seed=0, keys=1):
    draw = random.Random(seed)
    lengths = (
        min(400, max(2, round(draw.lognormvariate(math.log(45), 0.8)))) for _ in range(count)
    )
    return [row(length, draw.randrange(keys)) for length in lengths]


def shapes(groups):
    return [[row.length for row in group.rows] for group in groups]


def simulate(rows, costs, limits, planner=plan):
    """Calls share the cores evenly. Returns when the last ends, and the groups."""
    waiting, running, now, history = list(rows), [], 0.0, []
    while waiting or running:
        while groups := planner(waiting, [Running(work) for work in running], costs, limits):
            taken = {id(row) for group in groups for row in group.rows}
            waiting = [row for row in waiting if id(row) not in taken]
            running += map(group_work, groups)
            history += groups
        assert 0 < len(running) <= limits.replicas
        times = [costs.time(work, limits.cores / len(running)) for work in running]
        now += min(times)
        left = [1 - min(times) / time for time in times]
        running = [
            Work(*(x * f for x in w)) for w, f in zip(running, left, strict=True) if f > 1e-9
        ]
    return now, history


def in_turn(size):
    def planner(waiting, running, *_):
        rows = sorted(waiting[:size], key=lambda row: row.length)
        return [Group(rows)] if rows and not running else []

    return planner


@machines
@pytest.mark.parametrize("seed", range(5))
def test_a_burst_beats_both_simple_ways(costs, limits, seed):
    ours, one_at_a_time, one_call = (
        simulate(ragged(16, seed), costs, limits, planner)[0]
        for planner in (plan, in_turn(1), in_turn(16))
    )
    assert ours < one_at_a_time / 1.3 and ours < one_call * 1.05


@machines
def test_ten_thousand_requests_each_run_once_in_full_groups(costs, limits):
    rows = ragged(10_000, keys=3)
    _, groups = simulate(rows, costs, limits)
    assert sorted(id(row) for group in groups for row in group.rows) == sorted(map(id, rows))
    assert all(len({row.key for row in group.rows}) == 1 for group in groups)
    assert max(len(group.rows) for group in groups) <= 32
    assert len(groups) < len(rows) / 4


@machines
def test_only_a_window_of_the_queue_is_read(costs, limits):
    queue = iter(ragged(10_000))
    assert plan(queue, [], costs, limits)
    assert len(list(queue)) >= 10_000 - 4 * 32


def test_the_grouping_follows_the_costs():
    rows = [row(10), row(12), row(40), row(42)]
    one_core = Limits(6, 1, 32, math.inf)
    slow_steps = Costs(Work(0.001, 0.05, 0, 0.001), GPU.serial)
    assert shapes(plan(rows, [], GPU, one_core)) == [[10, 12, 40, 42]]
    assert len(plan(rows, [], slow_steps, one_core)) > 1


def test_a_newcomer_starts_at_once_if_a_replica_is_spare():
    busy = Running(Work(500, 2000))
    assert shapes(plan([row()], [busy] * 5, CPU, LIMITS)) == [[20]]
    assert plan([row()], [busy] * 6, CPU, LIMITS) == []


def test_the_most_urgent_request_gets_the_last_replica():
    rows = [row(300, key=1), *(row() for _ in range(30))]
    assert shapes(plan(rows, [Running(Work(9))] * 5, CPU, LIMITS)) == [[300]]


def test_rows_that_the_engine_cannot_mix_stay_apart():
    one_core = Limits(6, 1, 32, math.inf)
    assert shapes(plan([row(1), row(2), row(1)], [], GPU, one_core)) == [[1, 1], [2]]
    penalized = [row(n, same_length=True) for n in (5, 6, 5)]
    assert shapes(plan(penalized, [], GPU, one_core)) == [[5, 5], [6]]


def test_a_seeded_request_samples_alone_and_gets_its_turn():
    seeded, free, greedy = row(5, 1, samples=True, seeded=True), row(6, 1, samples=True), row(7)
    assert shapes(plan([seeded, free, greedy], [], CPU, LIMITS)) == [[5], [7]]
    sampling = Running(Work(9), samples=True)
    assert shapes(plan([seeded, free, greedy], [sampling], CPU, LIMITS)) == [[7]]


def test_memory_bounds_the_rows_in_flight():
    limits = Limits(6, 1, 32, memory=100)
    assert shapes(plan([row(memory=30) for _ in range(9)], [], GPU, limits)) == [[20] * 3]
    large, small = row(999, memory=500), row(key=1, memory=1)
    assert plan([large, small], [Running(Work(9), memory=2, short=2)], GPU, limits) == []
    assert shapes(plan([large, large], [], GPU, limits)) == [[999]]


def test_a_short_request_starts_beside_one_that_takes_all_the_memory():
    limits, huge = Limits(6, 1, 32, memory=100), Running(Work(9), memory=500, long=1)
    waiting = [row(999, memory=500), row(key=1, memory=30), row(key=1, memory=30)]
    assert shapes(plan(waiting, [huge], GPU, limits)) == [[20]]


def test_bulk_leaves_replicas_free():
    groups = plan([row(key=i, bulk=True) for i in range(99)], [], CPU, LIMITS)
    running = [Running(group_work(group), bulk=True) for group in groups]
    assert shapes(plan([row(bulk=True), row(9)], running, CPU, LIMITS)) == [[9]]


def test_a_cached_prefix_is_used():
    prefix = Prefix("system", 400)
    assert plan([row(420, prefixes=[prefix])], [], CPU, LIMITS)[0].prefix == prefix


@machines
def test_costs_are_learned_from_noisy_times(costs, limits):
    model, draw = CostModel(CPU_GUESS, scales=costs is not GPU), random.Random(0)

    def job():
        rows, length = draw.choice([1, 2, 8, 32]), draw.choice([10, 100, 1000])
        work = draw.choice([Work(8, 8 * rows, 8 * rows * length), Work(2, rows, 0, rows * length)])
        return work, draw.choice([1, limits.cores])

    for _ in range(400):
        work, cores = job()
        model.observe(work, cores, costs.time(work, cores) * draw.lognormvariate(0, 0.2))
    model.observe(Work(8, 8), 1, 3600)  # the machine was suspended
    for work, cores in (job() for _ in range(50)):
        assert model.costs.time(work, cores) == pytest.approx(costs.time(work, cores), rel=0.3)


def test_calls_share_the_cores():
    cores, light, heavy = Cores(5), Claim(1), Claim(9)
    cores.join(light)
    assert cores.threads(light) == 5
    cores.join(heavy)
    assert (cores.threads(light), cores.threads(heavy)) == (2, 3)
    cores.leave(heavy)
    assert cores.threads(light) == 5


@pytest.mark.parametrize(("narrow_pace", "kept"), [(1, 2), (3, 4)])
def test_a_starved_call_narrows_only_if_that_helps(narrow_pace, kept):
    width = Width(4)
    width.observe(4, cores_got=3.9, pace=2, now=10)
    assert width.at(10) == 4
    width.observe(4, cores_got=2.5, pace=2, now=10)
    width.observe(width.at(11), cores_got=2, pace=narrow_pace, now=11)
    assert (width.at(12), width.at(99)) == (kept, 4)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 12),
        ({"a/b/cpu.max": "max 100000", "a/cpu.max": "350000 100000"}, 3),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 4),
        ({"cpu,cpuacct/cpu.cfs_quota_us": "-1", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 12),
    ],
)
def test_affinity_and_container_limits(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 32)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(12), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    files = {f"sys/fs/cgroup/{name}": text for name, text in {**files, "memory.max": "9"}.items()}
    for name, text in {**files, "proc/self/cgroup": "3:cpu,cpuacct:/\n0::/a/b\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (usable_cores(tmp_path), free_memory(tmp_path)) == (cores, 0)
