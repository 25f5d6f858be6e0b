"""A seed repeats its reply, and holds up nobody else."""

import threading
import time

import ctranslate2
import pytest

import ct2stream
from ct2stream.backend import seeding
from ct2stream.batched.call import ReplyCall
from tests.helpers import PATIENCE, ids, wait_for

SAMPLED = {"temperature": 1, "max_tokens": 20, "min_tokens": 20}


def reply(model, prompt=9, **options):
    return model.generate(ids(prompt), **SAMPLED | options).result().token_ids


def test_a_seed_repeats_under_load_and_leaves_others_independent(load, tiny, tokenizer, runner):
    model = load()
    with ct2stream.wrap_sync(ctranslate2.Generator(str(tiny), inter_threads=3), tokenizer) as other:
        expected = reply(model, seed=5)
        assert reply(model, seed=6) != expected
        seeded, free = [], []
        for _ in range(6):
            free += [m.generate(ids(9), **SAMPLED) for m in (model, other, model)]
            seeded += [m.generate(ids(9), seed=5, **SAMPLED) for m in (model, other)]
            time.sleep(0.003)
        replies = [stream.result().token_ids for stream in seeded]
        assert replies == [expected, reply(other, seed=5)] * 6
        assert len({tuple(stream.result().token_ids) for stream in free}) == len(free)


def test_a_restart_repeats_no_draw(load, monkeypatch):
    """So hot that only the draw decides a token."""
    monkeypatch.setenv("CT2STREAM_NATIVE", "0")
    model, options = load(), {"seed": 1, "temperature": 1000, "top_k": 0}
    whole, take = reply(model, **options), ReplyCall._deliver
    monkeypatch.setattr(ReplyCall, "_deliver", lambda *arguments: take(*arguments) and False)
    assert reply(model, **options) == whole and len(set(whole)) > 15
    assert model.stats().engine_calls == 1 + 20


@pytest.mark.parametrize("stuck", [None, 1], ids=["unseeded", "seeded"])
def test_a_stuck_reply_does_not_stall_the_other_kind(load, monkeypatch, stuck):
    monkeypatch.setenv("CT2STREAM_NATIVE", "0")
    model, take, release = load(), ReplyCall._deliver, threading.Event()
    seed = None if stuck else 2
    expected = reply(model, seed=seed)
    monkeypatch.setattr(seeding, "PATIENCE", 0.05)
    monkeypatch.setattr(
        ReplyCall,
        "_deliver",
        lambda c, r, *s: (r.length == 5 and release.wait(PATIENCE), take(c, r, *s))[1],
    )
    blocker = model.generate(ids(5), seed=stuck, **SAMPLED)
    wait_for(lambda: model.stats().running)
    try:
        assert (reply(model, seed=seed) == expected) == (seed is not None)
    finally:
        release.set()
    assert len(blocker.result().token_ids) == 20


def test_no_reply_is_written_under_the_seed_of_a_long_prefill(wrapped, load, monkeypatch):
    monkeypatch.setenv("CT2STREAM_NATIVE", "0")
    monkeypatch.setattr(seeding, "PATIENCE", 0)
    (other, spy), models, release = wrapped(), [load() for _ in range(3)], threading.Event()
    generate = spy.generate_batch
    spy.generate_batch = lambda *rows, **options: (
        release.wait(PATIENCE) and generate(*rows, **options)
    )
    seeded = other.generate(ids(9), seed=1, **SAMPLED)
    wait_for(lambda: seeding._line)
    free = [model.generate(ids(9), **SAMPLED) for model in models]
    try:
        wait_for(lambda: len(seeding._line) == 4)
        time.sleep(0.1)
    finally:
        release.set()
    assert len({tuple(stream.result().token_ids) for stream in (seeded, *free)}) == 4


@pytest.mark.parametrize("seeds", [(1, 2), (1, None)])
def test_calls_take_turns_at_the_seed(load, monkeypatch, seeds):
    monkeypatch.setenv("CT2STREAM_NATIVE", "0")
    monkeypatch.setattr(seeding, "PATIENCE", PATIENCE * 9)
    model, options = load(), SAMPLED | {"max_tokens": 200, "min_tokens": 200}
    streams = [model.generate(ids(9), seed=seed, **options) for seed in seeds]
    wait_for(lambda: model.stats().generated_tokens == 400)
    assert streams[0].result().token_ids == reply(model, seed=1, **options)


def test_seeded_replies_are_written_side_by_side(load, runner):
    model = load(context_length=100_000, batch_memory_mb=10**6)
    with model.generate(ids(5), temperature=1, seed=1, min_tokens=90_000) as long:
        next(long)
        assert len(reply(model, seed=2)) == 20 and model.stats().running == 1


def test_two_models_over_one_worker_do_not_wait_for_each_other_s_seed(tiny, tokenizer):
    engine = ctranslate2.Generator(str(tiny), inter_threads=1)
    with (
        ct2stream.wrap_sync(engine, tokenizer) as one,
        ct2stream.wrap_sync(engine, tokenizer) as two,
    ):
        streams = [m.generate(ids(9), seed=1, **SAMPLED) for m in (one, two) * 5]
        assert len({tuple(stream.result().token_ids) for stream in streams}) == 1


def test_closing_does_not_wait_for_another_models_seed(wrapped, tiny, monkeypatch):
    monkeypatch.setenv("CT2STREAM_NATIVE", "0")
    other, spy = wrapped()
    spy.allow(0)
    sampling = other.generate(ids(9), seed=1, **SAMPLED)
    wait_for(lambda: spy.calls)
    with ct2stream.load_sync(tiny) as model:
        seeded = model.generate(ids(9), seed=1, **SAMPLED)
        wait_for(lambda: len(seeding._line) == 2)
    with pytest.raises(ct2stream.ClosedError):
        seeded.result()
    sampling.cancel()
