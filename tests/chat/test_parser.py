"""ReplyParser. The cases in reply_cases.json are model-written."""

import json
import random
import re
from dataclasses import replace
from pathlib import Path

import pytest

from ct2stream.chat.formats import format_named
from ct2stream.chat.parser import Parser, ReplyParser
from ct2stream.chat.scanner import Scanner
from ct2stream.events import ReasoningDelta, TextDelta, ToolCall, ToolCallDelta
from tests.dialects import in_python, in_xml, tool

CASES = json.loads((Path(__file__).parent / "reply_cases.json").read_text("utf-8"))
TOOLS = [tool("tide"), tool("note", text={"type": "string"})]


def parse(format, pieces, tools=TOOLS, **options):
    parser = ReplyParser(format, tools=tools, **options)
    return [event for piece in pieces for event in parser.push(piece)] + parser.flush()


def merged(events):
    """With neighbouring deltas joined, and without the ids, which are random."""
    result = []
    for event in events:
        last = result[-1] if result else None
        if isinstance(event, TextDelta | ReasoningDelta):
            assert event.text
            if type(last) is type(event):
                event = type(event)(result.pop().text + event.text)
        elif isinstance(event, ToolCallDelta) and getattr(last, "index", None) == event.index:
            event = replace(result.pop(), arguments=last.arguments + event.arguments)
        else:
            event = replace(event, id="")
        result.append(event)
    return result


def folded(events):
    """The answer, the reasoning and the calls. Each call must equal its deltas."""
    calls = [event for event in events if isinstance(event, ToolCall)]
    assert len({call.id for call in calls}) == len(calls)
    for call in calls:
        assert re.fullmatch("[A-Za-z0-9]{9}", call.id)
        deltas = [e for e in events if isinstance(e, ToolCallDelta) and e.id == call.id]
        assert {delta.name for delta in deltas} == {call.name}
        assert json.loads("".join(delta.arguments for delta in deltas)) == call.arguments
    return (
        "".join(event.text for event in events if isinstance(event, TextDelta)),
        "".join(event.text for event in events if isinstance(event, ReasoningDelta)),
        [(call.name, call.arguments) for call in calls],
    )


def at_every_split(format, text, **options):
    whole = parse(format, [text], **options)
    for pieces in [list(text), *([text[:at], text[at:]] for at in range(len(text) + 1))]:
        assert merged(parse(format, pieces, **options)) == merged(whole), pieces
    return folded(whole)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_case(case):
    format = case["format"].replace("think", "hermes")
    options = {"tools": case["tools"], "in_reasoning": "prompt_suffix" in case}
    content, reasoning, calls = found = at_every_split(format, case["output"], **options)
    assert folded(parse(format, case.get("pieces", [case["output"]]), **options)) == found
    if case["content"] is not None:
        assert content.split() == case["content"].split()
    assert reasoning == case["reasoning"]
    expected = case.get("optional_calls", []) + case["calls"]
    assert calls == [(call["name"], call["arguments"]) for call in expected]


CALL = '{"name": "tide", "arguments": {"a": 1}}'
BARE = CALL.replace("arguments", "parameters")
ONE = [("tide", {"a": 1})]


@pytest.mark.parametrize(
    ("format", "text", "content", "calls"),
    [
        ("hermes", f"Wait.\n<tool_call>\n{CALL}\n</tool_call>\n", "Wait.", ONE),
        ("hermes", f"A\n<tool_call>{CALL}</tool_call>\nB\n", "A\nB\n", ONE),
        ("hermes", f"A<tool_call>{CALL}</tool_call> B", "A B", ONE),
        ("hermes", "  indented\n\n", "  indented\n\n", []),
        ("hermes", "1 < 2 <tool", "1 < 2 <tool", []),
        ("hermes", f"<tool_call>{CALL}", "", ONE),
        ("hermes", f"<tool_call>{CALL}\n</tool_", "", ONE),
        ("hermes", f"<tool_call>{CALL}\n<tool_call>{CALL}", "", ONE * 2),
        ("hermes", f"<tool_call>{CALL[:-1]}\n</tool_call>", "", ONE),
        ("hermes", f"<tool_call>[{CALL}, {CALL}]</tool_call>", "", ONE * 2),
        ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "tide"}</tool_call>', "", ONE),
        ("hermes", '<tool_call>{"name": "tide", "arguments": "{\\"a\\": 1}"}', "", ONE),
        ("hermes", '<tool_call>{"name": "tide"}</tool_call>', "", [("tide", {})]),
        ("hermes", '<tool_call>{"name":"tide","arguments":null}', "", [("tide", {})]),
        ("hermes", '<tool_call>{"name":"n","arguments":{"a":"1\n2"}}', "", [("n", {"a": "1\n2"})]),
        ("hermes", "Use <tool_call>tags</tool_call> so.", "Use tags so.", []),
        ("hermes", '<tool_call>{"name": "tide"', '{"name": "tide"', []),
        (
            "hermes",
            f'<tool_call>{{"name": "tide}}</tool_call><tool_call>{CALL}</tool_call>',
            '{"name": "tide}',
            ONE,
        ),
        ("llama3", f" {BARE}\n{BARE};", "", ONE * 2),
        ("llama3", f'{{"type": "function", {BARE[1:]}', "", ONE),
        ("llama3", f"{BARE} Done.", "Done.", ONE),
        ("llama3", f"Write {BARE}", f"Write {BARE}", []),
        ("llama3", ' {"name": "tide"}', ' {"name": "tide"}', []),
        ("llama3", '<|python_tag|>search.call(q="x")', 'search.call(q="x")', []),
        ("mistral", '[TOOL_CALLS]tide[CALL_ID]a1b2c3d4e[ARGS]{"a": 1}', "", ONE),
        ("mistral", f'[TOOL_CALLS][{CALL[:-1]}, "id": "a1b2c3d4e"}}]', "", ONE),
        ("mistral", f'[TOOL_CALLS][{CALL}, {{"na', '{"na', ONE),
        ("mistral", f"[TOOL_CALLS][{CALL[:-1]}, {CALL} {CALL}]", "", ONE * 3),
        ("mistral", f'[TOOL_CALLS][{{"name": 1, "a": 2}}, {CALL}]', '[{"name": 1, "a": 2}', ONE),
        ("mistral", f"[TOOL_CALLS][{CALL}}}, {CALL}]", "", ONE * 2),
        ("mistral", "[TOOL_CALLS]No tool fits [1].", "No tool fits [1].", []),
        ("granite3", f"<|tool_call|>[{CALL},\n{CALL}]", "", ONE * 2),
        ("granite3", f"<tool_call>[{CALL}]", "", ONE),
        ("granite3", f"<|tool_call|><tool_call>[{CALL}]</tool_call>", "", ONE),
    ],
)
def test_what_models_really_write(format, text, content, calls):
    assert at_every_split(format, text) == (content, "", calls)


MARKED = f"<tool_call>\n{CALL}\n</tool_call>"


@pytest.mark.parametrize(
    ("format", "text", "expected"),
    [
        ("hermes", f"<think>Hm.\n{MARKED}\n", ("", "Hm.", ONE)),
        ("hermes", f"<think>{MARKED}\n{MARKED}", ("", "", ONE * 2)),
        ("hermes", f"<think>Say {MARKED}? No: {MARKED}", ("", f"Say {MARKED}? No:", ONE)),
        ("hermes", f"<think>Say {MARKED}\n</think>No.", ("No.", f"Say {MARKED}", [])),
        ("hermes", f"<think>{MARKED} or", ("", f"{MARKED} or", [])),
        ("hermes", f"<think>{MARKED[:-17]}", ("", MARKED[:-17], [])),
        ("hermes", "<think>A <tool_call></think>B", ("B", "A <tool_call>", [])),
        ("hermes", "[THINK]A[/THINK]<response>", ("[THINK]A[/THINK]<response>", "", [])),
        ("llama3", f"<think>Hm.<|python_tag|>{BARE}", ("", "Hm.", ONE)),
        ("mistral", '[THINK]Hm.[TOOL_CALLS]tide[ARGS]{"a": 1}', ("", "Hm.", ONE)),
        ("mistral", "[THINK]A </think>[/THINK] B [THINK]", ("B [THINK]", "A </think>", [])),
        ("qwen3_coder", f"<think>Hm.\n{in_xml(*ONE[0])}", ("", "Hm.", ONE)),
        ("pythonic", "<think>Hm.<|python_tag|>[tide(a=1)]", ("", "Hm.", ONE)),
        ("mistral", "<think>A</think>B", ("B", "A", [])),
        ("granite3", "<think>A</think> <response>\nB\n</response>\n", ("B", "A", [])),
        ("granite3", f"<think></think><response><|tool_call|>[{CALL}]</response>", ("", "", ONE)),
        ("granite3", "<response>B</response>", ("<response>B</response>", "", [])),
    ],
)
def test_reasoning_tags_and_the_calls_within_them(format, text, expected):
    assert at_every_split(format, text) == expected


@pytest.mark.parametrize(
    "arguments",
    [
        "{'a': 1}",
        "[1]",
        '"x"',
        '{"a": NaN}',
        '{"a": 1e999}',
        '{"a": "\\ud800"}',
        '{"a": 1}, "b": 2',
    ],
)
def test_a_broken_call_is_text(arguments):
    body = f'{{"name": "tide", "arguments": {arguments}}}'
    assert at_every_split("hermes", f"<tool_call>{body}</tool_call>") == (body, "", [])


def test_arguments_too_deep_to_send_on_are_text():
    body = f'{{"name": "tide", "arguments": {{"a": {"[" * 500}{"]" * 500}}}}}'
    assert folded(parse("hermes", ["<tool_call>", body])) == (body, "", [])


@pytest.mark.parametrize(
    ("text", "opened", "expected"),
    [
        ("\n<think>\na\n\nb\n</think>\n\nc\n", False, ("c\n", "a\n\nb", [])),
        ("<think>\n\n</think>\n\nc", False, ("c", "", [])),
        ("</think>\n\nc", False, ("c", "", [])),
        ("<think>a</think>c", True, ("c", "a", [])),
        ("<thin ice", False, ("<thin ice", "", [])),
        (f"<tool_call>{CALL}</think><tool_call>{CALL}", True, ("", f"<tool_call>{CALL}", ONE)),
    ],
)
def test_reasoning(text, opened, expected):
    assert at_every_split("hermes", text, in_reasoning=opened) == expected


def test_arguments_stream_as_they_come():
    parser = ReplyParser("hermes", tools=TOOLS)
    assert parser.push('<tool_call>\n{"name": "note", "arguments": ') == []
    for character in '{"text": "a \\" }", "n": [12, true]}':
        [delta] = parser.push(character)
        assert (delta.index, delta.name, delta.arguments) == (0, "note", character)
    assert parser.push("}") == [ToolCall(delta.id, "note", {"text": 'a " }', "n": [12, True]})]


def test_an_answer_in_json_is_not_held_back():
    parser = ReplyParser("llama3", tools=TOOLS)
    assert parser.push('{"name": "Biscuit"') == [TextDelta('{"name": "Biscuit"')]


MARKERS = {
    "hermes": ["<tool_call>", "</tool_call>"],
    "llama3": ["<|python_tag|>"],
    "mistral": ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"],
    "granite3": ["<|tool_call|>"],
    "qwen3_coder": ["<tool_call>", "</tool_call>"],
    "pythonic": ["<|python_tag|>"],
    "phi4_mini": ["<|tool_call|>", "<|/tool_call|>"],
}


def write_call(format, name, arguments):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return {
        "hermes": f"<tool_call>\n{call}\n</tool_call>",
        "llama3": f"<|python_tag|>{call}",
        "mistral": f"[TOOL_CALLS]{name}[ARGS]{json.dumps(arguments)}",
        "granite3": f"<|tool_call|>[{call}]",
        "qwen3_coder": in_xml(name, arguments),
        "pythonic": f"<|python_tag|>[{in_python(name, arguments)}]",
        "phi4_mini": f"<|tool_call|>[{call}]<|/tool_call|>",
    }[format]


def random_pieces(draw, text):
    cuts = sorted(draw.choices(range(len(text) + 1), k=draw.randrange(len(text) + 1)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def random_value(draw, format, depth=0):
    awkward = [*MARKERS[format], "</think>", *'"\\{}[]\n;, é茶🍵']
    kinds = [
        lambda: "".join(draw.choices(awkward, k=draw.randrange(6))),
        lambda: draw.choice([None, True, -12, 2.5e-9]),
        lambda: [random_value(draw, format, depth + 1) for _ in range(draw.randrange(3))],
        lambda: {"name": random_value(draw, format, depth + 1)},
    ]
    return draw.choice(kinds[: 4 if depth < 3 else 2])()


@pytest.mark.parametrize("format", MARKERS)
def test_calls_come_back_as_written_and_a_cut_gives_only_whole_ones(format):
    draw = random.Random(format)
    for _ in range(150):
        values = [random_value(draw, format) for _ in range(draw.randrange(1, 4))]
        # Where a string has no quotes, its tool says that it is one.
        calls = [("note", {"text" if isinstance(v, str) else "v": v}) for v in values]
        text = "<think>Hm.</think>So:\n" + "\n".join(write_call(format, *call) for call in calls)
        assert folded(parse(format, random_pieces(draw, text))) == ("So:", "Hm.", calls)
        content, _, whole = folded(parse(format, random_pieces(draw, text[: draw.randrange(99)])))
        assert whole == calls[: len(whole)]
        assert not any(marker in content for marker in MARKERS[format])


@pytest.mark.parametrize("format", MARKERS)
def test_any_jumble_loses_no_word_and_shows_no_marker(format):
    draw = random.Random(format)
    parts = [*MARKERS[format] * 2, "<think>", "</think>", *'{}[]",:;\\<\n ', CALL]
    parts += ['{"name": "tide", "arguments": ', '{"k": "', '"}', write_call(format, "tide", {})]
    parts += {
        "qwen3_coder": ["<function=tide>", "<parameter=", "a>", "</parameter>", "</function>"] * 3,
        "pythonic": ["[tide(", "[note(text=", "a=", ", tide(", *"()'="] * 2,
        "phi4_mini": ["functools["] * 3,
    }.get(format, [])
    for _ in range(1000):
        words = [f"w{number}x" for number in range(draw.randrange(6))]
        chosen = words + draw.choices(parts, k=draw.randrange(12))
        draw.shuffle(chosen)
        text = "".join(chosen)
        events = parse(format, random_pieces(draw, text))
        assert merged(events) == merged(parse(format, [text])), text
        content, _, _ = found = folded(events)
        assert not any(marker in content for marker in MARKERS[format]), text
        if "[CALL_ID]" not in text:  # the model's own id gives way to one that is unique
            assert all(word in str(found) for word in words), text


@pytest.mark.parametrize(
    ("head", "unit"),
    [
        ("", "word "),
        ("", " "),
        ("a", "\n"),
        ("<think>", "</thin"),
        ('<tool_call>{"name": "note", "arguments": {"a": "', 'x\\"'),
        ('<tool_call>{"name": "note", "arguments": {"a": [', "[1], "),
        ("", '<tool_call>{"name": "'),
        ("", f"<tool_call>{CALL}</tool_call>"),
    ],
)
def test_the_work_is_linear(head, unit, monkeypatch):
    """Counted as the characters that the scanner is given to look at, so no clock is needed."""
    seen, feed = [], Scanner.feed

    def counted(scanner, text):
        feed(scanner, text)
        seen.append(len(scanner._text))

    monkeypatch.setattr(Scanner, "feed", counted)
    parse("hermes", [head, *[unit] * 1000])
    assert sum(seen) < 3 * len(head + unit * 1000)


def test_misuse_is_named():
    with pytest.raises(ValueError, match="hermes, llama3, mistral"):
        ReplyParser("Qwen")
    parser = ReplyParser("hermes")
    with pytest.raises(TypeError, match="takes text"):
        parser.push(7)
    assert parser.flush() == parser.flush() == []
    with pytest.raises(ValueError, match="flushed"):
        parser.push("more")


@pytest.mark.parametrize(
    "text",
    [
        f'[{{"name": "note", "arguments": {{"a": oops, "b": [{{}}, {CALL}]}}}}]',
        f'[{{"name": "note", "arguments": {{"a": oops}}}}] I could write, {CALL} but will not.',
        f'[{{"name": "note", "arguments": {{"a": oops}}] I could write, {CALL} but will not.',
        f'[{{"name": "note", "arguments": {{"b": [{{}}, {CALL}',
    ],
)
def test_a_broken_array_invents_no_call(text):
    assert at_every_split("mistral", f"[TOOL_CALLS]{text}") == (text, "", [])


@pytest.mark.parametrize("keep_broken", [False, True])
def test_a_damaged_array_reads_the_same_however_it_is_split(keep_broken):
    def events(pieces):
        parser = Parser(format_named("mistral"), {"tide": {}}, keep_broken=keep_broken)
        return merged([event for piece in pieces for event in parser.push(piece)] + parser.flush())

    draw = random.Random(0)
    whole = f'[{{"name": "tide", "arguments": {{"a": "x, y", "l": [1, {CALL}]}}}},\n{CALL}] Done.'
    for _ in range(1000):
        characters = list(whole)
        for _ in range(draw.randint(1, 3)):
            characters[draw.randrange(len(whole))] = draw.choice(["", "", *'{}[]",\\ \n'])
        text = "[TOOL_CALLS]" + "".join(characters)
        assert events([text]) == events(text), text
