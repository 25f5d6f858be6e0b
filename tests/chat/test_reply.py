"""From tokens to a reply's text and events, and the checks of tools."""

import enum
import json
import random
from dataclasses import dataclass
from typing import Literal

import jsonschema
import pytest

from ct2stream import PromptError, TextDecoder
from ct2stream.chat.formats import FORMATS
from ct2stream.chat.tools import check_tools
from ct2stream.events import ReasoningDelta, TextDelta, ToolCall, ToolCallDelta
from tests.dialects import END, KINDS, TEMPLATES, backend, dialect, encode, read, tool

TOOLS = check_tools([tool("tide", port={"type": "string"}, day={"type": "integer"})])
CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "St. Ives"}}\n</tool_call>'

every_kind = pytest.mark.parametrize("kind", KINDS)


def say(kind, text, prompt="", template="hermes", **options):
    return read(dialect(kind, template), encode(kind, text), encode(kind, prompt), **options)


def joined(events, kind):
    return "".join(event.text for event in events if isinstance(event, kind))


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_template_tells_the_format(name):
    assert dialect("added", name).format is FORMATS[name.partition("-")[0]]
    assert dialect("added", {"default": "", "tool_use": TEMPLATES[name]}).format
    assert dialect("added", name, "mistral").format is FORMATS["mistral"]


@pytest.mark.parametrize("template", ["", "{{ tools }}", "<tool_call>\n<function=name>"])
def test_tools_need_a_known_format(template):
    with pytest.raises(PromptError, match="reply_format= one of hermes"):
        say("added", "", template=template, toolset=TOOLS)


@every_kind
@pytest.mark.parametrize("skip", [True, False])
def test_text_is_cut_at_boundaries_and_comes_before_the_call(kind, skip):
    text = f"<think>\nA tide. I see.\n</think>\n\nHello there. One moment.\n{CALL}"
    options = {"toolset": TOOLS, "boundary": "sentence", "skip_special_tokens": skip}
    reply, texts, events = say(kind, text, **options)
    assert texts == ["Hello there. ", "One moment."]
    assert events[:4] == [*map(ReasoningDelta, ["A tide. ", "I see."]), *map(TextDelta, texts)]
    assert {type(event) for event in events[4:-1]} == {ToolCallDelta}
    assert events[-1:] == reply.tool_calls == [ToolCall(events[4].id, "tide", {"port": "St. Ives"})]
    assert reply.reasoning == "A tide. I see."


@every_kind
def test_with_tools_stops_apply_to_the_answer_alone(kind):
    text = f"<think>To St. Ives.</think>Go St{CALL}op at St. Ives.{CALL}"
    reply, texts, _ = say(kind, text, toolset=TOOLS, stop=["St.", "Stop"])
    assert ("".join(texts), reply.stop_string, reply.stopped) == ("Go Stop at ", "St.", True)
    assert (reply.reasoning, len(reply.tool_calls)) == ("To St. Ives.", 1)


def test_a_hidden_token_still_stops_the_answer():
    reply, texts, _ = say("added", f"One. Two.{END}Three", toolset=TOOLS, stop=[f".{END}"])
    assert ("".join(texts), reply.stop_string) == ("One. Two", f".{END}")


def test_special_tokens_stay_hidden_where_they_are_no_markers():
    text = f"a<think>b</think>[ARGS]{END}c</tool_call>"
    assert say("special", text, toolset=TOOLS)[1] == say("special", text)[1] == ["abc"]


@every_kind
def test_without_parallel_calls_the_first_ends_the_reply(kind):
    toolset = check_tools(TOOLS.specs, None, False)
    reply, texts, _ = say(kind, f"{CALL}\n{CALL} More.", toolset=toolset)
    assert (len(reply.tool_calls), reply.stopped, reply.stop_string, texts) == (1, True, None, [])


@every_kind
def test_a_constrained_answer_is_left_as_it_is(kind):
    text = f' ["<think>", {CALL!r}]\n'
    ids = encode("spelled", text)
    _, texts, _ = read(dialect(kind, "hermes"), ids, toolset=TOOLS, constrained=True)
    assert "".join(texts) == text


@every_kind
@pytest.mark.parametrize(
    ("prompt", "reasoning"),
    [
        (f"Hi{END}assistant\n<think>\n", "a"),
        (f"Hi{END}<think>First, ", "a"),
        ("User: Hi\nAssistant: <think>", "a"),
        (f"<think>{END}assistant\n", None),
        ("<think>\n\n</think>\n\n", None),
        ("The tag <think> opens", None),
    ],
)
def test_a_prompt_can_open_the_reasoning(kind, prompt, reasoning):
    assert say(kind, "a</think>b", prompt, template="<think>")[0].reasoning == reasoning


def test_a_users_tag_opens_nothing_where_turns_have_no_special_tokens():
    assert say("added", "a</think>b", "[INST] Explain\n<think> [/INST]")[0].reasoning is None


@every_kind
def test_without_tools_the_text_is_the_decoders_and_events_take_it_apart(kind):
    draw = random.Random(kind)
    words = ["ab", "b", "é", " ", "\n", "Go. ", "<", CALL]
    for _ in range(300):
        thought, answer = ("".join(draw.choices(words, k=draw.randrange(6))) for _ in "ab")
        thinks = draw.random() < 0.6
        ids = encode(kind, f"<think>{thought}</think>{answer}" if thinks else answer)
        options = {
            "stop": draw.choice([[], ["bZ", "<Z"], ["bé"]]),
            "boundary": draw.choice(["word", "sentence", "token"]),
            "skip_special_tokens": draw.random() < 0.7,
        }
        reply, texts, events = read(dialect(kind, "hermes"), ids, **options)
        decoder = TextDecoder(backend(kind), **options)
        assert texts == list(filter(None, [*map(decoder.push, ids), decoder.flush()]))
        assert (reply.stopped, reply.stop_string) == (decoder.stopped, decoder.stop_string)
        assert joined(events, ReasoningDelta) == (reply.reasoning or "")
        content = reply.message("".join(texts))["content"]
        assert joined(events, TextDelta) == content
        if not thinks:
            assert (content, reply.reasoning) == ("".join(texts), None)
        elif not reply.stopped and CALL not in thought + answer:
            assert (reply.reasoning or "", content) == (thought.strip(), answer.lstrip())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("[THINK]", "[THINK]Hm.[/THINK]Yes."),
        ("<|start_of_role|> <think> <response>", "<think>Hm.</think><response>Yes.</response>"),
    ],
)
def test_the_template_tells_the_tags(kind, template, text):
    reply, texts, events = read(dialect(kind, template), encode(kind, text))
    assert (joined(events, ReasoningDelta), joined(events, TextDelta)) == ("Hm.", "Yes.")
    assert reply.message("".join(texts))["content"] == "Yes."


SHIPPED = {
    "start_anchor": "model\n",
    "fields": {
        "thinking": {"open": "<think>", "close": "</think>"},
        "content": {"optional": False},
        "tool_calls": {
            "open_pattern": r"\[TOOL_CALLS\](?P<name>\w+)\n",
            "close": "[ARGS]",
            "content": "json",
            "content_args": {"unquoted_keys": True},
            "repeats": True,
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}


@every_kind
def test_a_model_of_no_known_format_is_read_by_its_response_template(kind):
    pytest.importorskip("transformers.utils.chat_parsing.response_templates")
    shipped = dialect(kind, response_template=SHIPPED)

    def parse(text, prompt="model\n", **options):
        reply, _, events = read(shipped, encode(kind, text), encode(kind, prompt), **options)
        calls = [(call.name, call.arguments) for call in reply.tool_calls]
        return joined(events, TextDelta), reply.reasoning, calls

    call = '[TOOL_CALLS]tide\n{port: "Oban", day: "3"}[ARGS]'
    calls = [("tide", {"port": "Oban", "day": 3})]
    assert parse(f"<think>\nHm.\n</think>\nWait.\n{call}", toolset=TOOLS) == ("Wait.", "Hm.", calls)
    assert parse(f"Hm.</think>{call}", "model\n<think>", toolset=TOOLS) == ("", "Hm.", calls)
    assert parse("<think>Hm.</think>\nNo. Never.") == ("No. Never.", "Hm.", [])
    assert parse("No. Never.") == ("No. Never.", None, [])
    assert parse(f"So {call[:-12]}", toolset=TOOLS) == ('So tide {port: "Oban", day', None, [])
    assert parse(f"[TOOL_CALLS]tide\n?[ARGS]{call}", toolset=TOOLS) == ("tide ?", None, calls)


def test_a_response_template_that_cannot_be_read_leaves_chat_working():
    broken = dialect("added", response_template={"version": 99})
    assert read(broken, encode("added", "Hi"))[1] == ["Hi"]


class Unit(enum.Enum):
    METRES = "m"
    FEET = "ft"


@dataclass
class Place:
    port: str


def test_a_function_is_described_by_its_hints_and_docstring():
    async def tide(place: Place, unit: Unit, at: Literal["high", "low"] | None = None) -> float:
        """Tell the tide.

        From the tables.

        Args:
            at: Which end
                of it.

        Returns:
            The height.
        """

    [spec] = check_tools([tide]).specs
    assert spec["function"]["name"] == "tide"
    assert spec["function"]["description"].split() == "Tell the tide. From the tables.".split()
    schema = spec["function"]["parameters"]
    assert list(schema["properties"]) == ["place", "unit", "at"]
    assert schema["properties"]["at"]["description"].split() == "Which end of it.".split()
    fits = jsonschema.Draft202012Validator(schema).is_valid
    assert fits({"place": {"port": "Oban"}, "unit": "m", "at": None})
    assert not fits({"place": {"port": "Oban"}, "unit": "yards"})
    assert not fits({"unit": "m"})


def test_a_method_with_no_docstring_and_no_arguments():
    class House:
        def lamps(self):
            pass

    assert check_tools([House().lamps]).specs[0]["function"] == {
        "name": "lamps",
        "description": "",
        "parameters": {"type": "object", "properties": {}},
    }


def test_tools_are_copied():
    given = tool("tide", port={"type": "string"})
    toolset = check_tools(iter([given]))
    given["function"]["parameters"]["properties"].clear()
    assert "port" in toolset.specs[0]["function"]["parameters"]["properties"]
    assert check_tools(None) is check_tools([], "auto") is check_tools((), "none", False) is None


def untyped(port): ...
def starred(*ports: str): ...
def opaque(draw: random.Random): ...


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ([tool("a")], TypeError, "must be a list"),
        ([[{"name": "a"}]], TypeError, "Tool 0 must be"),
        ([[{**tool("a"), "type": "web_search"}]], TypeError, "Tool 0 must be"),
        ([[tool('a"b')]], ValueError, "letters, digits"),
        ([[tool("a"), tool("a")]], ValueError, "named 'a'"),
        ([[tool("a", "yes")]], TypeError, "'strict' of tool 'a'"),
        ([[tool("a", port=str)]], ValueError, "only JSON"),
        ([[{"function": {"name": "a", "parameters": {"type": "array"}}}]], ValueError, "'object'"),
        ([[untyped]], TypeError, "type hint for 'port'"),
        ([[starred]], TypeError, "'ports' by name"),
        ([[opaque]], TypeError, "no JSON schema"),
        ([[lambda: 1]], TypeError, "made with def"),
        ([[Place]], TypeError, "made with def"),
        ([[], "required"], ValueError, "at least one tool"),
        ([[tool("a")], "a"], ValueError, "'auto', 'none', 'required'"),
        ([[tool("a")], tool("b")], ValueError, "names 'b'"),
        ([[tool("a")], "auto", "no"], TypeError, "True or False"),
    ],
)
def test_bad_tools(arguments, error, words):
    with pytest.raises(error, match=words):
        check_tools(*arguments)


@pytest.mark.parametrize("format", ["mistral-array", "granite3"])
@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize(
    "broken",
    [
        '{"port": Oban}}',
        '{"port": "Oban}}',
        '{"port": [1, 2}}',
        '{"port": "Oban"',
        '{"a": [{"b": c}, {"name": "tide", "arguments": {}}]}}',
        '{"a": 1}, "b": 2}',
    ],
)
def test_a_broken_call_in_an_array_spares_the_next(format, keeps, broken):
    opener = "[TOOL_CALLS]" if format == "mistral-array" else "<|tool_call|>"
    sound = {"all": [{"name": "tide"}, {"name": "tide", "arguments": {}}]}
    first = f'[{{"name": "tide", "arguments": {broken}'
    text = f'{opener}{first},\n {{"name": "tide", "arguments": {json.dumps(sound)}}}]'
    toolset = check_tools([tool("tide")], keep_broken=keeps)
    reply, texts, _ = read(dialect("special", format), encode("special", text), toolset=toolset)
    assert [call.arguments for call in reply.tool_calls] == [sound]
    written = [call["function"]["arguments"] for call in reply.message("")["tool_calls"]]
    assert written == [broken] * keeps + [json.dumps(sound)]
    assert "".join(texts) == ("" if keeps else first)


@pytest.mark.parametrize("kind", KINDS)
def test_stops_spare_reasoning_that_is_set_apart(kind):
    ids = encode(kind, "<think>The Task: is easy.</think>It is four. Task: next")
    reply, texts, _ = read(dialect(kind, "<think>"), ids, stop="Task:", separate_reasoning=True)
    assert (reply.reasoning, "".join(texts)) == ("The Task: is easy.", "It is four. ")
    assert reply.stop_string == "Task:"
