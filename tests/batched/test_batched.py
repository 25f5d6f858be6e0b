"""The batched runner's calls, its restarts and its prefix cache, on the real engine."""

import threading

import pytest
from threadpoolctl import ThreadpoolController

import ct2stream
from ct2stream.batched.call import ReplyCall
from ct2stream.core import cores
from ct2stream.host import Neighbours
from tests.helpers import PATIENCE, handed_over, ids, room_for, wait_for


@pytest.fixture(autouse=True)
def unaccelerated(monkeypatch):
    monkeypatch.setenv("CT2STREAM_NATIVE", "0")


def lengths(spy):
    return [[len(row) for row in rows] for rows, _ in spy.calls]


def test_rows_are_grouped_by_length(wrapped):
    model, spy = wrapped()
    model.generate_batch([ids(n) for n in (10, 200, 30, 1, 210, 1, 12)], max_tokens=2).results()
    assert lengths(spy) == [[10, 12, 30], [200, 210], [1, 1]]


def test_rows_that_are_penalized_or_seeded_stay_apart(wrapped):
    model, spy = wrapped()
    model.generate_batch([ids(5), ids(6), ids(5)], max_tokens=2, repetition_penalty=2).results()
    model.generate_batch([ids(7)] * 2, max_tokens=2, temperature=1, seed=1).results()
    assert lengths(spy) == [[5, 5], [6], [7], [7]]


def test_rows_that_may_not_end_early_share_a_call(wrapped, alone):
    model, spy = wrapped()
    spy.allow(0)
    blocker = model.generate(ids(5), max_tokens=1)
    wait_for(lambda: spy.calls)
    ends = [alone(ids(9), 3)[2]]
    streams = [
        model.generate(ids(9), min_tokens=n, max_tokens=n, stop_token_ids=ends) for n in (8, 20)
    ]
    wait_for(lambda: handed_over(model) == 3)
    spy.allow()
    assert [len(s.result().token_ids) for s in (blocker, *streams)] == [1, 8, 20]
    assert len(spy.calls) == 2


def test_memory_bounds_a_call(wrapped):
    model, spy = wrapped(batch_memory_mb=65)  # a wrapped engine is taken to need 1 MB a token
    model.generate_batch([ids(10)] * 7, max_tokens=10).results()
    assert [len(rows) for rows, _ in spy.calls] == [3, 3, 1]


def test_a_long_reply_restarts_to_ask_for_more_memory(wrapped, alone):
    model, spy = wrapped(batch_memory_mb=600)
    assert model.generate(ids(9), max_tokens=700).result().token_ids == alone(ids(9), 700)
    assert lengths(spy) == [[9], [9 + 512]] and model.stats().recomputed_tokens == 9 + 511


@pytest.mark.parametrize("penalty", [{}, {"repetition_penalty": 1.5}, {"no_repeat_ngram_size": 1}])
def test_a_row_restarts_to_bound_the_logits_that_its_call_keeps(wrapped, alone, penalty):
    model, spy = wrapped(batch_memory_mb=0.1)
    stream = model.generate(ids(9), top_logprobs=1, max_tokens=120, **penalty)
    assert stream.result().token_ids == alone(ids(9), 120, **penalty)
    assert max(options["max_length"] for _, options in spy.calls) == 16


def test_a_corrected_row_goes_on_while_its_old_call_runs(wrapped):
    (model, spy), release = wrapped(workers=2), threading.Event()
    spy.allow(0)
    blockers = [model.generate(ids(5, i), max_tokens=1, temperature=i) for i in range(2)]
    wait_for(lambda: len(spy.calls) == 2)
    corrected = model.generate(ids(9), max_tokens=3, logit_bias={500: 100})
    staying = model.generate(ids(9, 1), max_tokens=9, top_logprobs=1)
    wait_for(lambda: handed_over(model) == 4)
    spy.before_step = lambda step: step.step == 1 and release.wait(PATIENCE)
    spy.allow()
    assert corrected.result().token_ids == [500] * 3
    assert [len(rows) for rows, _ in spy.calls[2:]] == [2, 1, 1]
    release.set()
    assert len(staying.result().token_ids) == 9 and all(b.result() for b in blockers)


def test_rows_go_on_after_a_call_fails_midway(wrapped, alone):
    model, spy = wrapped()
    spy.before_step = lambda _: 1 / (spy.steps != 8)
    results = model.generate_batch([ids(9, i) for i in range(3)], max_tokens=9).results()
    assert [result.token_ids for result in results] == [alone(ids(9, i), 9) for i in range(3)]


def test_a_running_call_changes_its_threads_as_others_come_and_go(load, monkeypatch):
    monkeypatch.setattr(Neighbours, "free_cores", lambda _: 4)
    monkeypatch.setattr(cores, "_by_process", {})  # no other test's calls
    model, counts, deliver, other = (
        load(threads=4),
        [],
        ReplyCall._deliver,
        cores.shared_cores().long_call(),
    )
    runtimes = ThreadpoolController().select(user_api="openmp").lib_controllers

    def watch(call, row, step, logits):
        counts.append({runtime.get_num_threads() for runtime in runtimes})
        if step.step == 0:
            other.__enter__()
        elif step.step == 1:
            other.__exit__(None, None, None)
        return deliver(call, row, step, logits)

    monkeypatch.setattr(ReplyCall, "_deliver", watch)
    model.generate(ids(9), max_tokens=3).result()
    assert counts == [{4}, {2}, {4}]


def test_a_conversation_takes_few_entries_and_at_most_half_the_cache(load, alone):
    model, history = load(prefix_cache_mb=room_for(800)), ids(100)
    for turn in range(12):
        history = history + ids(30, turn)
        result = model.generate(history, max_tokens=30).result()
        assert result.token_ids == alone(history, 30)
        history += result.token_ids
    assert result.usage.cached_tokens == 256 and model.stats().prefix_cache_entries == 2
    assert model.prefill(ids(400))


def test_a_full_cache_stays_as_it_is(wrapped):
    model, spy = wrapped(prefix_cache_mb=300)
    spy.unload_model = lambda: pytest.fail("it was unloaded")
    assert [model.prefill(ids(200, seed)) for seed in (0, 1, 0)] == [True, False, True]
    assert model.stats().prefix_cache_entries == 1


def test_a_seeded_request_skips_the_cache(load):
    model = load()
    assert model.prefill(ids(100))
    seeded = model.generate(ids(100) + ids(5), max_tokens=1, temperature=1, seed=1)
    assert seeded.result().usage.cached_tokens == 0


def test_a_prefix_that_the_engine_has_under_another_salt_is_computed_again(wrapped):
    model, spy = wrapped()
    for salt in "abab":
        assert model.prefill(ids(100), cache_salt=salt)
    assert [options["cache_static_prompt"] for _, options in spy.calls] == [True, False, True, True]


def test_a_failed_build_is_not_reported_as_cached(wrapped, alone):
    model, spy = wrapped()
    generate = spy.generate_batch

    def fail_to_build(rows, **options):
        if options["static_prompt"]:
            raise RuntimeError("out of memory")
        return generate(rows, **options)

    spy.generate_batch = fail_to_build
    with pytest.raises(ct2stream.GenerationError, match="out of memory"):
        model.prefill(ids(100, 1))
    for prompt in [ids(100, 1) + ids(5), *(ids(100) + ids(5, i) for i in range(3))]:
        result = model.generate(prompt, max_tokens=5).result()
        assert (result.token_ids, result.usage.cached_tokens) == (alone(prompt, 5), 0)
    assert model.stats().prefix_cache_entries == model.stats().prefix_cache_hits == 0
    del spy.generate_batch
    assert model.prefill(ids(100, 1)) and model.stats().prefix_cache_entries == 1
