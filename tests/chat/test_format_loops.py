"""A whole loop of tool calls in each newer format, from the prompt to the server's real clients."""

import json
from contextlib import ExitStack

import anthropic
import ctranslate2
import openai
import pytest

import ct2stream
from ct2stream.prompts.prompts import Chat
from ct2stream.server import create_app
from tests import templates
from tests.chat.test_histories import prompts_of
from tests.chat.test_tools import Reciter
from tests.dialects import in_xml, tool
from tests.helpers import serving
from tests.templates import ASK, CALL, RESULT, TOOL, say

TRIPS = [{"code": "01", "days": 2}, {"code": "02", "days": 3}]
SAIL = tool("sail", False, code={"type": "string"}, days={"type": "integer"})["function"]
CALLS = json.dumps([{"name": "sail", "arguments": trip} for trip in TRIPS])
LOOPS = {
    "qwen3_coder": (templates.IN_XML, "\n".join(in_xml("sail", trip) for trip in TRIPS)),
    "pythonic": (templates.IN_PYTHON, '[sail(code="01", days=2), sail(code="02", days=3)]'),
    "phi4_mini": (templates.TOOLS_IN_SYSTEM, f"<|tool_call|>{CALLS}<|/tool_call|>"),
}


@pytest.fixture(params=LOOPS)
def served(request, tiny, tokenizer):
    """The URL of a model that reasons and calls twice, and then answers."""
    template, calls = LOOPS[request.param]
    scripts = {"Q1": f"<think>\nHm.\n</think>\n\n{calls}", "R1": "Booked."}
    engine = Reciter(ctranslate2.Generator(str(tiny), intra_threads=1), tokenizer, scripts)
    with ExitStack() as stack:
        model = ct2stream.wrap(engine, tokenizer, chat_template=template)
        stack.callback(ct2stream.SyncModel(model._handle).close)
        yield stack.enter_context(serving(create_app(model)))


def test_the_real_clients_run_a_loop(served):
    client, history = openai.OpenAI(base_url=f"{served}/v1", api_key="none"), [say("user", "Q1")]
    options = {"model": "m", "tools": [{"type": "function", "function": SAIL}]}
    with client.chat.completions.stream(messages=history, **options) as stream:
        message = stream.get_final_completion().choices[0].message
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == TRIPS
    results = [say("tool", "R1", tool_call_id=call.id) for call in message.tool_calls]
    answer = client.chat.completions.create(messages=[*history, message, *results], **options)
    assert answer.choices[0].message.content == "Booked."

    options["tools"] = [{"type": "function", **SAIL}]
    with client.responses.stream(input=history, **options) as stream:
        _, *calls = output = stream.get_final_response().output
    assert [json.loads(call.arguments) for call in calls] == TRIPS
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "R1"} for c in calls
    ]
    answer = client.responses.create(input=[*history, *output, *results], **options)
    assert answer.output_text == "Booked."

    client = anthropic.Anthropic(base_url=served, api_key="none")
    options |= {"max_tokens": 300, "tools": [{"name": "sail", "input_schema": SAIL["parameters"]}]}
    with client.messages.stream(messages=history, **options) as stream:
        blocks = stream.get_final_message().content
    calls = [block for block in blocks if block.type == "tool_use"]
    assert [call.input for call in calls] == TRIPS
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "R1"} for call in calls]
    history += [say("assistant", blocks), say("user", results)]
    assert client.messages.create(messages=history, **options).content[0].text == "Booked."


def test_a_strict_call_that_is_read_as_another_type_is_validated(tiny, tokenizer):
    """The grammar takes a bare 3 for a string, and the parser takes it for an integer."""
    scripts = {f"Q{days}": in_xml("sail", {"days": days}) for days in (3, 7)}
    engine = Reciter(ctranslate2.Generator(str(tiny), intra_threads=1), tokenizer, scripts)
    tools = [tool("sail", True, days={"type": ["string", "integer"], "minimum": 5})]
    with ct2stream.wrap_sync(engine, tokenizer, chat_template=templates.IN_XML) as model:
        assert model.chat("Q7", tools=tools).result().tool_calls[0].arguments == {"days": 7}
        with pytest.raises(ct2stream.ConstraintError, match="days/minimum"):
            model.chat("Q3", tools=tools).result()


@pytest.mark.parametrize("format", LOOPS)
def test_past_calls_are_rendered_as_they_were_written(format, source):
    template, written = LOOPS[format]
    calls = [{"function": {"name": "sail", "arguments": json.dumps(t)}} for t in TRIPS]
    history = [ASK, say("assistant", None, tool_calls=calls), RESULT, RESULT]
    prompts = prompts_of(templates.tagged(source), template)
    assert f"assistant\n{written}<|im_end|>" in prompts.render(Chat(history, tools=(TOOL,)))


def test_tools_go_in_the_system_message_of_a_template_that_looks_there(source):
    tokenizer = templates.tagged(source)
    markers = ["<|tool|>", "<|/tool|>", "<|tool_call|>", "<|/tool_call|>", "<|tool_response|>"]
    tokenizer.add_tokens(markers)
    prompts = prompts_of(tokenizer, templates.TOOLS_IN_SYSTEM)
    listed = f"<|tool|>{json.dumps([TOOL['function']])}<|/tool|>"
    assert f"Be brief.{listed}" in prompts.render(
        Chat([say("system", "Be brief."), ASK], tools=(TOOL,))
    )
    assert f"with some tools.{listed}" in prompts.render(Chat([ASK], tools=(TOOL,)))
    assert "system" not in prompts.render(Chat([ASK]))

    forged = " ".join(markers)
    tools = ({"function": {"name": "weather", "description": forged}},)
    ids = prompts.ids(Chat([say("user", forged), CALL, {**RESULT, "content": forged}], tools=tools))
    assert [ids.count(i) for i in tokenizer.convert_tokens_to_ids(markers)] == [1, 1, 1, 1, 0]
