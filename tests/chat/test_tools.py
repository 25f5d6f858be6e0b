"""Tools and reasoning through the public API: scripted replies, a tiny model, and Granite."""

import ast
import asyncio
import json
import re
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import ctranslate2
import jsonschema
import pytest

import ct2stream
from ct2stream import ReasoningDelta, TextDelta, ToolCall, ToolCallDelta
from ct2stream.chat.formats import FORMATS
from tests.dialects import tool
from tests.helpers import ROOT, Spy, run
from tests.templates import CALLING, THINKING

GRANITE = "ibm-granite/granite-4.0-350m"
PORT = {"enum": ["Oban", "Cork"]}
TOOLS = [tool("tide", port=PORT), tool("lamps", on={"type": "boolean"})]
CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Tromsø"}}\n</tool_call>'
THOUGHT = "<think>\nA tide.\n</think>\n\n"


class Reciter(Spy):
    """The real engine, with its tokens replaced by the script for each row's last message."""

    def __init__(self, engine, tokenizer, scripts):
        super().__init__(engine)
        self.tokenizer, self.scripts = tokenizer, scripts

    def rest_of_script(self, tokens):
        ids = self.tokenizer.convert_tokens_to_ids(tokens)
        prompt, _, said = self.tokenizer.decode(ids).rpartition("<|im_start|>assistant\n")
        key = max(self.scripts, key=prompt.rfind)
        yield from self.tokenizer.encode(self.scripts[key].removeprefix(said))
        while True:
            yield self.tokenizer.eos_token_id

    def generate_batch(self, rows, callback, **options):
        scripts = [self.rest_of_script((options.get("static_prompt") or []) + row) for row in rows]

        def recite(step):
            names = ("step", "batch_id", "is_last", "log_prob", "logits")
            token_id = next(scripts[step.batch_id])
            token = self.tokenizer.convert_ids_to_tokens(token_id)
            fields = {name: getattr(step, name) for name in names}
            return callback(SimpleNamespace(**fields, token_id=token_id, token=token))

        return super().generate_batch(rows, recite, **options)


@pytest.fixture
def reciting(tiny, tokenizer):
    """Makes the arguments of `wrap` for a model that gives these replies."""

    def make(**scripts):
        engine = ctranslate2.Generator(str(tiny), intra_threads=1)
        return {"engine": Reciter(engine, tokenizer, scripts), "tokenizer": tokenizer}

    return make


@pytest.fixture
def scripted(reciting):
    def make(**scripts):
        model = ct2stream.wrap_sync(*reciting(**scripts).values(), chat_template=CALLING)
        return stack.enter_context(model)

    with ExitStack() as stack:
        yield make


@pytest.fixture(scope="module")
def caller(tiny):
    """The tiny model itself, which would never call a tool unless made to."""
    with ct2stream.load_sync(tiny, chat_template=CALLING, progress=False) as model:
        yield model


def assert_folds(events, result):
    def joined(kind):
        return "".join(event.text for event in events if isinstance(event, kind))

    assert joined(TextDelta) == result.message["content"]
    assert joined(ReasoningDelta) == (result.reasoning or "")
    assert [event for event in events if isinstance(event, ToolCall)] == result.tool_calls
    for call in result.tool_calls:
        pieces = [e.arguments for e in events if isinstance(e, ToolCallDelta) and e.id == call.id]
        assert json.loads("".join(pieces)) == call.arguments


def test_a_message_has_the_arguments_as_the_model_wrote_them(scripted):
    arguments = '{"port":"Troms\\u00f8"}'
    model = scripted(Q1=f'<tool_call>\n{{"name": "tide", "arguments": {arguments}}}\n</tool_call>')
    result = model.chat("Q1", tools=TOOLS).result()
    assert result.tool_calls[0].arguments == {"port": "Tromsø"}
    assert result.message["tool_calls"][0]["function"]["arguments"] == arguments


@pytest.mark.anyio
async def test_a_round_of_calls(reciting):
    scripts = reciting(Q1=f"{THOUGHT}One moment.\n{CALL}\n{CALL}", R1="It is low.")
    async with ct2stream.wrap(*scripts.values(), chat_template=CALLING) as model:
        history = [{"role": "user", "content": "Q1"}]
        stream = model.chat(history, tools=TOOLS)
        events = [event async for event in stream.events()]
        result = await stream.result()
        assert_folds(events, result)
        assert (result.text, result.finish_reason) == ("One moment.", "tool_calls")
        assert sum(isinstance(event, ToolCallDelta) for event in events) > 6
        function = {"name": "tide", "arguments": '{"port": "Tromsø"}'}
        assert result.message == {
            "role": "assistant",
            "content": "One moment.",
            "reasoning_content": "A tide.",
            "tool_calls": [
                {"id": call.id, "type": "function", "function": function}
                for call in result.tool_calls
            ],
        }
        assert len({call.id for call in result.tool_calls}) == 2
        assert [text async for text in model.chat(history, tools=TOOLS)] == ["One ", "moment."]

        history.append(result.message)
        for call in result.tool_calls:
            history.append({"role": "tool", "tool_call_id": call.id, "content": "R1"})
        assert CALL in model.render_prompt(history, tools=TOOLS)
        answer = await model.chat(history, tools=TOOLS).result()
        assert (answer.text, answer.finish_reason, answer.tool_calls) == ("It is low.", "stop", [])


def test_a_batch_keeps_each_rows_events_apart(scripted):
    model = scripted(Q1=CALL, Q2=f"{THOUGHT}No tool fits.", Q3=f"Two:{CALL}{CALL}")
    batch = model.chat_batch(["Q1", "Q2", "Q3"], tools=TOOLS)
    events, results = list(batch.events()), batch.results()
    for index, result in enumerate(results):
        assert_folds([event for row, event in events if row == index], result)
    assert [(r.text, len(r.tool_calls), r.finish_reason) for r in results] == [
        ("", 1, "tool_calls"),
        ("No tool fits.", 0, "stop"),
        ("Two:", 2, "tool_calls"),
    ]


def test_without_tools_the_text_is_all_that_the_model_wrote(scripted):
    stream = scripted(Q1=f"{THOUGHT}Say {CALL}").chat("Q1")
    events, result = list(stream.events()), stream.result()
    assert_folds(events, result)
    assert (result.text, result.tool_calls) == (f"{THOUGHT}Say {CALL}", [])
    assert (result.reasoning, result.message["content"]) == ("A tide.", f"Say {CALL}")


def test_max_tokens_anywhere_loses_nothing(scripted, tokenizer):
    model, ids = scripted(Q1=CALL * 2), tokenizer.encode(CALL * 2)
    streams = [model.chat("Q1", tools=TOOLS, max_tokens=n) for n in range(1, len(ids), 3)]
    for stream in streams:
        events, result = list(stream.events()), stream.result()
        assert_folds(events, result)
        said = tokenizer.decode(result.token_ids)
        assert result.finish_reason == "length"
        assert len(result.tool_calls) == said.count('ø"}')
        assert len(result.tool_calls) + result.text.count("tide") == said.count("tide")
        assert "tool_call>" not in result.text


def test_one_call_at_most(scripted):
    model = scripted(Q1=f"{CALL}\n{CALL}")
    result = model.chat("Q1", tools=TOOLS, parallel_tool_calls=False).result()
    assert (len(result.tool_calls), result.finish_reason, result.text) == (1, "tool_calls", "")


def test_the_format_can_be_overridden(reciting):
    scripts = reciting(Q1='[TOOL_CALLS]lamps[ARGS]{"on": true}').values()
    with ct2stream.wrap_sync(*scripts, chat_template=CALLING, reply_format="mistral") as model:
        [call] = model.chat("Q1", tools=TOOLS).result().tool_calls
    assert (call.name, call.arguments) == ("lamps", {"on": True})


def test_mistakes_are_named(load, caller):
    with pytest.raises(ct2stream.PromptError, match="ignores tools"):
        load(reply_format="hermes").chat("Hi", tools=TOOLS).result()
    with pytest.raises(ValueError, match="hermes, llama3"):
        load(reply_format="qwen")
    with pytest.raises(ValueError, match="names 'moon'"):
        caller.chat("Hi", tools=TOOLS, tool_choice=tool("moon"))
    remote = tool("tide", True, port={"$ref": "port.json"})
    with pytest.raises(ct2stream.ConstraintError, match=r"tool 'tide'.*\$ref"):
        caller.chat("Hi", tools=[remote]).result()


@pytest.mark.parametrize("format", FORMATS)
def test_a_named_tool_is_called_whatever_the_model_wants(load, format):
    model = load(chat_template=CALLING, reply_format=format)
    batch = model.chat_batch(["Hi", "Well?"], tools=TOOLS, tool_choice=tool("tide"), temperature=1)
    for result in batch.results():
        [call] = result.tool_calls
        assert (call.name, result.text, result.finish_reason) == ("tide", "", "tool_calls")
        jsonschema.validate(call.arguments, TOOLS[0]["function"]["parameters"])


def test_required(caller):
    stream = caller.chat("Hi", tools=TOOLS, tool_choice="required", temperature=0, max_tokens=200)
    events, result = list(stream.events()), stream.result()
    assert_folds(events, result)
    assert result.tool_calls and {call.name for call in result.tool_calls} <= {"tide", "lamps"}


def test_a_grammar_corrects_only_what_breaks_it(scripted):
    good = f"Wait.\n{CALL.replace('Tromsø', 'Oban')}"
    model, strict = scripted(Q1=good, Q2=CALL), [tool("tide", True, port=PORT)]
    options = {"tools": strict, "temperature": 0, "max_tokens": 200}
    result = model.chat("Q1", **options).result()
    assert model.detokenize(result.token_ids[:-1]) == good
    [call] = model.chat("Q2", parallel_tool_calls=False, **options).result().tool_calls
    assert call.arguments["port"] in PORT["enum"]
    result = model.chat("Q1", tools=strict, tool_choice="none", max_tokens=30).result()
    assert result.text.startswith("Wait.") and "<tool_call>" not in result.text
    assert not result.tool_calls


def test_a_schema_after_reasoning_and_beside_tools(reciting):
    call = CALL.replace("Tromsø", "Oban")
    scripts = reciting(Q1=f'{THOUGHT}{{"port": "Cork"}}', Q2=THOUGHT + call).values()
    options = {"tools": TOOLS, "json_schema": TOOLS[0]["function"]["parameters"]}
    with ct2stream.wrap_sync(*scripts, chat_template=THINKING) as model:
        answer, calling = model.chat_batch(["Q1", "Q2"], **options).results()
    assert (answer.parsed, answer.text) == ({"port": "Cork"}, '{"port": "Cork"}')
    assert (calling.parsed, calling.finish_reason) == (None, "tool_calls")
    assert answer.reasoning == calling.reasoning == "A tide."


def test_the_documented_snippets_run(reciting, capsys):
    call = CALL.replace("tide", "get_weather").replace('"port": "Tromsø"', '"city": "Lyon"')
    page = (ROOT / "docs" / "tools.md").read_text("utf-8")
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))

    async def main():
        scripts = reciting(**{"Lyon?": call})
        async with ct2stream.wrap(*scripts.values(), chat_template=CALLING) as model:
            program = compile(code, "tools.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            await eval(program, {"ct2stream": ct2stream, "model": model})

    asyncio.run(main())
    assert capsys.readouterr().out == "get_weather {'city': 'Lyon'}\n"


@pytest.fixture(scope="module")
def granite():
    return ct2stream.convert_model(GRANITE, quantization="int8", progress=False)


def tide_height(port: str) -> float:
    """Tell how high the tide is now, in metres.

    Args:
        port: The port's name.
    """


def test_granite_calls_a_tool_and_answers_from_the_cache(load, granite):
    model, options = load(granite), {"tools": [tide_height], "temperature": 0, "max_tokens": 40}
    history = [{"role": "user", "content": "How high is the tide in Oban?"}]
    first = model.chat(history, **options).result()
    [call] = first.tool_calls
    assert (call.name, call.arguments) == ("tide_height", {"port": "Oban"})
    assert (first.text, first.finish_reason) == ("", "tool_calls")

    said = model.tokenize(history, tools=[tide_height]) + first.token_ids
    history += [first.message, {"role": "tool", "tool_call_id": call.id, "content": "3.7"}]
    assert model.tokenize(history, tools=[tide_height])[: len(said)] == said
    second = model.chat(history, **options).result()
    assert "3.7" in second.text and not second.tool_calls
    assert second.usage.cached_tokens > 0.9 * first.usage.prompt_tokens


def test_the_example(granite):
    done = run(sys.executable, ROOT / "examples" / "tool_loop.py", env={"MODEL": granite})
    call, _, answer = done.stdout.partition("\n")
    assert call == "[get_weather {'city': 'Lyon'}: Sunny, 24 degrees]", done.stderr
    assert "24" in answer
