"""Models in one process share its cores and its memory."""

import threading

import pytest

from ct2stream.core import cores
from ct2stream.host import Neighbours
from tests.helpers import PATIENCE, ids, room_for, runner_of, wait_for
from tests.native.support import needs_accelerator

GB = 2**30


@pytest.fixture(autouse=True)
def process(monkeypatch):
    """Eight idle cores, 16 GB, and none of the other tests' models."""
    monkeypatch.setattr(cores, "_by_process", {})
    monkeypatch.setattr(cores, "usable_cores", lambda: 8)
    monkeypatch.setattr(Neighbours, "free_cores", lambda _: 8)
    monkeypatch.setattr("ct2stream.core.lifetime._open", set())
    monkeypatch.setattr("ct2stream.core.engine.free_memory", lambda: 16 * GB)


def test_turns_are_in_order_of_arrival_and_narrow_ones_overlap():
    shared, order = cores.Cores(), []

    def take(threads):
        with shared.turn(threads):
            order.append(threads)

    with shared.turn(4), shared.turn(3):
        for count, threads in enumerate([8, 1], 1):
            threading.Thread(target=take, args=[threads], daemon=True).start()
            wait_for(lambda count=count: len(shared._waiters) == count)
        assert not order
    wait_for(lambda: len(order) == 2)
    assert order == [8, 1]


def test_long_calls_and_steps_divide_the_cores_and_keep_to_their_own_threads():
    shared = cores.Cores()
    with shared.long_call():
        assert (shared.begin_step(8), shared.begin_step(2)) == (8, 2)
        with shared.turn(8):
            assert (shared.begin_step(8), shared.begin_step(2)) == (4, 2)


@needs_accelerator
def test_a_step_waits_for_its_turn_and_a_slow_listener_holds_up_no_other_model(load):
    first, second, release = load(threads=8), load(threads=8), threading.Event()
    first.on_result(lambda _: release.wait(PATIENCE))
    with cores.shared_cores().turn(1):
        held = first.generate(ids(5), max_tokens=1)
        wait_for(lambda: cores.shared_cores()._waiters)
        assert not first.stats().generated_tokens
    wait_for(lambda: first.stats().generated_tokens)
    assert second.generate(ids(9), max_tokens=9).result().token_ids
    release.set()
    assert held.result().token_ids


@needs_accelerator
def test_models_divide_the_default_memory_as_they_come_and_go(load):
    def has(model, running, cached):
        runner, wanted = runner_of(model), (running * GB, cached * GB)
        wait_for(lambda: (runner.scheduler.memory, runner.pool.capacity) == wanted)

    has(first := load(), 8, 2)
    has(second := load(prefix_cache_mb=512), 4, 0.5)
    has(first, 4, 1)
    second.close()
    has(first, 8, 2)


@needs_accelerator
def test_a_cache_that_shrinks_evicts_its_oldest_pages(load):
    model = load()
    assert all(model.prefill(ids(128, i)) for i in range(3))
    runner_of(model).resize(lambda: (GB, room_for(128) * 2**20))
    wait_for(lambda: model.stats().prefix_cache_entries == 2)
    assert model.generate(ids(128, 2), max_tokens=1).result().usage.cached_tokens == 127
