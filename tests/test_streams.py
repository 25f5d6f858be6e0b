"""The promises of a stream and a batch, on both runners, and on asyncio and on trio."""

import gc
import math
import pickle
import threading
import time

import anyio
import ctranslate2
import pytest

import ct2stream
from ct2stream.backend.stepper import Stepper
from ct2stream.text.encoder import TextEncoder
from tests.helpers import handed_over, ids, until, wait_for

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("runner")]


@pytest.mark.parametrize("boundary", ["word", "sentence", "token"])
async def test_pieces_join_to_the_exact_text(model, alone, boundary):
    stream = model.generate(ids(9), max_tokens=200, boundary=boundary)
    pieces = []
    async for piece in stream:
        pieces.append(piece)
        assert piece and stream.text == "".join(pieces)
    result = await stream.result()
    assert result.token_ids == alone(ids(9), 200)
    data = b"".join(map(model.token_bytes, result.token_ids))
    assert "".join(pieces) == result.text == data.decode(errors="replace")
    assert (result.finish_reason, result.stop_string, result.logprobs) == ("length", None, None)
    assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (9, 200)
    assert 0 <= result.timings.started <= result.timings.first_token <= result.timings.finished


async def test_a_late_reader_gets_the_same_pieces(model):
    early, late = model.generate(ids(9), max_tokens=50), model.generate(ids(9), max_tokens=50)
    pieces = [piece async for piece in early]
    await late.result()
    assert [piece async for piece in late] == pieces


async def test_chunks_and_steps(model):
    stream = model.generate(ids(9), max_tokens=30, logprobs=True)
    chunks = [chunk async for chunk in stream.chunks()]
    result = await stream.result()
    assert "".join(chunk.text for chunk in chunks) == result.text
    assert [i for chunk in chunks for i in chunk.token_ids] == result.token_ids
    assert [p for chunk in chunks for p in chunk.logprobs] == result.logprobs
    steps = [step async for step in model.generate(ids(9), max_tokens=30, logprobs=True).steps()]
    assert all(isinstance(step, ctranslate2.GenerationStepResult) for step in steps)
    assert [step.token_id for step in steps] == result.token_ids
    assert [step.log_prob for step in steps] == pytest.approx(result.logprobs, abs=1e-4)


async def test_unrelated_tasks_share_a_call_with_their_own_limits(spied, alone, tokenizer):
    model, spy = spied()
    spy.allow(0)
    blocker = model.generate(ids(5), max_tokens=1)
    await until(lambda: spy.calls)
    stop = tokenizer.decode(alone(ids(8, 2), 40))[30:33]
    options = [{"max_tokens": 5}, {"max_tokens": 40, "boundary": "token"}, {"stop": stop}]
    results = {}

    async def ask(index):
        results[index] = await model.generate(ids(8, index), **options[index]).result()

    async with anyio.create_task_group() as tasks:
        for index in range(3):
            tasks.start_soon(ask, index)
        await until(lambda: handed_over(model) == 4)
        spy.allow()
    await blocker.result()
    assert [len(rows) for rows, _ in spy.calls[:2]] == [1, 3]
    assert results[0].token_ids == alone(ids(8, 0), 5)
    assert results[1].token_ids == alone(ids(8, 1), 40)
    assert results[2].text == tokenizer.decode(alone(ids(8, 2), 40)).partition(stop)[0]
    assert (results[2].finish_reason, results[2].stop_string) == ("stop", stop)
    assert spy.steps == 1 + sum(len(result.token_ids) for result in results.values())


async def test_stop_tokens_and_the_minimum(model, alone):
    expected = alone(ids(9), 6)
    options = {"stop_token_ids": [expected[5]], "max_tokens": 30}
    result = await model.generate(ids(9), **options).result()
    assert (result.token_ids, result.finish_reason) == (expected, "stop")
    longer = await model.generate(ids(9), min_tokens=12, **options).result()
    assert longer.token_ids[:5] == expected[:5] and expected[5] not in longer.token_ids[:12]


async def test_max_tokens_is_cut_to_the_context(model):
    result = await model.generate(ids(model.context_length - 3)).result()
    assert (len(result.token_ids), result.finish_reason) == (3, "length")
    assert len((await model.generate(ids(5)).result()).token_ids) == 512


@pytest.mark.parametrize("how", ["cancel", "thread", "leave", "drop", "drop the batch"])
async def test_a_row_ends_at_its_next_token(spied, how):
    model, spy = spied()
    spy.allow(3)
    ended = []
    model.on_result(ended.append)
    stream = model.generate_batch([ids(9)]) if how == "drop the batch" else model.generate(ids(9))
    await until(spy.holds)
    if how == "cancel":
        stream.cancel()
        stream.cancel()
    elif how == "thread":
        await anyio.to_thread.run_sync(stream.cancel)
    elif how == "leave":
        async with stream:
            pass
    else:
        stream = None
        gc.collect()
        await until(lambda: ended)
    if stream:  # with the engine still held
        assert [piece async for piece in stream] == []
        assert (await stream.result()).finish_reason == "cancelled"
    assert model.stats().running == 1  # until the engine lets go
    spy.allow()
    await until(lambda: spy.idle() and not model.stats().running)
    assert spy.steps <= 4


async def test_cancel_wakes_a_reader_during_prefill_and_spares_a_queued_row(spied):
    model, spy = spied()
    spy.allow(0)
    running = model.generate(ids(9))
    await until(lambda: spy.calls)
    queued = model.generate(ids(9), temperature=1)
    threading.Timer(0.05, running.cancel).start()
    assert [piece async for piece in running] == []
    queued.cancel()
    spy.allow()
    await model.generate(ids(9), max_tokens=1).result()
    assert len(spy.calls) == 2


async def test_a_timeout_around_a_read_loses_nothing(spied):
    model, spy = spied()
    spy.allow(0)
    stream = model.generate(ids(9), max_tokens=40)
    chunks, text, timeouts = stream.chunks(), "", 0
    while True:
        with anyio.move_on_after(0.002) as scope:
            if (chunk := await anext(chunks, None)) is None:
                break
            text += chunk.text
        timeouts += scope.cancelled_caught
        spy.allow(timeouts)
    assert timeouts >= 40 and text == (await stream.result()).text


async def test_one_reader_at_a_time(spied):
    model, spy = spied()
    spy.allow(0)
    stream = model.generate(ids(9))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(stream.__anext__)
        await anyio.wait_all_tasks_blocked()
        with pytest.raises(RuntimeError, match="one reader"):
            await anext(stream)
        spy.allow()


async def test_a_blocked_loop_does_not_stall_the_engine(model):
    stream = model.generate(ids(9), max_tokens=300)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(stream.__anext__)
        await anyio.wait_all_tasks_blocked()
        wait_for(lambda: model.stats().generated_tokens == 300)  # blocks the loop
    assert len((await stream.result()).token_ids) == 300


async def test_loading_and_tokenizing_stay_off_the_loop(tiny, monkeypatch):
    threads, encode = set(), TextEncoder.encode

    def noting(*args, **options):
        threads.add(threading.current_thread())
        return encode(*args, **options)

    monkeypatch.setattr(TextEncoder, "encode", noting)
    async with ct2stream.load(tiny) as model:
        await model.chat("Hi", max_tokens=1).result()
        await model.generate_batch(["a", "b"], max_tokens=1).results()
        await model.prefill("A prefix that is known early.")
    assert threads and threading.current_thread() not in threads


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("", "empty"),
        ([], "empty"),
        ("half \ud83d", "surrogate, U\\+D83D"),
        ([5, 1000], "1000 is out of range"),
        ([-1], "out of range"),
        ([5, "a"], "Item 1"),
        (b"bytes", "not bytes"),
        (None, "not NoneType"),
        (ids(1024), "maximum context length is 1024 tokens, and the prompt takes 1024"),
    ],
    ids=lambda value: ascii(value)[:20],
)
async def test_a_bad_prompt_fails_alone(model, alone, prompt, cause):
    good, bad = model.generate(ids(9), max_tokens=9), model.generate(prompt)
    with pytest.raises(ct2stream.PromptError, match=cause):
        async with bad:
            pytest.fail("it was accepted")
    with pytest.raises(ct2stream.PromptError, match=cause):
        await anext(model.generate(prompt))
    assert (await good.result()).token_ids == alone(ids(9), 9)


async def test_a_huge_prompt_is_refused_untokenized(model, monkeypatch):
    monkeypatch.setattr(TextEncoder, "encode", None)
    for stream in (model.generate("word " * 2_000_000), model.chat("word " * 2_000_000)):
        with pytest.raises(ct2stream.ContextLengthError) as caught:
            await stream.result()
        error = pickle.loads(pickle.dumps(caught.value))
        assert error.prompt_tokens > error.context_length == 1024


@pytest.mark.parametrize(
    ("options", "kind", "cause"),
    [
        ({"temperature": math.nan}, ValueError, "temperature"),
        ({"temperature": -1}, ValueError, "temperature"),
        ({"temperature": math.inf}, ValueError, "temperature"),
        ({"top_p": 0}, ValueError, "top_p"),
        ({"top_k": -1}, ValueError, "top_k"),
        ({"max_tokens": 0}, ValueError, "max_tokens"),
        ({"max_tokens": 2.5}, TypeError, "max_tokens"),
        ({"min_tokens": 9, "max_tokens": 3}, ValueError, "must not exceed"),
        ({"repetition_penalty": 0}, ValueError, "repetition_penalty"),
        ({"stop": [3]}, TypeError, "stop"),
        ({"stop_token_ids": [1000]}, ValueError, "stop_token_ids"),
        ({"seed": -1}, ValueError, "seed"),
        ({"boundary": "line"}, ValueError, "boundary"),
        ({"target_lang": "deu_Latn"}, ValueError, "encoder-decoder"),
        ({"max_token": 3}, TypeError, "did you mean max_tokens"),
        ({"response_format": {"type": "json_object"}}, TypeError, "as json_schema"),
    ],
)
def test_a_bad_option_raises_at_the_call(shared_model, options, kind, cause):
    with pytest.raises(kind, match=cause):
        shared_model.generate("Hi", **options)


async def test_an_engine_failure_falls_on_the_row_at_fault(spied, alone, tokenizer, monkeypatch):
    model, spy = spied()
    poison = tokenizer.convert_ids_to_tokens(ids(9, 1))

    def fail(rows):
        if poison in rows:
            raise RuntimeError("out of memory")

    def fail_step(stepper, spans, *rest, run=Stepper.run):
        fail([tokenizer.convert_ids_to_tokens(span.ids) for span in spans])
        run(stepper, spans, *rest)

    spy.before_call = fail
    monkeypatch.setattr(Stepper, "run", fail_step)
    batch = model.generate_batch([ids(9, i) for i in range(3)], max_tokens=9)
    first, failed, third = await batch.results(return_exceptions=True)
    assert isinstance(failed, ct2stream.GenerationError) and "out of memory" in str(failed)
    assert [first.token_ids, third.token_ids] == [alone(ids(9, i), 9) for i in (0, 2)]


async def test_a_batch_goes_on_past_a_failed_row(model, alone):
    prompts, texts = [ids(9), "", ids(1), ids(30)], ["", "", "", ""]
    async with model.generate_batch(prompts, max_tokens=20) as batch:
        with pytest.RaisesGroup(ct2stream.PromptError, match="failed: 1"):
            async for index, piece in batch:
                texts[index] += piece
        ended = dict([item async for item in batch.completed()])
    assert len(batch) == 4 and isinstance(ended[1], ct2stream.PromptError)
    for index in (0, 2, 3):
        assert ended[index].token_ids == alone(prompts[index], 20)
        assert ended[index].text == texts[index] == batch[index].text
    with pytest.raises(ct2stream.PromptError):
        await batch.results()
    with pytest.raises(IndexError):
        batch[4]
    with pytest.raises(TypeError, match="must be a list"):
        model.generate_batch("one prompt")
    assert await model.generate_batch([]).results() == []


async def test_a_batch_and_its_rows_are_not_both_read(model):
    whole, by_row = (model.generate_batch([ids(9)] * 2, max_tokens=40) for _ in range(2))
    first = [await anext(whole), await anext(by_row[0])]
    for reader in (whole[0], whole[1].chunks(), by_row, by_row.events()):
        with pytest.raises(RuntimeError, match="one reader"):
            await anext(reader)
    text = "".join([piece for row, piece in [first[0], *[item async for item in whole]] if not row])
    assert text == (await whole[0].result()).text
    assert first[1] + "".join([piece async for piece in by_row[0]]) == text


async def test_events_are_the_pieces_with_their_tokens(model):
    options = {"max_tokens": 30, "top_logprobs": 2}
    chunks = [chunk async for chunk in model.generate(ids(9), **options).chunks()]
    stream = model.generate(ids(9), **options)
    events, result = [event async for event in stream.events()], await stream.result()
    assert events == [ct2stream.TextDelta(chunk.text) for chunk in chunks]
    assert [i for event in events for i in event.token_ids] == result.token_ids
    assert [next(iter(top)) for e in events for top in e.top_logprobs] == result.token_ids
    assert result.message == {"role": "assistant", "content": stream.text}
    assert result.usage.total_tokens == 39
    batch = model.generate_batch([ids(9)] * 2, **options)
    assert [event async for row, event in batch.events() if row] == events


async def test_held_text_is_delivered_before_a_failure(spied, tokenizer, alone):
    model, spy = spied()
    spy.before_step = lambda _: 1 / (spy.steps != 4)
    stream = model.generate(ids(9), boundary="sentence", stop="never")
    with pytest.raises(ct2stream.GenerationError):
        async for _ in stream:
            pass
    assert stream.text == tokenizer.decode(alone(ids(9), 3))


async def test_a_prompt_that_cannot_be_sized_takes_no_place_in_the_queue(spied):
    class Unreadable(dict):
        def values(self):
            raise OSError

    model, _ = spied(max_queue=1)
    with pytest.raises(OSError):
        model.generate(Unreadable())
    assert model.stats().waiting == 0
    assert (await model.generate(ids(9), max_tokens=1).result()).token_ids


async def test_the_wrong_spelling_is_shown_the_right_one(model, tiny):
    stream, batch = model.chat("Hi"), model.chat_batch(["Hi"])
    with pytest.raises(TypeError, match=r"await model.chat\(...\).result\(\)"):
        await stream
    with pytest.raises(TypeError, match=r"await batch\.results"):
        await batch
    with pytest.raises(TypeError, match="async for text in stream"):
        list(stream)
    for thing in (ct2stream.load(tiny), model, stream, batch):
        with pytest.raises(TypeError, match=r"async with.*load_sync"), thing:
            pass
    with pytest.raises(AttributeError, match=r"await ct2stream\.load"):
        ct2stream.load(tiny).chat("Hi")


async def test_the_tokenizer_and_the_prompt_can_be_seen(model):
    talk = [{"role": "user", "content": "Grüße"}]
    text = "<|im_start|>user\nGrüße<|im_end|>\n<|im_start|>assistant\n"
    assert model.render_prompt(talk) == model.detokenize(model.tokenize(talk)) == text
    assert model.tokenize("Grüße") == model.tokenizer.encode("Grüße")
    model.tokenizer.chat_template = "{{ 1 }}"
    assert model.render_prompt("Grüße") == text
    with pytest.raises(ValueError, match="token id"):
        model.detokenize([1000])


async def test_listeners_hear_of_every_end(model, caplog):
    heard = []
    stop = model.on_result(heard.append)
    model.on_result(lambda _: 1 / 0)
    outcomes = await model.generate_batch([ids(9), ""], max_tokens=2).results(True)
    stop()
    await model.generate(ids(9), max_tokens=2).result()
    assert heard == outcomes[::-1] and "on_result failed" in caplog.text


async def test_every_end_says_whose_it_is_and_what_it_used(spied):
    model, spy = spied()
    heard = []
    model.on_result(heard.append)
    await model.generate(ids(9), max_tokens=2, request_id="whole").result()
    with pytest.raises(ct2stream.ContextLengthError) as refused:
        await model.generate(ids(2000), request_id="long").result()
    assert pickle.loads(pickle.dumps(refused.value)).request_id == "long"
    spy.allow(spy.steps + 3)
    streams = [model.generate(ids(9), request_id="cut")]
    await until(spy.holds)
    streams.append(model.generate(ids(9), request_id="waiting"))
    closing = model._engine.close()  # one error ends them both
    await until(lambda: len(heard) == 4)
    spy.allow()
    await closing.wait()
    used = {end.request_id: end.usage.completion_tokens for end in heard}
    assert used == {"whole": 2, "long": 0, "cut": 3, "waiting": 0}
    assert all(isinstance(end, ct2stream.ClosedError) and "closed" in str(end) for end in heard[2:])


async def test_a_full_queue_refuses_at_once(spied):
    model, spy = spied(max_queue=2)
    spy.allow(0)
    streams = [model.generate(ids(9), max_tokens=2)]
    await until(lambda: spy.calls)
    streams += [model.generate(ids(9), max_tokens=2) for _ in range(2)]
    with pytest.raises(ct2stream.OverloadedError, match="max_queue"):
        await model.generate(ids(9)).__aenter__()
    assert (model.stats().running, model.stats().waiting) == (1, 2)
    streams.pop().cancel()
    streams.append(model.generate(ids(9), max_tokens=2))
    spy.allow()
    assert [len((await stream.result()).token_ids) for stream in streams] == [2, 2, 2]
    stats = model.stats()
    assert (stats.waiting, stats.running, stats.generated_tokens) == (0, 0, 6)
    assert (stats.prompt_tokens, stats.engine_calls) == (27, len(spy.calls))


async def test_closing_ends_every_stream(spied, runner):
    model, spy = spied()
    spy.before_step = lambda _: time.sleep(0.01)
    streams = [model.generate(ids(9), temperature=t, min_tokens=500) for t in (0, 1)]
    batch = model.generate_batch([ids(9)] * 1000)
    await until(lambda: spy.steps)
    await model.aclose()
    await model.aclose()
    assert model.closed
    for stream in streams:
        with pytest.raises(ct2stream.ClosedError):
            await stream.result()
    assert {type(e) for e in await batch.results(return_exceptions=True)} == {ct2stream.ClosedError}
    with pytest.raises(ct2stream.ClosedError):
        model.generate("Hi")
    assert spy.engine.model_is_loaded == (runner == "batched")  # a wrapped engine is its owner's


async def test_closing_can_drain(tiny):
    model = await ct2stream.load(tiny)
    stream = model.generate(ids(9), max_tokens=400)
    await model.aclose(drain=60)
    assert len((await stream.result()).token_ids) == 400


async def test_no_thread_outlives_its_model(tiny):
    def ours():
        return {thread for thread in threading.enumerate() if "ct2stream" in thread.name}

    before = ours()
    model = await ct2stream.load(tiny)
    stream = model.generate(ids(9), max_tokens=400)
    del model  # never closed, and the stream keeps it alive
    assert len((await stream.result()).token_ids) == 400
    del stream
    gc.collect()
    await until(lambda: ours() <= before)
