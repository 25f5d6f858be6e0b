"""No request takes another's reply or its time, and none is left without an end."""

import itertools
import json
import random
import sys
import threading

import ctranslate2
import pydantic
import pytest

import ct2stream
from ct2stream.core.request import Request
from ct2stream.core.waiting_queue import WaitingQueue
from ct2stream.sampling.logits_processor import LogitsProcessor
from tests.helpers import PATIENCE, ids, wait_for
from tests.tiny import write_tiny_t5

pytestmark = pytest.mark.usefixtures("runner")
START, END = 1, 2


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    source = write_tiny_t5(tmp_path_factory.mktemp("t5"))
    return ct2stream.convert_model(source, quantization="float32", progress=False)


@pytest.fixture(scope="module")
def translated(t5):
    """The bare engine's greedy reply to a source that runs by itself; nothing if it is skipped."""
    engine = ctranslate2.Translator(str(t5), intra_threads=1)
    tokens = json.loads((t5 / "shared_vocabulary.json").read_text())

    def reply(source, count):
        rows = [[tokens[i] for i in source]]
        (result,) = engine.translate_batch(rows, beam_size=1, max_decoding_length=count)
        return [tokens.index(token) for token in result.hypotheses[0]]

    return reply


def is_textless(source):
    """Before its end token, with at most a language's code after that."""
    return len(source) <= 3 and {START, END}.issuperset(source[:-1] or source)


@pytest.mark.parametrize("kind", ["decoder-only", "encoder-decoder"])
def test_every_row_of_a_mixed_batch_gets_its_own_reply(load, tiny, t5, alone, translated, kind):
    model, reference = (load(tiny), alone) if kind == "decoder-only" else (load(t5), translated)
    draw, served = random.Random(kind), 0
    for _ in range(8):
        prompts = [
            [draw.choice([START, END, draw.randrange(3, 999)]) for _ in range(length)]
            for length in draw.choices([1, 2, 2, 3, 3, 4, 9], k=12)
        ]
        limits = [draw.randint(1, 6) for _ in prompts]
        streams = [model.generate(p, max_tokens=n) for p, n in zip(prompts, limits, strict=True)]
        batch = model.generate_batch(prompts, max_tokens=6).results(return_exceptions=True)
        for prompt, limit, stream, outcome in zip(prompts, limits, streams, batch, strict=True):
            if isinstance(outcome, ct2stream.PromptError):
                assert kind == "encoder-decoder" and is_textless(prompt)
                continue
            expected = reference(prompt, 6)
            assert (outcome.token_ids, outcome.finish_reason) == (expected, "length")
            assert stream.result().token_ids == expected[:limit]
            served += 1
    assert model.stats().engine_calls < served


def test_the_sources_that_the_engine_would_skip_are_refused(load, t5, translated, tokenizer):
    sources = [list(s) for n in range(1, 5) for s in itertools.product([START, END, 9], repeat=n)]
    skipped = [source for source in sources if not translated(source, 1)]
    assert [END] in skipped and [END, 9] in skipped and [START, END, 9] in skipped
    own = type(tokenizer).from_pretrained(t5)
    with ct2stream.wrap_sync(ctranslate2.Translator(str(t5)), own) as wrapped:
        for model in (load(t5), wrapped):
            outcomes = model.generate_batch(sources, max_tokens=1).results(return_exceptions=True)
            pairs = zip(sources, outcomes, strict=True)
            refused = [s for s, outcome in pairs if isinstance(outcome, ct2stream.PromptError)]
            assert all(map(refused.__contains__, skipped)) and all(map(is_textless, refused))
            with pytest.raises(ct2stream.PromptError, match="no text before its end token"):
                model.generate("<|im_end|>").result()


def test_a_row_that_the_engine_passes_over_is_an_error(wrapped):
    model, spy = wrapped()
    spy.generate_batch = lambda rows, callback, **options: spy.engine.generate_batch(
        rows, **options
    )
    with pytest.raises(ct2stream.GenerationError, match="without finishing"):
        model.generate(ids(5), max_tokens=3).result()


def test_dropping_a_batch_costs_nothing_for_rows_that_never_began(watched, alone):
    (model, spy), ends = watched(), []
    model.on_result(ends.append)
    spy.allow(0)
    batch = model.generate_batch([ids(5)] * 29_999 + [ids(7)], max_tokens=2)
    first, last = batch[0], batch[-1]
    del batch
    wait_for(lambda: model.stats().waiting <= 2)
    spy.allow()
    assert (first.result().token_ids, last.result().token_ids) == (
        alone(ids(5), 2),
        alone(ids(7), 2),
    )
    wait_for(lambda: not model._engine._live)
    assert len(ends) < 1000 and model.stats().waiting == 0


def test_no_request_waits_for_dropped_streams_to_be_cleared_away(watched, monkeypatch):
    (model, spy), began, go_on, cancel = (
        watched(),
        threading.Event(),
        threading.Event(),
        Request.cancel,
    )
    monkeypatch.setattr(Request, "cancel", lambda r: (began.set(), go_on.wait(PATIENCE), cancel(r)))
    spy.allow(0)
    model.generate(ids(5))
    assert began.wait(PATIENCE)
    stream = model.generate(ids(7), max_tokens=1)
    stream.__enter__()
    spy.allow()
    assert stream.result().token_ids and model._engine._live
    go_on.set()


def test_a_listener_that_exits_loses_no_reply(load, caplog):
    model, heard = load(), []
    model.on_result(lambda _: sys.exit(3))
    model.on_result(heard.append)
    assert [model.generate(ids(5), max_tokens=2).result()] == heard
    with pytest.raises(ct2stream.PromptError):
        model.generate("").result()
    assert len(heard) == 2 and "SystemExit" in caplog.text


def test_ctrl_c_in_a_listener_reaches_the_program_and_the_stream_still_ends(watched):
    def interrupt(_):
        raise KeyboardInterrupt

    model, spy = watched()
    spy.allow(0)
    stream = model.generate(ids(5))
    model.on_result(interrupt)
    with pytest.raises(KeyboardInterrupt):
        stream.cancel()
    assert stream.result().finish_reason == "cancelled"


class ExitsWhenParsed(pydantic.BaseModel):
    def model_post_init(self, _):
        sys.exit(3)


class ExitsWhenDescribed(pydantic.BaseModel):
    @classmethod
    def model_json_schema(cls):
        sys.exit(3)


class ExitsWhenPrinted:
    def __str__(self):
        sys.exit(3)


def test_other_code_of_the_caller_s_that_exits_fails_its_own_request(load):
    model, close = load(), {"logit_bias": {load().tokenize("}")[0]: 100}}
    for schema in (ExitsWhenParsed, ExitsWhenDescribed):
        with pytest.raises(ct2stream.ConstraintError):
            model.generate(ids(5), json_schema=schema, **close).result()
    args = {"template_args": {"value": ExitsWhenPrinted()}}
    with pytest.raises(ct2stream.PromptError):
        model.chat("Hi", **args).result()
    with pytest.raises(ct2stream.PromptError):
        model.prefill([{"role": "user", "content": "Hi"}], **args)
    assert model.chat("Hi", choices=["a"]).result().text == "a"


@pytest.mark.parametrize("method", ["add", "take", "send_back"])
def test_a_fault_in_the_scheduler_loses_no_call(load, alone, monkeypatch, method):
    model, owner = load(), WaitingQueue

    def faulty(*_):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(owner, method, faulty)
        for _ in range(8):  # more than there are workers
            model.generate_batch([ids(5), ids(5, 1)], max_tokens=2).results(return_exceptions=True)
    assert model.generate(ids(5), max_tokens=2).result().token_ids == alone(ids(5), 2)
    monkeypatch.setattr(owner, method, faulty)
    model.generate_batch([ids(5)], max_tokens=2).results(return_exceptions=True)
    model.close()
    assert model.stats().running == 0


def test_forced_tokens_do_not_hide_the_time_in_the_queue(watched):
    model, spy = watched()
    spy.allow(0)
    blocker = model.generate(ids(5), max_tokens=1)
    wait_for(lambda: spy.calls)
    waits, leaves = (
        model.generate(ids(5), regex="the type is [ab]", boundary="token") for _ in "12"
    )
    assert next(waits) and next(leaves)
    forced = model.generate(ids(5), choices=["all forced"]).result().timings
    assert forced.started == forced.first_token <= forced.finished
    leaves.cancel()
    queued = leaves.result().timings
    assert (queued.started, queued.first_token) == (None, None)
    spy.allow()
    timings = waits.result().timings
    assert queued.finished < timings.started <= timings.first_token and blocker.result()


def test_listeners_can_cancel_each_others_requests(load):
    model = load(context_length=100_000)
    streams = [model.generate(ids(9, i), max_tokens=90_000, ignore_eos=True) for i in range(2)]
    model.on_result(lambda _: [stream.cancel() for stream in streams])
    assert model.generate(ids(5), max_tokens=1).result().finish_reason == "length"
    assert [stream.result().finish_reason for stream in streams] == ["cancelled"] * 2


def test_no_thread_is_started_after_loading(load, alone, monkeypatch):
    model = load()
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", lambda _: pytest.fail("a thread was started"))
        assert model.generate(ids(9), max_tokens=9).result().token_ids == alone(ids(9), 9)


def test_a_rule_that_fails_ends_its_own_request(load, alone, monkeypatch):
    model = load()
    monkeypatch.setattr(LogitsProcessor, "_penalize_repeats", lambda *_: sys.exit(3))
    bad = model.generate(ids(9), repetition_penalty=2, presence_penalty=1)
    good = model.generate(ids(9), max_tokens=40, top_logprobs=1)
    with pytest.raises(ct2stream.GenerationError):
        bad.result()
    assert good.result().token_ids == alone(ids(9), 40)
