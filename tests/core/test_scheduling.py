"""Turns, priorities, limits and the prefix cache, as both runners promise them."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import ct2stream
from ct2stream.core import runner as runner_module
from tests.helpers import handed_over, ids, room_for, runner_of, wait_for

pytestmark = pytest.mark.usefixtures("runner")
SYSTEM = ids(200)
ENDLESS = {"max_tokens": 20_000, "ignore_eos": True}


def cached(model, prompt, **options):
    return model.generate(prompt, max_tokens=1, **options).result().usage.cached_tokens


def test_a_late_request_does_not_wait_for_a_running_one(load, alone):
    model = load(context_length=30_000)
    with model.generate(ids(9), **ENDLESS) as early:
        next(early)
        assert model.generate(ids(5), max_tokens=9).result().token_ids == alone(ids(5), 9)
    assert early.result().finish_reason == "cancelled"


@pytest.mark.parametrize("how", ["batch", "seeded choices", "bulk"])
def test_one_request_with_many_replies_keeps_no_other_waiting(load, alone, how):
    model, heard = load(context_length=30_000, max_batch_size=4, batch_memory_mb=10**6), []
    model.on_result(heard.append)
    if how == "seeded choices":
        options = {"temperature": 1, "request_id": "greedy guest", **ENDLESS}
        many = [model.generate(ids(9), seed=seed, **options) for seed in range(16)]
    else:
        many = [model.generate_batch([ids(9)] * (16 if how == "batch" else 99), **ENDLESS)]
    wait_for(lambda: model.stats().generated_tokens > 9)
    result = model.generate(ids(5), max_tokens=5).result()
    assert (result.token_ids, heard) == (alone(ids(5), 5), [result]) and many


@pytest.mark.parametrize(("head_start", "order"), [(1000, [4, 3, 2]), (1e-9, [2, 3, 4])])
def test_priority_is_a_head_start_so_nothing_starves(watched, monkeypatch, head_start, order):
    monkeypatch.setattr("ct2stream.core.waiting_queue.SECONDS_PER_PRIORITY", head_start)
    (model, spy), heard = watched(max_batch_size=1), []
    model.on_result(lambda result: heard.append(result.usage.prompt_tokens))
    spy.allow(0)
    streams = [model.generate(ids(9), max_tokens=1, priority=-5)]
    wait_for(lambda: spy.calls)
    streams += [model.generate(ids(n), priority=3 - n, max_tokens=1) for n in (2, 3, 4)]
    wait_for(lambda: handed_over(model) == 4)
    spy.allow()
    assert all(stream.result() for stream in streams) and heard[1:] == order


def test_urgent_work_takes_the_place_of_other_work_and_changes_nothing(watched, alone):
    (model, spy), heard = watched(max_batch_size=1), []
    model.on_result(heard.append)
    spy.before_step = lambda _: model.stats().preemptions or time.sleep(0.05)
    patient = model.generate(ids(9), max_tokens=300, priority=2)
    wait_for(lambda: spy.steps)
    urgent = model.generate(ids(7), max_tokens=9)
    assert urgent.result().token_ids == alone(ids(7), 9)
    assert patient.result().token_ids == alone(ids(9), 300)
    assert heard == [urgent.result(), patient.result()]
    assert (model.stats().prompt_tokens, model.stats().preemptions) == (16, 1)


def test_less_urgent_work_at_the_front_does_not_stop_a_preemption(watched, monkeypatch):
    (model, spy), heard = watched(context_length=30_000, max_batch_size=1), []
    model.on_result(heard.append)
    spy.before_step = lambda _: model.stats().preemptions or time.sleep(0.005)
    with model.generate(ids(9), priority=5, **ENDLESS) as running:
        next(running)
        monkeypatch.setattr("ct2stream.core.waiting_queue.SECONDS_PER_PRIORITY", 1e-9)
        with model.generate(ids(5), priority=5, **ENDLESS):
            wait_for(lambda: handed_over(model) == 2)
            assert [model.generate(ids(7), max_tokens=2).result()] == heard
            assert model.stats().preemptions == 1


def test_a_short_request_starts_while_long_ones_want_all_the_memory(load, alone):
    model = load(context_length=30_000, batch_memory_mb=0.01)
    long = [model.generate(ids(900, i), **ENDLESS) for i in range(2)]
    next(long[0])
    assert model.generate(ids(12), max_tokens=9).result().token_ids == alone(ids(12), 9)
    assert model.stats().waiting == 1


def test_short_chats_with_a_large_max_tokens_run_together(load):
    model = load(context_length=30_000, batch_memory_mb=room_for(20_000))
    streams = [model.generate(ids(9, i), top_k=i + 2, temperature=1, **ENDLESS) for i in range(4)]
    wait_for(lambda: model.stats().running == 4)
    assert all(next(stream) for stream in streams)


def test_a_huge_batch_is_not_refused_and_crowds_no_one_out(watched, alone):
    (model, spy), heard = watched(max_queue=4, max_batch_size=4), []
    model.on_result(heard.append)
    spy.allow(0)
    batch = model.generate_batch(([5, 3 + i] for i in range(900)), max_tokens=1)
    wait_for(lambda: spy.calls)
    other = model.generate(ids(9), max_tokens=1)
    with other:
        time.sleep(0.05)
        assert model.stats().waiting == 900 - 4 + 1 and handed_over(model) <= 4 + 2 * 16 + 1
        spy.allow()
        assert heard.index(other.result()) < 12
    results = batch.results()
    assert len(results) == 900 and results[-1].token_ids == alone([5, 3 + 899], 1)


def test_freed_memory_is_returned_once_idle(load, monkeypatch):
    seen, trim = [], runner_module.return_freed_memory
    monkeypatch.setattr(runner_module, "TIDY_SECONDS", 0.05)
    model = load()
    model.generate(ids(9), max_tokens=9).result()
    monkeypatch.setattr(runner_module, "return_freed_memory", lambda: seen.append(trim()))
    model.generate(ids(9), max_tokens=9).result()
    assert wait_for(lambda: seen)


def test_a_shared_prefix_is_found_and_changes_nothing(load, alone):
    model, found = load(), []
    for question in range(4):
        prompt = SYSTEM + ids(7, question)
        result = model.generate(prompt, max_tokens=9).result()
        assert result.token_ids == alone(prompt, 9)
        found.append(result.usage.cached_tokens)
    assert found == [0, 192 * model.accelerated, 192, 192]
    stats = model.stats()
    assert (stats.prefix_cache_hits, stats.cached_tokens) == (found.count(192), sum(found))


def test_a_system_prompt_is_cached_to_its_end(load):
    model, system = load(), [{"role": "system", "content": "You know the types of objects. " * 9}]
    for question in "abc":
        result = model.chat([*system, {"role": "user", "content": question}], max_tokens=1).result()
    length = model.count_tokens(system, template_args={"add_generation_prompt": False})
    assert length % 64 > 2 and length <= result.usage.cached_tokens <= length + 1


@pytest.mark.parametrize("place", [40, 64, 100])
def test_cached_tokens_tell_nothing_of_a_guess_that_is_partly_right(load, place):
    secret = [*ids(place), 501, 502, 503, 504, *ids(9)]

    def seen_after(guess):
        """All that a client can see, and the work that is saved."""
        with load() as model:
            assert [cached(model, secret) for _ in range(3)][-1] >= place // 64 * 64
            counts = [cached(model, ids(place) + guess + ids(5)) for _ in range(3)]
            return counts, model.stats().cached_tokens, model.stats().engine_calls

    wrong = seen_after([7, 7, 7, 7])
    assert seen_after([501, 7, 7, 7]) == seen_after([501, 502, 503, 504]) == wrong


def test_different_salts_share_nothing(load):
    model, prompt = load(), SYSTEM + ids(9)
    for salt in ("mine", None, "None", "", "\ud83d"):
        assert cached(model, prompt, cache_salt=salt) == 0
        assert model.prefill(SYSTEM, cache_salt=salt)
        assert cached(model, SYSTEM + ids(5), cache_salt=salt) == 200
    with pytest.raises(TypeError, match="cache_salt"):
        model.prefill(SYSTEM, cache_salt=5)


@pytest.mark.parametrize("more", [0, 1, 2])
def test_a_prompt_that_barely_extends_a_prefix(load, alone, more):
    model = load()
    assert model.prefill(SYSTEM)
    prompts = [SYSTEM + ids(more), SYSTEM + ids(5)]
    results = model.generate_batch(prompts, max_tokens=9).results()
    assert [result.token_ids for result in results] == [alone(prompt, 9) for prompt in prompts]


def test_prefill_leaves_only_the_new_message(load):
    model, plain = load(), load(prefix_cache_mb=0)
    history = [{"role": "system", "content": "You know the types of objects."}]
    for turn in range(3):
        assert model.prefill(history) and not plain.prefill(history)
        before = model.count_tokens(history, template_args={"add_generation_prompt": False})
        history.append({"role": "user", "content": f"Question {turn}?"})
        result, expected = (m.chat(history, max_tokens=9).result() for m in (model, plain))
        assert result.text == expected.text
        assert result.usage.cached_tokens >= before and expected.usage.cached_tokens == 0
        history.append({"role": "assistant", "content": result.text})
    with pytest.raises(ct2stream.ContextLengthError):
        model.prefill(ids(2000))


def test_a_request_comes_before_a_prefill(watched, monkeypatch):
    monkeypatch.setattr("ct2stream.core.waiting_queue.SECONDS_PER_PRIORITY", 10_000)
    model, spy = watched(max_batch_size=1)
    sizes = []
    model.on_result(lambda _: sizes.append(model.stats().prefix_cache_mb))
    spy.allow(0)
    first = model.generate(ids(9), max_tokens=1)
    wait_for(lambda: spy.calls)
    with ThreadPoolExecutor(1) as pool:
        fitted = pool.submit(model.prefill, SYSTEM)
        wait_for(lambda: handed_over(model) == 2)
        second = model.generate(ids(5), max_tokens=1)
        wait_for(lambda: handed_over(model) == 3)
        spy.allow()
        assert first.result() and second.result() and fitted.result()
    assert max(sizes) < room_for(200)


def test_sampling_options_are_applied(load, alone):
    model, greedy = load(), alone(ids(9), 60)

    def reply(**options):
        return model.generate(ids(9), max_tokens=60, min_tokens=60, **options).result().token_ids

    assert reply(temperature=1) != greedy
    assert reply(temperature=1, top_k=1) == reply(temperature=1, top_p=1e-6) == greedy
    for penalty in [*({"no_repeat_ngram_size": n} for n in (1, 2, 3)), {"repetition_penalty": 1.5}]:
        assert reply(**penalty) == alone(ids(9), 60, min_length=60, **penalty)
    assert len(set(reply(no_repeat_ngram_size=1))) == 60 > len(set(greedy))


@pytest.mark.parametrize("seed", range(3))
def test_mixed_arrivals_each_equal_their_output_alone(load, alone, tokenizer, seed):
    model = load(prefix_cache_mb=room_for(512), max_batch_size=8, batch_memory_mb=8, speculate=True)
    draw, checks, others = random.Random(seed), [], []
    for index in range(120):
        prompt = draw.choice([[], [], ids(60, 1), ids(90, 2), ids(150, 3)])
        prompt = prompt + ids(draw.choice([1, 1, 2, 9, 10, 40]), index)
        count = draw.choice([1, 8, 40])
        penalty = draw.choice([{}, {}, {}, {"repetition_penalty": 1.5}])
        expected = alone(prompt, count, **penalty)
        guess = draw.choice([None, tokenizer.decode(expected)])
        options = {"max_tokens": count, "priority": draw.randint(-1, 1), "prediction": guess}
        checks.append((model.generate(prompt, **options, **penalty), expected))
        match draw.randrange(10):
            case 0:
                others.append(model.generate(prompt, temperature=1, seed=draw.choice([None, 1])))
            case 1:
                model.generate(prompt).cancel()
            case 2:
                model.prefill(prompt)
            case 3:
                checks.append(
                    (model.generate_batch([prompt] * 40, **options, **penalty)[39], expected)
                )
            case 4:
                time.sleep(0.02)
    for stream, expected in checks:
        assert stream.result().token_ids == expected
    assert all(stream.result().token_ids for stream in others)
    assert model.stats().prefix_cache_hits
    wait_for(lambda: model.stats().running == model.stats().waiting == 0)


def test_small_batches_with_one_request_id_never_add_up_to_bulk(load, monkeypatch):
    model, bulk = load(max_batch_size=2), []
    runner, add = runner_of(model), runner_of(model).add
    monkeypatch.setattr(runner, "add", lambda new: (bulk.extend(s.bulk for s in new), add(new)))
    kept = []
    for size in (3, 3, 3, 3, 9):
        kept.append(model.generate_batch([ids(5)] * size, max_tokens=2, request_id="a"))
        kept[-1].results()
        wait_for(lambda: not model._engine._live)
    assert bulk == [False] * 12 + [True] * 9
