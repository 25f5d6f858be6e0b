"""`load_sync`."""

import asyncio
import inspect
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import ct2stream
from ct2stream.model import ChatOptions
from tests.helpers import ids, wait_for

ENDLESS = {"max_tokens": 20_000, "ignore_eos": True}


def test_every_view(load, alone):
    model, expected = load(), alone(ids(9), 20)
    with model.generate(ids(9), max_tokens=20) as stream:
        assert "".join(stream) == stream.result().text
    chunks = model.generate(ids(9), max_tokens=20).chunks()
    assert [i for chunk in chunks for i in chunk.token_ids] == expected
    assert [step.token_id for step in model.generate(ids(9), max_tokens=20).steps()] == expected
    with model.generate_batch([ids(4), ids(9)], max_tokens=20) as batch:
        assert "".join(piece for index, piece in batch if index) == stream.text
        assert dict(batch.completed())[1] == batch.results()[1]
    with pytest.raises(ct2stream.PromptError), model.generate(""):
        pass


def test_threads_batch_together(load, alone):
    model, together = load(threads=1), threading.Barrier(32)

    def ask(seed):
        together.wait()
        return model.generate(ids(9, seed), max_tokens=200).result().token_ids

    with ThreadPoolExecutor(32) as pool:
        replies = list(pool.map(ask, range(32)))
    assert replies == [alone(ids(9, seed), 200) for seed in range(32)]
    assert model.stats().engine_calls < (400 if model.accelerated else 24)


def test_inside_a_running_loop(tiny, alone):
    async def notebook():
        with ct2stream.load_sync(tiny) as model:
            return model.generate(ids(9), max_tokens=5).result().token_ids

    assert asyncio.run(notebook()) == alone(ids(9), 5)


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"thread": 2}, TypeError),
        ({"threads": 0}, ValueError),
        ({"max_queue": -1}, ValueError),
        ({"prefix_cache_mb": float("nan")}, ValueError),
        ({"quantization": "int3"}, ValueError),
        ({"speculate": "yes"}, TypeError),
        ({"revision": "main"}, ValueError),
        ({"device": "cpu", "device_index": [0, 1]}, ValueError),
        ({"device": "abacus"}, ct2stream.ModelLoadError),
        ({"compute_type": "int3"}, ct2stream.ModelLoadError),
    ],
)
def test_bad_load_options_are_named(load, options, kind):
    with pytest.raises(kind, match=list(options)[-1]):
        load(**options)


READS = {
    "for": lambda model: list(model.generate(ids(9), **ENDLESS)),
    "result": lambda model: model.generate(ids(9), **ENDLESS).result(),
    "events": lambda model: list(model.chat("Hi", **ENDLESS).events()),
    "batch": lambda model: list(model.generate_batch([ids(9)] * 300, **ENDLESS)),
    "results": lambda model: model.generate_batch([ids(9)] * 300, **ENDLESS).results(),
}


@pytest.mark.parametrize("how", READS)
def test_ctrl_c_cancels_what_a_notebooks_traceback_would_keep_running(watched, how):
    model, spy = watched(context_length=30_000)
    spy.allow(0)

    def interrupt():
        wait_for(spy.holds)
        frames = sys._current_frames
        wait_for(lambda: frames()[threading.main_thread().ident].f_code.co_name == "block")
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt) as kept:
        READS[how](model)
    assert not model._engine._live and kept.tb


def test_a_repr_says_what_a_thing_is_and_how_it_stands(load, tiny, watched, runner):
    model = load()
    assert repr(model) == f"<SyncModel {str(tiny)!r} on cpu, float32, {runner}>"
    model.close()
    assert repr(model).endswith(", closed>")
    model, spy = watched()
    spy.allow(2)
    stream = model.generate("A secret", max_tokens=5, ignore_eos=True)
    wait_for(spy.holds)
    batch = model.generate_batch(["a", ""], max_tokens=1)
    wait_for(lambda: repr(batch) == "<SyncBatch rows=2, finished=1>")
    assert list(map(repr, [stream, batch[0], batch[1]])) == [
        "<SyncStream running, tokens=2>",
        "<SyncStream waiting, tokens=0>",
        "<SyncStream failed (PromptError), tokens=0>",
    ]
    spy.allow()
    stream.result()
    assert repr(stream) == "<SyncStream finished (length), tokens=5>"


def test_a_type_checker_is_told_of_every_argument_of_chat():
    for method in (ct2stream.Model.chat, ct2stream.SyncModel.chat_batch):
        named = set(inspect.getfullargspec(method).kwonlyargs)
        assert (
            named == ChatOptions.__annotations__.keys() - ct2stream.Options.__annotations__.keys()
        )
