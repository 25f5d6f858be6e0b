"""Constraints and rules through the public API, on the real engine."""

import json
import re
import sys
import threading
from typing import Literal

import pydantic
import pytest

import ct2stream
from ct2stream.constraints.grammars import Grammars
from tests.constraints.test_constraints import PERSON
from tests.helpers import PATIENCE, ROOT, ids, run, wait_for

jsonschema = pytest.importorskip("jsonschema")

SAMPLED = {"temperature": 1.0, "top_k": 0}


class Verdict(pydantic.BaseModel):
    label: Literal["good", "bad"]
    stars: int = pydantic.Field(ge=1, le=5)


@pytest.mark.parametrize("options", [{}, SAMPLED, {"temperature": 0.7, "top_p": 0.8}], ids=str)
def test_every_reply_of_a_batch_matches(load, options):
    prompts = [ids(3 + seed % 3, seed) for seed in range(6)]
    batch = load().generate_batch(prompts, json_schema=PERSON, **options)
    shown = [""] * len(prompts)
    for index, text in batch:
        shown[index] += text
    for text, result in zip(shown, batch.results(), strict=True):
        assert (result.finish_reason, result.text) == ("stop", text)
        assert result.parsed == json.loads(text)
        jsonschema.validate(result.parsed, PERSON)


@pytest.mark.anyio
async def test_each_kind_of_constraint(model):
    async def reply(**constraint):
        result = await model.chat("Well?", **constraint).result()
        assert result.finish_reason == "stop"
        assert result.usage.completion_tokens == len(result.token_ids)
        return result

    assert isinstance((await reply(json_schema=Verdict)).parsed, Verdict)
    chosen = await reply(choices=["é yes", "no 😀"])
    assert chosen.parsed == chosen.text in ("é yes", "no 😀")
    assert (await reply(choices=["the only one"])).text == "the only one"
    assert (await reply(regex="")).text == ""
    matched = await reply(regex=r"\d{3}-[A-Z]{2}")
    assert re.fullmatch(r"\d{3}-[A-Z]{2}", matched.text) and matched.parsed is None
    summed = await reply(grammar='start: N "+" N\nN: /[0-9]{1,2}/')
    assert re.fullmatch(r"\d\d?\+\d\d?", summed.text)


def test_a_cut_reply_says_length_and_is_not_parsed(load):
    model = load()
    whole = model.generate(ids(5), json_schema=Verdict).result()
    for limit in range(1, len(whole.token_ids)):  # some fall among the forced tokens
        cut = model.generate(ids(5), json_schema=Verdict, max_tokens=limit).result()
        assert (cut.finish_reason, cut.parsed) == ("length", None)
        assert cut.token_ids == whole.token_ids[:limit]
    exact = model.generate(ids(5), json_schema=Verdict, max_tokens=len(whole.token_ids)).result()
    assert (exact.finish_reason, exact.parsed) == ("stop", whole.parsed)


def test_nothing_ends_a_reply_before_it_matches(load):
    model = load()
    eager = {"regex": "[0-9]{4,12}", "logit_bias": {2: 50}}

    def length(**options):
        result = model.generate(ids(4), **eager | options).result()
        assert result.finish_reason == "stop" and result.text.isdigit()
        return len(result.text)

    assert length() == 4
    assert length(min_tokens=7) in range(7, 12)
    assert length(min_tokens=50) == length(ignore_eos=True) == 12
    with pytest.raises(ValueError, match="stop cannot be used with regex"):
        model.generate(ids(4), regex="ab", stop="b")


def test_an_end_token_is_no_part_of_the_text(load, tokenizer):
    model, [comma] = load(), tokenizer.encode(",")
    for end, options in [(comma, {"stop_token_ids": [comma]}), (2, {"skip_special_tokens": False})]:
        stream = model.generate(ids(4), regex="[0-9]{4,12}", logit_bias={end: 50}, **options)
        assert re.fullmatch("[0-9]{4}", "".join(stream))
        assert stream.result().token_ids[-1] == end


@pytest.mark.parametrize(
    "options", [{"regex": "[a-z ]{40}"}, {"frequency_penalty": 1, "min_p": 0.2}], ids=str
)
def test_a_seed_repeats(load, options):
    model = load()
    first, other, again = (
        model.generate(ids(6), seed=seed, max_tokens=30, **SAMPLED, **options).result().token_ids
        for seed in (1, 2, 1)
    )
    assert first == again != other


def test_constrained_rows_share_calls_and_leave_free_rows_alone(spied, alone):
    model, spy = spied()
    model = ct2stream.SyncModel(model._handle)
    prompts = [ids(6, seed) for seed in range(4)]
    options = [{"regex": "[a-z ]{30}"}, {"json_schema": PERSON}, {"presence_penalty": 2.0}, {}]
    apart = [
        model.generate(prompt, max_tokens=40, **option).result().token_ids
        for prompt, option in zip(prompts, options, strict=True)
    ]
    assert apart[-1] == alone(prompts[-1], 40)

    spy.calls.clear()
    spy.allow(spy.steps)
    first = model.generate(ids(9), max_tokens=1)
    wait_for(lambda: spy.calls)
    streams = [model.generate(p, max_tokens=40, **o) for p, o in zip(prompts, options, strict=True)]
    spy.allow()
    assert [stream.result().token_ids for stream in streams] == apart
    first.result()

    spy.calls.clear()
    model.generate_batch(prompts, regex="[a-z ]{30}").results()
    assert max(len(rows) for rows, _ in spy.calls) == len(prompts)


def test_a_slow_grammar_holds_up_no_other_request(load, monkeypatch):
    model, began, go_on, matcher = load(), threading.Event(), threading.Event(), Grammars.matcher

    def slow(*arguments, **options):
        began.set()
        assert go_on.wait(PATIENCE)
        return matcher(*arguments, **options)

    monkeypatch.setattr(Grammars, "matcher", slow)
    waiting = model.generate("Well?", choices=["a", "b"])
    assert began.wait(PATIENCE)
    assert len(model.generate("Well?", max_tokens=5).result().token_ids) == 5
    go_on.set()
    assert waiting.result().text in ("a", "b")


def test_a_bad_constraint_fails_its_own_request_alone(load, alone, tokenizer):
    model = load()
    free = model.generate(ids(5), max_tokens=60)
    with pytest.raises(ct2stream.ConstraintError, match="#/uniqueItems"):
        model.generate(ids(5), json_schema={"uniqueItems": "yes"}).result()
    with pytest.raises(ct2stream.ConstraintError, match="stop_token_ids"):
        model.generate(ids(5), regex="[a-z]{5},", stop_token_ids=tokenizer.encode(",")).result()
    assert free.result().token_ids == alone(ids(5), 60)
    assert model.generate(ids(5), choices=["a", "b"]).result().finish_reason == "stop"


def test_a_cancelled_reply_restarts_no_more(spied):
    model, spy = spied()
    model = ct2stream.SyncModel(model._handle)
    spy.allow(5)
    stream = model.generate(ids(5), json_schema={"type": "string", "pattern": "^[0-9]{400}$"})
    wait_for(spy.holds)
    stream.cancel()
    spy.allow()
    assert (stream.result().finish_reason, stream.result().parsed) == ("cancelled", None)
    wait_for(lambda: not model.stats().running + model.stats().waiting)
    assert spy.steps <= 6


def test_the_example(tiny):
    done = run(sys.executable, ROOT / "examples" / "extract.py", env={"MODEL": tiny})
    assert done.returncode == 0, done.stderr
    assert re.search(r"^Booking\(name=.*, guests=\d+, seating='\w+side'\)$", done.stdout, re.M)
