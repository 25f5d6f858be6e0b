"""The continuous runner's steps and pages, on the real engine."""

import json
import random
import re
import sys
import threading

import ctranslate2
import numpy as np
import pytest

import ct2stream
from ct2stream.backend.stepper import Stepper
from ct2stream.continuous import pages, runner
from ct2stream.continuous.scheduler import BUDGET
from ct2stream.core.bounds import SHORT
from ct2stream.native import step
from tests.helpers import handed_over, ids, room_for, run, runner_of, wait_for
from tests.native.support import VARIANTS, needs_accelerator
from tests.tiny import write_tiny

pytestmark = needs_accelerator
ENDLESS = {"max_tokens": 20_000, "ignore_eos": True}
SYSTEM = {"role": "system", "content": "You know the types of objects, and their methods. " * 6}
# Like Qwen3's, it spells a reply otherwise once another turn follows it.
REWRITING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}So: {% endif %}{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\nSo: {% endif %}"
)


def settle(model):
    wait_for(lambda: not runner_of(model).scheduler.running and not runner_of(model).waiting)


def cached(model, prompt):
    return model.generate(prompt, max_tokens=1).result().usage.cached_tokens


@pytest.fixture
def steps(monkeypatch):
    """The spans of each step, once its model has loaded."""
    seen, real = [], Stepper.run

    def watch(stepper, spans, *rest):
        if threading.current_thread().name == "ct2stream-runner":
            seen.append(spans)
        real(stepper, spans, *rest)

    monkeypatch.setattr(Stepper, "run", watch)
    return seen


def sizes(steps):
    return [[len(span.ids) for span in spans] for spans in steps]


def hold(model, spy, prompt, **options):
    """A request whose first step does not end until the Spy allows it."""
    spy.allow(0)
    stream = model.generate(prompt, **options)
    wait_for(lambda: spy.calls)
    return stream


def test_a_newcomer_joins_at_the_next_step_whatever_its_options(stepped, steps):
    model, spy = stepped()
    first = hold(model, spy, ids(9), max_tokens=3)
    options = [{"temperature": 1, "seed": 1}, {"regex": "[a-z ]+"}, {"repetition_penalty": 2}]
    others = [model.generate(ids(20, i), max_tokens=2, **each) for i, each in enumerate(options)]
    wait_for(lambda: handed_over(model) == 4)
    spy.allow()
    assert all(stream.result().finish_reason == "length" for stream in (first, *others))
    assert sizes(steps) == [[9], [1, 20, 20, 20], [1, 1, 1, 1]]


def test_each_of_many_rows_gets_its_own_results(load, alone):
    batch = load(max_batch_size=50).generate_batch([ids(2, i) for i in range(50)], max_tokens=20)
    for index in range(50):
        assert [step.token_id for step in batch[index].steps()] == alone(ids(2, index), 20)


def test_replies_come_first_and_prompts_take_turns_at_the_rest(stepped, steps):
    model, spy = stepped()
    reply = hold(model, spy, ids(9), max_tokens=99)
    long, short = model.generate(ids(900), max_tokens=1), model.generate(ids(30), max_tokens=1)
    wait_for(lambda: handed_over(model) == 3)
    spy.allow()
    assert short.result().timings.finished < long.result().timings.finished and reply.result()
    assert sizes(steps)[1:3] == [[1, BUDGET - 31, 30], [1, BUDGET - 1]]


def test_the_prompts_of_a_batch_have_one_turn_between_them(stepped, steps):
    model, spy = stepped()
    reply = hold(model, spy, ids(9), max_tokens=99)
    batch = model.generate_batch([ids(500, i) for i in range(9)], max_tokens=1)
    wait_for(lambda: handed_over(model) == 10)
    other = model.generate(ids(30), max_tokens=1)
    wait_for(lambda: handed_over(model) == 11)
    spy.allow()
    assert other.result() and batch.results() and reply.result()
    assert 30 in sizes(steps)[1]


def test_two_requests_with_many_choices_come_to_share_the_places_equally(load, steps):
    model = load(context_length=30_000, max_batch_size=8)
    first = model.generate_batch([ids(900)] * 16, **ENDLESS)
    wait_for(lambda: model.stats().running == 8)
    second = model.generate_batch([ids(9)] * 16, **ENDLESS)
    wait_for(lambda: sum(span.start < 900 for span in steps[-1]) == 4)
    assert model.stats().preemptions == 4 and first and second


def test_nothing_is_preempted_for_a_request_that_would_not_fit_even_so(load):
    model = load(context_length=30_000, batch_memory_mb=room_for(20_000))
    batch = model.generate_batch([ids(300, i) for i in range(4)], max_tokens=600)
    wait_for(lambda: model.stats().running == 4)
    with model.generate(ids(19_900)):
        assert batch.results() and not model.stats().preemptions


def test_tokens_that_grammars_force_keep_to_the_budget(load, steps):
    regex = "[ab] and then a long text that leaves the model no choice at all, until here: [ab]"
    assert load().generate_batch([ids(2)] * 30, regex=regex).results()
    assert max(map(sum, sizes(steps))) <= 256


def test_a_reply_with_forced_tokens_is_in_every_step_while_prompts_are_read(stepped, steps):
    model, spy = stepped()
    regex = "[ab] and then a long text that leaves the model no choice at all, until here: [ab]"
    reply = hold(model, spy, ids(2), regex=regex, priority=1)
    batch = model.generate_batch([ids(900, i) for i in range(4)], max_tokens=1)
    wait_for(lambda: handed_over(model) == 5)
    spy.allow()
    assert re.fullmatch(regex, reply.result().text) and batch.results()
    assert [step[0] for step in sizes(steps)[1:3]] == [8, 8]


@pytest.mark.parametrize("waiter", ["prefill", "priority", "bulk"])
def test_less_urgent_work_that_has_waited_blocks_no_newcomer(load, monkeypatch, waiter):
    monkeypatch.setattr("ct2stream.core.waiting_queue.SECONDS_PER_PRIORITY", 1e-6)
    model = load(context_length=30_000, max_batch_size=4)
    batch = model.generate_batch([ids(9, i) for i in range(4)], **ENDLESS)
    wait_for(lambda: model.stats().running == 4)
    if waiter == "prefill":
        assert model.prefill(ids(100))
    else:
        rows, priority = (17, 0) if waiter == "bulk" else (1, 1)
        later = model.generate_batch([ids(5)] * rows, max_tokens=2, priority=priority)
        assert next(later[0].steps())
    assert model.generate(ids(7), max_tokens=5).result().finish_reason == "length"
    batch.cancel()
    assert {result.finish_reason for result in batch.results()} == {"cancelled"}


def test_short_prompts_overtake_a_long_one_only_one_at_a_time(load):
    model = load(context_length=30_000, batch_memory_mb=room_for(25_000))
    first = model.generate(ids(300), **ENDLESS)
    wait_for(lambda: model.stats().running == 1)
    long = model.generate(ids(24_900), max_tokens=1)
    wait_for(lambda: handed_over(model) == 2)
    chats = [model.generate(ids(200, i), **ENDLESS) for i in range(2)]
    wait_for(lambda: handed_over(model) == 4)
    grown = model.stats().generated_tokens + 2 * SHORT
    wait_for(lambda: model.stats().generated_tokens > grown)
    assert model.stats().running == 2
    first.cancel()
    chats[0].cancel()
    assert long.result().finish_reason == "length"


def test_short_prompts_that_outgrow_the_memory_do_not_starve_a_long_one(stepped):
    (model, spy), heard = stepped(batch_memory_mb=room_for(1024)), []
    model.on_result(lambda result: heard.append(result.usage.prompt_tokens))
    first = hold(model, spy, ids(300), max_tokens=600, ignore_eos=True)
    long = model.generate(ids(900), max_tokens=1)
    wait_for(lambda: handed_over(model) == 2)
    chats = [model.generate(ids(100, i), max_tokens=600, ignore_eos=True) for i in range(5)]
    wait_for(lambda: handed_over(model) == 7)
    spy.allow()
    assert all(stream.result().finish_reason == "length" for stream in (first, long, *chats))
    assert model.stats().preemptions and heard.index(900) <= 2


def test_bulk_rows_that_run_one_by_one_share_a_prefix_in_a_full_cache(load):
    model = load(prefix_cache_mb=room_for(128), max_batch_size=1)
    prompts = [ids(128) + ids(70, i + 1) for i in range(6)]
    results = model.generate_batch(prompts, max_tokens=2).results()
    assert [result.usage.cached_tokens for result in results] == [0, *[128] * 5]


def test_what_a_bulk_batch_s_windows_leave_behind_evicts_no_conversation(load, tmp_path):
    source = write_tiny(tmp_path, **VARIANTS["window"])
    model = load(source, quantization="float32", prefix_cache_mb=room_for(1280), max_batch_size=2)
    assert model.prefill(ids(200))
    assert model.generate_batch([ids(300, i + 1) for i in range(20)], max_tokens=2).results()
    assert cached(model, ids(200) + ids(5)) == 200


def test_a_bulk_batch_evicts_no_conversation_and_keeps_what_it_shares(load):
    model = load(prefix_cache_mb=room_for(640), max_batch_size=2)
    assert model.prefill(ids(200))
    results = model.generate_batch(
        [ids(128) + ids(9, i) for i in range(60)], max_tokens=2
    ).results()
    assert sum(result.usage.cached_tokens == 128 for result in results) == 59
    assert cached(model, ids(200) + ids(5)) == 200


def test_choices_read_their_prompt_once_and_share_its_pages(load, steps):
    model = load()
    results = model.generate_batch([ids(200)] * 8, max_tokens=5, temperature=1).results()
    assert sorted(result.usage.cached_tokens for result in results) == [0, *[199] * 7]
    spans = max(steps, key=len)
    assert len(spans) == 8 and len({tuple(span.pages[:3]) for span in spans}) == 1
    assert len({span.pages[3] for span in spans}) == 8


def test_a_match_ends_with_a_page_or_with_an_earlier_request(load, alone):
    model, prompt = load(), ids(100)
    reply = model.generate(prompt, max_tokens=50).result().token_ids
    for later, count in [
        (prompt, 99),  # a regeneration
        (prompt[:90] + ids(9), 64),  # an edit
        (prompt + reply[:20] + ids(9), 108),  # a part of the reply: the regeneration ended there
        (prompt + reply[:40] + ids(9), 128),
        (prompt + reply + ids(9), 149),
        (prompt[:63] + ids(50), 0),
    ]:
        result = model.generate(later, max_tokens=9).result()
        assert (result.token_ids, result.usage.cached_tokens) == (alone(later, 9), count)


def test_each_turn_finds_the_whole_reply_and_copies_no_page(load, alone):
    model, history = load(), ids(40)
    for turn in range(20):
        result = model.generate(history + ids(5, turn), max_tokens=20).result()
        assert result.usage.cached_tokens == (len(history) - 1) * bool(turn)
        assert result.token_ids == alone(history + ids(5, turn), 20)
        history += ids(5, turn) + result.token_ids
    settle(model)
    assert model.stats().prefix_cache_entries == pages.pages_for(len(history))


@pytest.mark.parametrize("template", [None, REWRITING], ids=["plain", "rewriting"])
def test_a_conversation_is_cached_with_no_call_to_prefill(load, template):
    model, plain = load(chat_template=template), load(chat_template=template, prefix_cache_mb=0)
    history, before = [SYSTEM], 0
    for turn in range(4):
        history.append({"role": "user", "content": f"Question {turn}?"})
        result, expected = (m.chat(history, max_tokens=40).result() for m in (model, plain))
        assert result.text == expected.text and not expected.usage.cached_tokens
        assert result.usage.cached_tokens >= before - 10
        history.append(result.message)
        before = result.usage.prompt_tokens


def test_the_least_recently_used_pages_are_evicted(load):
    model = load(prefix_cache_mb=room_for(384))
    assert all(model.prefill(ids(128, i)) for i in (0, 1, 2, 0, 3))
    assert not model.prefill(ids(385))
    settle(model)
    assert model.stats().prefix_cache_mb == room_for(384)
    assert [cached(model, ids(128, i)) for i in (3, 0, 2, 1)] == [127, 127, 127, 0]


def test_a_cancel_lands_at_the_next_step_and_whole_pages_are_kept(stepped, steps):
    model, spy = stepped()
    hold(model, spy, ids(1001)).cancel()
    spy.allow()
    settle(model)
    assert sizes(steps) == [[256]] and cached(model, ids(1001)) == 256


def test_replies_that_outgrow_the_memory_take_turns_and_change_nothing(load, alone, steps):
    model = load(batch_memory_mb=room_for(1000), prefix_cache_mb=0)
    results = model.generate_batch([ids(9, i) for i in range(6)], max_tokens=400).results()
    assert [result.token_ids for result in results] == [alone(ids(9, i), 400) for i in range(6)]
    computed = sum(map(sum, sizes(steps)))
    assert model.stats().recomputed_tokens == computed - 6 * (9 + 399) > 0
    assert max(sum(len(span.pages) for span in spans) for spans in steps) * 64 <= 1000 + SHORT


def test_a_sliding_window_frees_the_pages_behind_it(load, tmp_path, steps):
    source = write_tiny(tmp_path, **VARIANTS["window"])
    model = load(source, quantization="float32", prefix_cache_mb=0)
    model.generate(ids(9), max_tokens=700, ignore_eos=True).result()
    assert max(sum(map(bool, spans[0].pages)) for spans in steps) == 2
    settle(model)
    assert runner_of(model).pool.held_bytes == runner_of(model).pool.idle_bytes == 0


def test_a_request_that_is_refused_memory_gets_an_error_and_no_other_does(
    stepped, alone, monkeypatch
):
    model, spy = stepped()
    first = hold(model, spy, ids(9), max_tokens=40)
    monkeypatch.setattr(pages.Page, "__init__", lambda *_: np.zeros(2**60, np.uint8))
    refused = model.generate(ids(5))
    wait_for(lambda: handed_over(model) == 2)
    spy.allow()
    with pytest.raises(ct2stream.GenerationError, match="allocate"):
        refused.result()
    assert first.result().token_ids == alone(ids(9), 40)


def test_an_exception_in_the_accelerator_s_callback_is_not_lost(load, alone, monkeypatch):
    model = load()
    with monkeypatch.context() as patch:
        patch.setattr(runner._Step, "choose", lambda *_: 1 / 0)
        with pytest.raises(ct2stream.GenerationError, match="division by zero"):
            model.generate(ids(9)).result()
    assert model.generate(ids(9), max_tokens=9).result().token_ids == alone(ids(9), 9)


def test_a_callback_that_could_not_be_entered_fails_its_step(load, monkeypatch):
    model, real = load(), step._Choose
    monkeypatch.setattr(step, "_Choose", lambda _: real(lambda *_: None))
    with pytest.raises(ct2stream.GenerationError, match="no memory was left"):
        model.generate(ids(9)).result()


def test_models_take_turns_by_the_step(load):
    models = [load(context_length=30_000) for _ in range(2)]
    streams = [model.generate(ids(9), **ENDLESS) for model in models]
    wait_for(lambda: all(model.stats().generated_tokens > 20 for model in models))
    assert [model.stats().running for model in models] == [1] * len(streams)


def calls_in_a_step(model):
    """The Python calls that the runner's thread makes for each token of a reply."""
    counts, own = [], runner_of(model)
    own._post(lambda: sys.setprofile(lambda *_: counts.append(own.totals.counts["engine_calls"])))
    first = wait_for(lambda: counts)[0]
    wait_for(lambda: counts[-1] > first + 30)
    own._post(lambda: sys.setprofile(None))
    return np.median(np.bincount(np.array(counts.copy()) - first))


def test_a_step_costs_the_same_with_ten_times_the_waiting_and_the_cached(load):
    costs = []
    for count in (20, 200):
        with load(context_length=30_000, max_batch_size=2) as model:
            model.generate_batch([ids(70, i) for i in range(count)], max_tokens=1).results()
            streams = [model.generate(ids(300, i), **ENDLESS) for i in range(count)]
            wait_for(lambda count=count: handed_over(model) == count and model.stats().running == 2)
            costs.append(calls_in_a_step(model))
            assert model.stats().prefix_cache_entries >= len(streams)
    assert costs[1] < 1.1 * costs[0]


@pytest.mark.parametrize("variant", VARIANTS)
def test_seeded_churn_over_two_models_equals_fresh_calls(load, tmp_path, variant):
    draw, models, engines, checks = random.Random(variant), [], [], []
    for seed in range(2):  # the same token ids, and other weights
        source = write_tiny(tmp_path / str(seed), seed=seed, **VARIANTS[variant])
        folder = ct2stream.convert_model(source, quantization="float32", progress=False)
        models.append(load(folder, prefix_cache_mb=room_for(1500), batch_memory_mb=room_for(4000)))
        engines.append(ctranslate2.Generator(str(folder), intra_threads=1))
    histories = [ids(40), ids(300)]
    for index in range(120):
        which, earlier = draw.randrange(2), draw.choice(histories[-6:])
        prompt = earlier[: draw.choice([600, 600, draw.randint(1, len(earlier))])]
        prompt = prompt + ids(draw.choice([0, 1, 2, 30, 280]), index)
        options = {"max_tokens": draw.choice([1, 9, 70]), "priority": draw.randint(-1, 1)}
        options |= draw.choice([{}, {}, {"frequency_penalty": 1}])
        stream = models[which].generate(prompt, logprobs=True, ignore_eos=True, **options)
        checks.append((which, prompt, stream))
        match draw.randrange(6):
            case 0:
                next(stream, None)
                stream.cancel()
            case 1:
                models[which].prefill(prompt)
            case 2 | 3:
                histories.append(prompt + stream.result().token_ids)
        assert models[which].stats().prefix_cache_mb <= room_for(1500)
    tokens = json.loads((folder / "vocabulary.json").read_text())
    for which, prompt, stream in checks:
        if (result := stream.result()).token_ids:
            (fresh,) = engines[which].score_batch([[tokens[i] for i in prompt + result.token_ids]])
            np.testing.assert_allclose(result.logprobs, fresh.log_probs[len(prompt) - 1 :], 0, 3e-4)
    for model in models:
        settle(model)
        assert model.stats().prefix_cache_hits > 10 and not runner_of(model).pool.held_bytes


MEMORY = """
import ctypes, gc, random, sys, ct2stream
class Info(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in "a b c d mapped e f used g h".split()]
info = ctypes.CDLL(None).mallinfo2
info.restype = Info
for turn in range(3):
    draw = random.Random(turn)
    with ct2stream.load_sync(sys.argv[1], prefix_cache_mb=8) as model:
        for _ in range(20):
            prompts = [[draw.randrange(3, 999)] * draw.choice([40, 900]) for _ in range(4)]
            streams = [model.generate(p, max_tokens=9, frequency_penalty=2) for p in prompts * 2]
            next(streams[0], None), streams[1].cancel(), [stream.result() for stream in streams]
        held = model.stats().prefix_cache_mb
    del model, streams
    gc.collect()
    print(held, (info().used + info().mapped) / 2**20)
"""


def test_native_memory_is_all_returned(tiny):
    plain = {"CT2_CPU_ALLOCATOR_CACHE_MB": 0, "LD_PRELOAD": ""}
    done = run(sys.executable, "-c", MEMORY, tiny, env=plain)
    assert (done.returncode, done.stderr) == (0, "")
    held, used = np.array(done.stdout.split(), float).reshape(3, 2).T
    assert held.min() > 7 and used[2] - used[1] < 0.5
