"""`ct2stream.testing`, as the tests of an app use it."""

import dataclasses
import sys

import pydantic
import pytest

import ct2stream
from ct2stream.testing import ScriptedRequest, scripted, scripted_sync
from tests.helpers import run

ADD = {"name": "add", "arguments": {"a": 1, "b": 2}}


def add(a: int, b: int) -> int:
    return a + b


class Place(pydantic.BaseModel):
    city: str


@pytest.mark.anyio
async def test_it_speaks_word_by_word_and_records_what_it_was_asked():
    async with scripted(["Hello there, wörld 🌞", "One.", "Two."]) as model:
        assert isinstance(model, ct2stream.Model)
        pieces = [piece async for piece in model.chat("Hi", temperature=0.5)]
        assert pieces == ["Hello ", "there, ", "wörld ", "🌞"]
        with pytest.raises(ValueError, match="temperature"):
            model.chat("This takes no reply", temperature=-1)
        results = await model.generate_batch(["a", "b"]).results()
        assert [result.text for result in results] == ["One.", "Two."]
        with pytest.raises(ct2stream.GenerationError, match="no reply left"):
            await model.chat("More").result()
    assert model.requests[:2] == [
        ScriptedRequest([{"role": "user", "content": "Hi"}], None, [], {"temperature": 0.5}),
        ScriptedRequest(None, "a", [], {}),
    ]


def test_calls_and_reasoning():
    call = ct2stream.ToolCall("any", **ADD)
    with scripted_sync([["<think>Hm.</think>Wait.", ADD, call], ADD]) as model:
        result = model.chat("1 + 2?", tools=[add]).result()
        assert (result.reasoning, result.text) == ("Hm.", "Wait.")
        assert [add(**call.arguments) for call in result.tool_calls] == [3, 3]
        assert model.requests[0].tools[0]["function"]["name"] == "add"
        assert model.requests[0].tool_choice == "auto"
        with pytest.raises(ct2stream.GenerationError, match="offers none"):
            model.chat("1 + 2?").result()


def test_options_act_on_the_script():
    with scripted_sync(["a b c"] * 3) as model:
        cut = model.chat("Hi", max_tokens=2, logprobs=True).result()
        assert (cut.text, cut.finish_reason, cut.logprobs) == ("a b", "length", [0, 0])
        assert model.chat("Hi", stop=" c").result().text == "a b"
        with pytest.raises(ct2stream.GenerationError, match="forbids it"):
            model.chat("Hi", choices=["a b"]).result()
    with scripted_sync(['{"city": "Pau"}', "Unsaid"], context_length=99) as model:
        assert model.chat("Hi", json_schema=Place).result().parsed == Place(city="Pau")
        with pytest.raises(ct2stream.ContextLengthError):
            model.chat("Hi " * 99).result()


def test_errors_come_before_the_reply_or_within_it():
    failure = ct2stream.GenerationError("It broke.")
    with scripted_sync([ct2stream.OverloadedError("Busy."), ["Half a", failure]]) as model:
        with pytest.raises(ct2stream.OverloadedError), model.chat("Hi"):
            pytest.fail("It was accepted")
        with model.chat("Hi") as stream, pytest.raises(ct2stream.GenerationError, match="broke"):
            list(stream)
        assert stream.text == "Half a"


def test_a_slow_reply_can_be_cancelled():
    with scripted_sync(["word " * 500], delay=0.5) as model:
        stream = model.chat("Hi", boundary="token")
        assert next(stream) == "word" and model.stats().running == 1
        stream.cancel()
        assert stream.result().finish_reason == "cancelled"


@pytest.mark.parametrize("replies", ["Hello", [3], [ValueError()], [[ct2stream.Error(), "a"]]])
def test_a_bad_script_is_refused_at_once(replies):
    with pytest.raises((TypeError, ValueError), match="must"):
        scripted(replies)


def test_it_imports_nothing_that_is_slow():
    code = (
        "import sys; from ct2stream.testing import scripted_sync\n"
        "print(*scripted_sync(['Yes']).chat('Hi'), *{'transformers', 'torch'} & {*sys.modules})"
    )
    assert run(sys.executable, "-c", code).stdout == "Yes\n"


def test_an_app_can_build_a_result_of_a_given_type():
    with scripted_sync(["Hi"]) as model:
        result = model.chat("Hello").result()
    values = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    assert ct2stream.Result[str](**values) == result
