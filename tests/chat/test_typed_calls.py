"""Calls whose arguments are not JSON, in Qwen's XML and Llama's Python, and Phi-4-mini's calls."""

import json
import random
from typing import Any, Literal

import jsonschema
import pydantic
import pytest

from ct2stream import ConstraintError, ReplyParser, TextDelta, ToolCall
from ct2stream.chat import parameters
from ct2stream.chat.scanner import Scanner
from ct2stream.chat.tools import check_tools
from tests.chat.test_parser import at_every_split, folded, parse
from tests.constraints.test_tool_grammar import (
    ANSWER,
    LYON,
    OBAN,
    PORT,
    Request,
    text_tool,
    written,
)
from tests.dialects import KINDS, dialect, encode, in_python, in_xml, read, tool

both_formats = pytest.mark.parametrize("format", ["qwen3_coder", "pythonic"])
STRING, INTEGER, NULL = ({"type": name} for name in ("string", "integer", "null"))
SAME = object()  # the value is the text itself


class Crew(pydantic.BaseModel):
    size: int
    mates: list["Crew"] = []


def sail(
    code: str,
    days: int,
    knots: float,
    night: bool,
    note: str | None,
    berth: int | str,
    level: Literal["None", "1"] | None,
    stops: list[str],
    cargo: str | list[int],
    crew: Crew | None,
    other: Any | None,
):
    """Plan a trip."""


SAIL = check_tools([sail]).specs


def with_parameters(parameters, strict=None):
    function = {"name": "sail", "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        *[("code", text, text) for text in ("123", "true", "None", "[1]", '"a"', "", "\n a\\n\n")],
        ("code", "<function>\n<parameter>a</parameter>\n</function>\n<b>", SAME),
        ("code", "Write </parameter> or <tool_call>.", SAME),
        ("code", f"Write:\n{in_xml('sail', {'days': 1, 'code': 2})}", SAME),
        ("code", "Write:\n<parameter=key>\nvalue\n</parameter>\nand so on.", SAME),
        ("days", "3", 3),
        ("days", " 03 ", 3),
        ("days", "2.0", 2),
        ("days", "2.5", 2.5),
        ("knots", "2.0", 2.0),
        ("code", "a\r", SAME),
        ("days", "three", "three"),
        ("days", "None", None),
        ("knots", "-2.5e1", -25.0),
        ("knots", "NaN", "NaN"),
        ("knots", "1e999", "1e999"),
        ("night", "True", True),
        ("night", "false", False),
        ("note", "None", None),
        ("note", "null", None),
        ("note", "None of them", SAME),
        ("note", "12", "12"),
        ("berth", "12", 12),
        *[("berth", text, text) for text in ("007", "+44", "1.5", "true")],
        ("level", "None", "None"),
        ("level", "1", "1"),
        ("level", "null", None),
        ("stops", '["1", "</parameter>"]', ["1", "</parameter>"]),
        ("stops", "['a', 'b',]", ["a", "b"]),
        ("cargo", "[1, 2]", [1, 2]),
        ("cargo", "[1] and more", SAME),
        ("crew", "{'size': 2, 'x': (True, None)}", {"size": 2, "x": [True, None]}),
        ("other", '{"a": 1}', {"a": 1}),
        ("unlisted", "2", 2),
        ("unlisted", "two", "two"),
    ],
)
def test_a_value_in_xml_has_its_parameters_type(key, text, value):
    value = text if value is SAME else value
    found = at_every_split("qwen3_coder", in_xml("sail", {key: text}), tools=SAIL)
    assert json.dumps(found) == json.dumps(["", "", [["sail", {key: value}]]])


@pytest.mark.parametrize("closer", ["</parameter>\r\n", ""])
def test_xml_may_have_crlf_line_ends(closer):
    text = in_xml("sail", {"code": "a\nb", "days": 2, "note": "c"}).replace("\n", "\r\n")
    found = at_every_split("qwen3_coder", text.replace("</parameter>\r\n", closer), tools=SAIL)
    assert list(found) == ["", "", [("sail", {"code": "a\r\nb", "days": 2, "note": "c"})]]


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("code='123'", "123"),
        ("code=02134", "02134"),
        ("code=None", None),
        (r"""code='it\'s "\x41\101\u00e9\U0001F375" \d\n'""", 'it\'s "AAé🍵" \\d\n'),
        (r'code = "\ud83c\udf75"', "🍵"),
        ('code="""a "b"\n)]"""', 'a "b"\n)]'),
        ("code=''", ""),
        (r"code='s/a\/b/\7\8'", "s/a\\/b/\a\\8"),
        (r'code="a\/b"', "a/b"),
        ("days='2'", 2),
        ("days=2.0", 2),
        ("days='two'", "two"),
        ("days=1_000,", 1000),
        ("knots=-.5", -0.5),
        ("night=True", True),
        ("night='false'", False),
        ("note='None'", "None"),
        ("berth='12'", "12"),
        ("berth=12", 12),
        ("berth=007", "007"),
        ("other={1: 'a', None: 'b'}", {"1": "a", "null": "b"}),
        ("stops=('a', \"b\")", ["a", "b"]),
        ("stops=\"['a']\"", ["a"]),
        ("crew={'size': 2, 'x': [None, null, {}]}", {"size": 2, "x": [None, None, {}]}),
    ],
)
def test_a_value_in_python_has_its_parameters_type(argument, value):
    found = at_every_split("pythonic", f"[sail({argument})]", tools=SAIL)
    key = argument.partition("=")[0].strip()
    assert json.dumps(found) == json.dumps(["", "", [["sail", {key: value}]]])


@pytest.mark.parametrize(
    ("parameters", "value"),
    [
        ({"properties": {"a": {"$ref": "#/$defs/a~1b"}}, "$defs": {"a/b": STRING}}, "1"),
        ({"$ref": "#/$defs/A", "$defs": {"A": {"properties": {"a": {"allOf": [STRING]}}}}}, "1"),
        ({"oneOf": [{"properties": {"b": INTEGER}}, {"properties": {"a": STRING}}]}, "1"),
        ({"properties": {"a": {"$ref": "#/anyOf/0"}}, "anyOf": [STRING]}, "1"),
        ({"additionalProperties": STRING}, "1"),
        ({"patternProperties": {"^a": STRING}}, "1"),
        ({"properties": {"a": {"type": ["string", "null"]}}}, "1"),
        ({"properties": {"a": {"enum": ["1", "2"]}}}, "1"),
        ({"properties": {"a": {"$ref": "#/properties/a"}}}, 1),
        ({"properties": {"a": {"type": {}, "$ref": 3, "anyOf": 4}}}, 1),
        ({"properties": ["a"]}, 1),
    ],
)
@both_formats
def test_a_type_is_found_in_any_schema(format, parameters, value):
    events = parse(format, [written(format, ("sail", {"a": 1}))], [with_parameters(parameters)])
    assert events[-1].arguments == {"a": value}


ONE, EMPTY = ("tide", {"a": 1}), ("tide", {})
XML, JSON = in_xml(*ONE), '{"name": "tide", "arguments": {"a": 1}}'
FUNCTION = XML.removeprefix("<tool_call>\n").removesuffix("\n</tool_call>")


@pytest.mark.parametrize(
    ("format", "text", "content", "calls"),
    [
        ("qwen3_coder", f"Wait.\n\n{XML}\n{in_xml(*EMPTY)}\nDone.", "Wait.\n\nDone.", [ONE, EMPTY]),
        ("qwen3_coder", XML.replace("\n", ""), "", [ONE]),
        ("qwen3_coder", f"Wait.\n{FUNCTION}\n</tool_call>", "Wait.", [ONE]),
        ("qwen3_coder", f"<tool_call>{FUNCTION}\n{FUNCTION}", "", [ONE, ONE]),
        ("qwen3_coder", XML.replace("</function>\n", ""), "", [ONE]),
        (
            "qwen3_coder",
            in_xml("tide", {"a": 1, "b": "x"}).replace("</parameter>\n", ""),
            "",
            [("tide", {"a": 1, "b": "x"})],
        ),
        ("qwen3_coder", f"<tool_call>{FUNCTION[:-12]}", FUNCTION[:-12], []),
        ("qwen3_coder", f"{FUNCTION[:30]}Run {XML}.", f"{FUNCTION[:30]}Run \n{FUNCTION}\n.", []),
        ("qwen3_coder", in_xml("tide", {"a": "[x]"}) + XML, "", [("tide", {"a": "[x]"}), ONE]),
        ("qwen3_coder", f"<tool_call><function=tide>So{XML}", "<function=tide>So", [ONE]),
        ("qwen3_coder", "Use <function=f> or <function=", "Use <function=f> or <function=", []),
        ("pythonic", " [\n tide(a=1),\n tide(),\n]\n[tide()] So.", "So.", [ONE, EMPTY, EMPTY]),
        ("pythonic", "Wait. <|python_tag|>[tide(a=1)", "Wait.", [ONE]),
        ("pythonic", "[tide(a=1]", "", [ONE]),
        ("pythonic", "[tide(a=1), tide(a=1", "tide(a=1", [ONE]),
        ("pythonic", "[tide(a=1), moon(), tide()]", "moon()", [ONE, EMPTY]),
        ("pythonic", "[tide(a=x), tide(a=1)]", "[tide(a=x)", [ONE]),
        ("pythonic", JSON.replace("arguments", "parameters"), "", [ONE]),
        ("llama3", "[tide(a=1), tide()]", "", [ONE, EMPTY]),
        ("phi4_mini", f"<|tool_call|>[{JSON}, {JSON}]<|/tool_call|>", "", [ONE, ONE]),
        ("phi4_mini", f"<|tool_call|>{JSON}<|/tool_call|>" * 2, "", [ONE, ONE]),
        ("phi4_mini", f"Wait. functools[{JSON}]", "Wait.", [ONE]),
        ("phi4_mini", f'functools[{{"a": 1}}, {JSON}]', 'functools[{"a": 1}', [ONE]),
        ("phi4_mini", "import functools; functools[0]", "import functools; functools[0]", []),
    ],
)
def test_what_models_write(format, text, content, calls):
    assert at_every_split(format, text) == (content, "", calls)


@pytest.mark.parametrize(
    "text",
    [
        "[tide](https://example.com)",
        "[tide()](https://example.com)",
        "[1, 2, 3]",
        "[tide (the sea), note]",
        "[tide(1), tide(2)]",
        "[print(a=1)]",
        "Write [tide(a=1)].",
        "[note(a=x, b='), tide(a=1)')]",
        "[note(a=x, b=[f(), tide(a=1)])]",
        "[note(a=x)] or, tide(a=1)",
        "[note(a='\\ud800')]",
        "[note(a='\\xZ')]",
        "[note(a={1, 2})]",
    ],
)
def test_what_only_looks_like_a_python_call_is_text(text):
    assert at_every_split("llama3", text) == (text, "", [])


def test_a_python_call_that_nests_too_deeply_is_text():
    text = f"[note(a={'[' * 150}{']' * 150})]"
    assert folded(parse("llama3", text)) == (text, "", [])


def test_a_string_in_xml_ends_at_a_listed_parameter_if_its_tag_is_left_out():
    arguments = {"code": "Write:\n<parameter=key>", "a b": "c"}
    text = in_xml("sail", arguments).replace("</parameter>\n", "")
    tools = [tool("sail", **dict.fromkeys(arguments, STRING))]
    assert at_every_split("qwen3_coder", text, tools=tools) == ("", "", [("sail", arguments)])


def test_no_call_is_made_that_a_broken_one_quotes_in_reasoning():
    thought = f"<tool_call><function=note><parameter=text>Run {XML}"
    assert at_every_split("qwen3_coder", f"<think>{thought}") == ("", thought, [])
    assert at_every_split("qwen3_coder", f"<think>{thought}</think>{XML}") == ("", thought, [ONE])


@pytest.mark.parametrize("start", ["[1", "[tide]", "[tidy", "[tide(the sea"])
def test_text_is_held_only_while_it_may_be_a_call(start):
    assert ReplyParser("pythonic", tools=[tool("tide")]).push(start) == [TextDelta(start)]


@pytest.mark.parametrize(
    ("format", "steps"),
    [
        (
            "qwen3_coder",
            {
                "<tool_call>\n<function=sail>\n<parameter=note>\n": '{"note": ',
                'No "w': '"No \\"w',
                "ay\n": "ay",
                "out\n</parameter>\n<parameter=stops>\n": '\\nout", "stops": ',
                '["a': '["a',
                '"]\n</parameter>\n<parameter=days>\n1': '"], "days": ',
                "2\n</parameter>\n</function>\n</tool_call>": "12}",
            },
        ),
        (
            "pythonic",
            {"[sail(note='No": '{"note": "No', ' "w': ' \\"w', "', days=1": '", "days": '}
            | {"2, stops=['a": '12, "stops": ["a', "'])": '"]}'},
        ),
    ],
)
def test_arguments_stream_as_json(format, steps):
    parser = ReplyParser(format, tools=SAIL)
    for text, piece in steps.items():
        events = parser.push(text)
        assert events[0].arguments == piece
    assert isinstance(events[1], ToolCall)


@both_formats
def test_a_kept_call_that_is_cut_loses_no_word_and_never_looks_whole(format):
    arguments = {"code": "Alpha", "stops": ["Bravo"], "berth": "Charlie", "days": 4242}
    ids = encode("added", written(format, ("sail", arguments), ("sail", {"code": "Delta"})))
    speech, toolset = dialect("added", format), check_tools(SAIL, keep_broken=True)
    for count in range(len(ids) + 1):
        reply, texts, _ = read(speech, ids[:count], toolset=toolset)
        message = reply.message("".join(texts))
        for word in ("Alpha", "Bravo", "Charlie", "4242", "Delta"):
            assert str(message).count(word) == speech._vocabulary.text(ids[:count]).count(word)
        for call in message.get("tool_calls", [])[len(reply.tool_calls) :]:
            with pytest.raises(ValueError):
                json.loads(call["function"]["arguments"])
    assert len(reply.tool_calls) == 2


def test_a_kept_broken_call_in_python_spares_the_next():
    toolset = check_tools([tool("tide")], keep_broken=True)
    ids = encode("added", "[tide(a=(1, x), b='), tide()'), tide(a=1)]")
    reply, texts, _ = read(dialect("added", "pythonic"), ids, toolset=toolset)
    sent = [call["function"]["arguments"] for call in reply.message("")["tool_calls"]]
    assert (texts, sent) == ([], ["{\"a\": [1, x), b='), tide()')", '{"a": 1}'])


@pytest.mark.parametrize(
    ("format", "head", "unit"),
    [
        ("qwen3_coder", "<tool_call><function=note><parameter=text>", "a\n</parameter> "),
        ("qwen3_coder", "<tool_call><function=note><parameter=any>", " \n"),
        ("qwen3_coder", "", "<tool_call><function=note><parameter=text>a"),
        ("qwen3_coder", "", "<function=note><parameter=text>a"),
        ("qwen3_coder", "<think>", "<tool_call><function=note><parameter=text>a"),
        ("qwen3_coder", "<think>", "<tool_call><function=note><parameter=text>a</function>"),
        ("pythonic", "[note(text='", "a\\'"),
        ("pythonic", "[note(a=[", "(1, 2), "),
        ("pythonic", "[", "note(a=x), "),
    ],
)
def test_the_work_is_linear(format, head, unit, monkeypatch):
    """Counted as the times that the scanner looks at what comes next, so no clock is needed."""
    looks, sees, peek = [], Scanner.sees, Scanner.peek
    monkeypatch.setattr(Scanner, "sees", lambda *a, **k: looks.append(1) or sees(*a, **k))
    monkeypatch.setattr(Scanner, "peek", lambda *a: looks.append(1) or peek(*a))
    parse(format, [head, *[unit] * 300])
    assert len(looks) < 4 * len(head + unit * 300)


SHORT = {"type": "string", "minLength": 1, "maxLength": 3}
PROPERTIES = {
    "code": {"type": "string", "pattern": "^[0-9]{2}$|^a/b$"},
    "days": {"type": "integer", "minimum": 1, "maximum": 9},
    "night": {"type": "boolean"},
    "note": {"anyOf": [SHORT, NULL]},
    "port": {"$ref": "#/$defs/Port"},
    "mixed": {"enum": ["1", 2, True]},
    "stops": {"type": "array", "items": {"$ref": "#/$defs/Port"}, "maxItems": 2},
    "cargo": {"anyOf": [SHORT, {"type": "array", "items": {"const": 1}, "maxItems": 1}]},
    "never": False,
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["days"], "$defs": {"Port": PORT}}


@both_formats
def test_a_strict_call_keeps_to_its_schema(format, caplog):
    request = Request("added", format, "required", [with_parameters(SCHEMA, True)])
    good = {"code": "12", "days": 2, "night": True, "note": None, "port": "Cork", "mixed": 2}
    good |= {"stops": ["Oban"], "cargo": [1]}
    for arguments in (good, {"days": 1}, {"days": 1, "note": "a\n", "cargo": "é"}):
        text = written(format, ("sail", arguments))
        assert request.allows(text)
        assert request.read(encode("added", text)) == ("", [("sail", arguments)])
    faults = {"code": "123", "days": 0, "night": "x", "note": "long", "port": "Lyon", "mixed": 3}
    for key, value in [*faults.items(), ("stops", [1]), ("cargo", [2]), ("never", 1), ("new", 1)]:
        assert not request.allows(written(format, ("sail", {**good, key: value}))), key
    assert not request.allows(written(format, ("sail", {"code": "12"})))
    draw = random.Random(format)
    for _ in range(10):
        text, calls = request.read(request.wander(draw))
        assert calls and not text
        for _, arguments in calls:
            jsonschema.validate(arguments, SCHEMA)
    assert not caplog.text


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({**STRING, "maxLength": 100}, ["", "<b>é</b>\n" * 11], ["a" * 101]),
        ({**STRING, "minLength": 30, "maxLength": 2000}, ["a" * 30, "Dear Ann,\n\n" * 3], [""]),
        ({**STRING, "minLength": 1, "maxLength": 2000}, ["<b>\n</b>"], [""]),
        ({**STRING, "pattern": "^.{1,2000}$"}, ["a <b>"], ["a\nb"]),
        ({"anyOf": [{**STRING, "minLength": 5}, INTEGER]}, [12, "12 feet"], [""]),
        ({"anyOf": [{**STRING, "pattern": "[0-9]{4}"}, NULL]}, [None, "in 1999"], ["a"]),
        ({"anyOf": [{**STRING, "pattern": "@"}, {"type": "boolean"}]}, [True, "a@b"], ["a"]),
        ({"anyOf": [{**STRING, "pattern": "x", "maxLength": 50}, INTEGER]}, [12, "1x"], ["a"]),
        ({"anyOf": [{**STRING, "minLength": 9, "maxLength": 50}, NULL]}, [None], [""]),
        ({"anyOf": [{**STRING, "maxLength": 2}, NULL, INTEGER]}, [None, 1234, "ab"], ["abc"]),
        ({"anyOf": [{**STRING, "pattern": "x"}, {"type": "number"}]}, [-1.5, "1x"], ["a"]),
        ({"enum": ["1\n2", 2]}, ["1\n2", 2], [1]),
    ],
)
def test_a_bare_string_keeps_to_its_keywords(schema, good, bad):
    request = Request("added", "qwen3_coder", "required", [tool("sail", True, a=schema)])
    for value in good:
        text = in_xml("sail", {"a": value})
        assert request.allows(text), value
        assert request.read(encode("added", text)) == ("", [("sail", {"a": value})])
    assert not any(request.allows(in_xml("sail", {"a": value})) for value in bad)


def test_a_strict_call_in_python_may_use_pythons_words():
    request = Request("added", "pythonic", "required", [with_parameters(SCHEMA, True)])
    assert request.allows(f"[{in_python('sail', {'days': 1, 'night': False, 'note': None})}]")


@both_formats
def test_parameters_behind_a_reference_and_unlisted_ones(format):
    listed = {"properties": {"port": PORT}, "additionalProperties": INTEGER}
    given = with_parameters({"$ref": "#/$defs/A", "$defs": {"A": listed}}, True)
    request = Request("added", format, "required", [given])
    for arguments in ({}, {"a": 1}, {"port": "Oban", "a": 1, "ports": 2}):
        assert request.allows(written(format, ("sail", arguments)))
    for arguments in ({"port": 1}, {"a": "x"}, {"a": 1, "port": 1}):
        assert not request.allows(written(format, ("sail", arguments)))


@pytest.mark.parametrize(
    ("parameters", "place"),
    [
        ({"properties": {"a": {"type": "string", "format": "email"}}}, "#/properties/a/format"),
        ({"properties": {"a": {"type": "string", "pattern": "(^a|^b)"}}}, "#/properties/a/pattern"),
        (
            {"properties": {"a": STRING, "b": {**STRING, "minLength": 2}}},
            "#/properties/b/minLength",
        ),
        ({"minProperties": 1}, "#/minProperties"),
        ({"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, "which parameters go together"),
    ],
)
def test_what_a_grammar_for_xml_cannot_hold_is_named(parameters, place, caplog):
    request = Request("added", "qwen3_coder", "required", [with_parameters(parameters, True)])
    assert request.allows(in_xml("sail", {"a": "a"}))
    assert f"does not enforce '{place}'. The reply is validated" in caplog.text


@both_formats
@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"properties": {"a > b": STRING}}, "cannot write the parameter name 'a > b'"),
        ({"properties": {"a": False}, "required": ["a"]}, "no value can fit the parameter 'a'"),
        ({"properties": {f"a{n}": STRING for n in range(257)}}, "256 at most"),
        ({"enum": [1]}, "no object can fit"),
    ],
)
def test_what_cannot_be_written_stops_only_a_strict_tool(format, parameters, cause):
    with pytest.raises(ConstraintError, match=cause):
        Request("added", format, tools=[with_parameters(parameters, True)])
    request = Request("added", format, "required", [with_parameters(parameters)])
    assert request.allows(written(format, ("sail", {"any": [1]})))


@pytest.mark.parametrize("kind", KINDS)
def test_no_other_way_to_write_a_call_gets_round_a_grammar(kind):
    def without_opener(call):
        return in_xml(*call).removeprefix("<tool_call>\n")

    def as_functools(call):
        return written("phi4_mini", call).replace("<|tool_call|>", "functools")

    for format, write in [("qwen3_coder", without_opener), ("phi4_mini", as_functools)]:
        request = Request(kind, format)
        assert request.allows(f"So {write(OBAN)}") and not request.allows(f"So {write(LYON)}")
        assert not Request(kind, format, "none").allows(write(OBAN))
    for format, other in [("llama3", "pythonic"), ("pythonic", "llama3")]:
        for choice in ("auto", "none"):
            request = Request(kind, format, choice)
            assert request.allows("[tide](url)") and not request.allows(written(other, LYON))


def test_a_python_call_or_an_answer_that_is_a_list():
    """The tool's name starts as `true` does."""
    items = {"anyOf": [ANSWER, {"type": "boolean"}]}
    request = Request("added", "pythonic", json_schema={"type": "array", "items": items})
    for text in ("[]", "[true]", '[\n  {"name": "Cork"}\n]'):
        assert request.allows(text) and request.read(encode("added", text)) == (text, [])
    assert request.allows(written("pythonic", OBAN, OBAN))
    assert not request.allows(written("pythonic", LYON))


@pytest.mark.parametrize("kind", KINDS)
def test_a_string_in_xml_with_a_grammar_ends_at_its_tag(kind):
    request = Request(kind, "qwen3_coder", "required", [text_tool("say", regex="(?s).*End\n?")])
    for text in ("End", "End\n", "End\n<b>\nEnd"):
        assert request.allows(in_xml("say", {"input": text}))
    early = in_xml("say", {"input": "No"})
    assert not request.allows(early) and not request.allows(in_xml("say", {"input": f"{early}End"}))


@pytest.mark.parametrize("regex", ["(?s).*", "So[.]\\s?"])
def test_one_token_may_end_a_string_in_xml_and_start_its_tag(regex):
    request = Request("joined", "qwen3_coder", "required", [text_tool("say", regex=regex)])
    assert len(encode("joined", ".\n")) == 1
    assert request.allows(in_xml("say", {"input": "So."}))


@pytest.mark.parametrize("format", ["qwen3_coder", "pythonic"])
def test_a_calls_schema_is_walked_once_however_many_parameters_it_has(format, monkeypatch):
    entries, seen = parameters._entries, []
    monkeypatch.setattr(parameters, "_entries", lambda *a: seen.append(a[1]) or entries(*a))
    arguments = {f"p{n}": n for n in range(50)}
    schemas = {name: {"type": "integer"} for name in arguments}
    parser = ReplyParser(format, tools=[tool("f", **schemas)])
    text = in_xml("f", arguments) if format == "qwen3_coder" else f"[{in_python('f', arguments)}]"
    assert [*parser.push(text), *parser.flush()][-1].arguments == arguments
    assert seen.count("properties") == 1
