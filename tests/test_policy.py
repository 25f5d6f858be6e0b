"""The scheduler's policy, against a scripted backend and clock."""

import random

import pytest

from ct2stream.scheduling.estimates import Estimates
from ct2stream.scheduling.states import JobState, Phase
from tests.helpers import ids
from tests.simulation import MARK, TICK, Simulation

SYSTEM = ids(200)


def turn(length, seed):
    return [MARK, *ids(length, seed), MARK, 7, 8]


def converse(simulation, history, seed, length=40):
    """Take one more turn, and return it once it is answered."""
    prompt = history + turn(30, seed)
    asked = simulation.ask(prompt, length, chat=True, answered=MARK in history)
    simulation.run(until=lambda: asked.outcome)
    history[:] = prompt + asked.reply
    return asked


def keep_busy(simulation, **options):
    """Never let the model be idle."""
    tick, latest = simulation.tick, []

    def busy_tick():
        latest[:] = [asked for asked in latest if asked.outcome is None]
        if len(latest) < options.get("count", 2):
            length = 20 + len(simulation.jobs) % 7
            latest.append(simulation.ask(ids(9, len(simulation.jobs)), length, key=length))
        tick()

    simulation.tick = busy_tick


@pytest.mark.parametrize("seed", range(40))
def test_whatever_happens_every_request_ends_once(seed):
    draw = random.Random(seed)
    faults = draw.choice([0, 0, 0.05])
    simulation = Simulation(
        capacity=draw.choice([0, 400, 2000]),
        flushes=draw.random() < 0.8,
        faults=faults,
        seed=seed,
        replicas=draw.choice([1, 2, 6]),
        devices=draw.choice([1, 1, 2]),
        idle_replica=draw.random() < 0.5,
        memory=draw.choice([2e5, 1e6, 1e9]),
    )
    for index in range(80):
        whole = [a.prompt + a.reply for a in simulation.jobs[-9:] if a.outcome == "stop"]
        earlier = draw.choice([[], [], SYSTEM, ids(100, index % 5), *whole[-1:]])
        prompt = earlier + turn(draw.choice([1, 9, 60]), index)
        flags = draw.choice(
            [
                *[{}, {"chat": True, "answered": earlier in whole}] * 3,
                {"priority": draw.randint(-1, 1)},
                {"bulk": True, "priority": 1},
                {"samples": True},
                {"samples": True, "seeded": True},
                {"penalized": True},
                {"logits": True, "constrained": True, "misses": draw.sample(range(30), 4)},
                {"poison": True},
            ]
        )
        simulation.ask(prompt, draw.choice([1, 8, 40]), **flags)
        match draw.randrange(8):
            case 0:
                simulation.end(draw.choice(simulation.jobs[-5:]), "cancelled")
            case 1:
                simulation.prefill(prompt[:150])
        simulation.run(draw.choice([TICK, TICK, 0.2, 1, 4]))
    simulation.settle()

    for asked in simulation.jobs:
        assert asked.job.state is JobState.ENDED
        if asked.outcome == "stop":
            assert len(asked.reply) == asked.length
        elif asked.outcome == "failed" and not faults:
            assert asked.poison
    assert not simulation.policy.queue and not simulation.policy.calls


def test_a_row_is_requeued_when_it_leaves_and_not_when_its_call_ends():
    simulation = Simulation(cores=1)
    missing = simulation.ask(ids(9), 9, misses=[3])
    simulation.ask(ids(9, 1), 300)
    simulation.settle()
    assert len(simulation.calls[0].group.rows) == 2
    assert missing.times[4] - missing.times[3] < 3 * TICK


@pytest.mark.parametrize("lack", [{"replicas": 1}, {"memory": 1.7e6}])
def test_urgent_work_preempts_bulk_work(lack):
    simulation = Simulation(**lack)
    bulk = [simulation.ask(ids(9, i), 300, bulk=True, priority=1) for i in range(40)]
    simulation.run(15)  # longer than the head start of a level of priority
    simulation.run(until=lambda: any(10 < len(asked.reply) < 99 for asked in bulk))
    urgent = simulation.ask(ids(300), 400)
    simulation.settle()
    assert urgent.times[1] - urgent.times[0] < 0.5 and urgent.legs == 1
    assert any(asked.legs > 1 for asked in bulk)


@pytest.mark.parametrize("flags", [{"penalized": True}, {"samples": True, "seeded": True}, {}])
def test_no_row_is_preempted_that_would_change_or_is_as_urgent(flags):
    simulation = Simulation(replicas=1)
    running = simulation.ask(ids(9), 200, priority=bool(flags), **flags)
    simulation.run(1)
    simulation.ask(ids(9, 1))
    simulation.settle()
    assert running.legs == 1


def test_steady_urgent_work_cannot_starve_the_rest():
    simulation = Simulation(replicas=1)
    patient = simulation.ask(ids(9), 300, priority=1)
    simulation.run(1)
    keep_busy(simulation)
    simulation.run(until=lambda: patient.outcome)
    assert 1 < patient.legs <= 4


def test_a_request_that_has_waited_its_turn_keeps_it():
    simulation = Simulation(replicas=1)
    keep_busy(simulation)
    simulation.run(1)
    patient = simulation.ask(ids(3000), 50, priority=1)
    simulation.run(until=lambda: patient.outcome)
    assert patient.legs == 1


@pytest.mark.parametrize("capacity", [0, 100])
def test_an_entry_that_could_never_fit_is_no_reason_to_reload(capacity):
    simulation = Simulation(capacity=capacity)
    simulation.ask(ids(300), 40, logits=True, constrained=True, misses=range(0, 40, 2))
    simulation.settle()
    assert not simulation.reloads


def test_small_calls_merge_when_they_crowd_the_cores():
    simulation, asked = Simulation(replicas=6, cores=1), []
    for index in range(4):
        asked.append(simulation.ask(ids(9, index), 300))
        simulation.run(0.2)
    simulation.run(2)
    assert len(simulation.running) <= 2 and max(a.legs for a in asked) > 1


def test_a_short_request_starts_beside_a_cancelled_prefill_that_has_all_the_memory():
    simulation = Simulation(memory=1e6)
    huge = simulation.ask(ids(4000))
    simulation.run(0.1)
    simulation.end(huge, "cancelled")
    simulation.ask(ids(4000, 1))
    short = simulation.ask(ids(12))
    simulation.settle()
    assert short.times[1] - short.times[0] < 0.2


def test_prefill_gets_its_turn_under_steady_load():
    simulation = Simulation(capacity=1000)
    keep_busy(simulation, count=30)
    simulation.run(1)
    asker = simulation.prefill(SYSTEM)
    simulation.run(3)
    assert simulation.answers[asker] is True


def test_seeded_requests_cost_the_same_however_many_wait(monkeypatch):
    looks, waiting = [], Estimates.waiting
    monkeypatch.setattr(Estimates, "waiting", lambda *a, **k: looks.append(1) or waiting(*a, **k))
    simulation = Simulation()
    for index in range(500):
        simulation.ask(ids(5, index), 2, samples=True, seeded=True)
    greedy = simulation.ask(ids(6))
    simulation.settle()
    assert len(looks) < 5 * 500 and greedy.times[1] - greedy.times[0] < 0.2


def test_a_conversation_is_cached_while_its_user_reads():
    simulation, history = Simulation(capacity=10_000, idle_replica=True), list(SYSTEM)
    for index in range(5):
        before = len(history)
        assert converse(simulation, history, index).cached == before * bool(index)
        simulation.run(3)


def test_warming_waits_for_idleness_and_nobody_waits_for_it():
    simulation, history = Simulation(capacity=10_000, idle_replica=True), ids(3000)
    converse(simulation, history, 0, length=400)
    simulation.run(0.2)
    assert [call.warming for call in simulation.running] == [True]
    asked = converse(simulation, history, 1)
    assert asked.cached >= 3000 and asked.times[1] - asked.times[0] < 0.5

    simulation, history = Simulation(capacity=10_000, idle_replica=True), list(SYSTEM)
    keep_busy(simulation)
    for index in range(5):
        converse(simulation, history, index)
    assert not any(call.warming for call in simulation.calls)


def test_a_busy_model_rebuilds_once_the_tails_have_cost_as_much():
    simulation, history = Simulation(capacity=100_000), list(SYSTEM)
    keep_busy(simulation)
    turns = [converse(simulation, history, index) for index in range(40)]
    fed, whole = (sum(len(t.prompt) - t.cached * hit for t in turns) for hit in (1, 0))
    assert 3 <= sum(call.building for call in simulation.calls) <= 12 and fed < whole / 3


def test_chats_that_never_go_on_stop_being_cached():
    simulation = Simulation(capacity=10**6)
    for index in range(80):
        converse(simulation, ids(100, index), index)
        simulation.run(1)
    assert not any(call.entry for call in simulation.calls[-30:])


def test_a_model_that_is_never_idle_goes_on_hitting():
    simulation, hits = Simulation(capacity=8 * 350), []
    keep_busy(simulation)
    for index in range(200):
        history = ids(200, index)
        hits.append(sum(converse(simulation, history, t).cached > 0 for t in range(3)))
    assert simulation.reloads and sum(hits[-50:]) >= 0.9 * sum(hits[:50]) >= 50


def test_a_cache_whose_entries_all_earn_their_room_is_not_emptied():
    simulation = Simulation(capacity=4 * 200)
    keep_busy(simulation)
    for index in range(300):
        asked = simulation.ask(ids(200, index % 5) + ids(9, index))
        simulation.run(until=lambda asked=asked: asked.outcome)
    assert not simulation.reloads


def test_a_failed_reload_fails_what_waits_and_is_tried_again():
    simulation = Simulation(capacity=300)
    simulation.prefill(SYSTEM)
    simulation.settle()
    simulation.reload_fails = True
    asker = simulation.prefill(ids(200, 1))
    simulation.settle()
    asked = simulation.ask(ids(9))
    simulation.settle()
    assert isinstance(simulation.answers[asker], OSError) and asked.outcome == "failed"
    simulation.reload_fails = False
    simulation.run(3)
    assert simulation.policy.phase is Phase.SERVING


def test_each_gpu_builds_an_entry_for_itself():
    simulation = Simulation(capacity=1000, devices=2, replicas=10)
    simulation.prefill(SYSTEM)
    simulation.settle()
    for cached in ([200, 0], [200, 200]):
        pair = [simulation.ask(SYSTEM + ids(9, i), key=i) for i in range(2)]
        simulation.settle()
        assert [asked.cached for asked in pair] == cached
