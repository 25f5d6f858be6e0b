"""What a reply's grammar lets through, on llguidance and real tokenizers."""

import functools
import json
import random
import re
from importlib.resources import files

import jsonschema
import pytest
from llguidance import LLParserLimits
from sentencepiece import SentencePieceProcessor

from ct2stream.chat.dialect import Dialect
from ct2stream.chat.tools import check_tools
from ct2stream.constraints.constraint import check_constraint
from ct2stream.constraints.grammars import Grammars
from ct2stream.constraints.tool_grammar import placeholders, reply_grammar, tool_input
from ct2stream.errors import ConstraintError, PromptError
from ct2stream.text.vocabulary import Vocabulary
from tests.dialects import (
    END,
    KINDS,
    TEMPLATES,
    backend,
    dialect,
    encode,
    in_python,
    in_xml,
    read,
    tool,
)
from tests.helpers import CHECKER, lark_of

PORT = {"enum": ["Oban", "Cork"]}
TOOLS = [tool("tide", True, port=PORT), tool("tide.log", day={"type": "boolean"}), tool("lamps")]
OBAN, LYON, LOG = (
    ("tide", {"port": "Oban"}),
    ("tide", {"port": "Lyon"}),
    ("tide.log", {"day": True}),
)
ANSWER = {"properties": {"name": PORT}, "required": ["name"], "type": "object"}

every_format = pytest.mark.parametrize("format", TEMPLATES)
every_kind = pytest.mark.parametrize("kind", KINDS)


def written(format, *calls):
    """As each family's own template writes calls."""
    objects = [json.dumps({"name": name, "arguments": arguments}) for name, arguments in calls]
    named = [f"[TOOL_CALLS]{name}[ARGS]{json.dumps(arguments)}" for name, arguments in calls]
    with_ids = [f'{text[:-1]}, "id": "a1b2c3d4e"}}' for text in objects]
    return {
        "hermes": "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in objects),
        "llama3": "; ".join(objects).replace('"arguments"', '"parameters"'),
        "mistral": "".join(named),
        "mistral-ids": "".join(named).replace("[ARGS]", "[CALL_ID]a1b2c3d4e[ARGS]"),
        "mistral-array": f"[TOOL_CALLS] [{', '.join(with_ids)}]",
        "granite3": f"<|tool_call|>[{', '.join(objects)}]",
        "qwen3_coder": "\n".join(in_xml(*call) for call in calls),
        "pythonic": f"[{', '.join(in_python(*call, json.dumps) for call in calls)}]",
        "phi4_mini": f"<|tool_call|>[{', '.join(objects)}]<|/tool_call|>",
    }[format]


@functools.cache
def grammars(kind):
    vocabulary = Vocabulary(backend(kind))
    return Grammars(vocabulary, functools.partial(encode, kind), vocabulary.size)


class Request:
    def __init__(self, kind, format, choice=None, tools=TOOLS, prompt="", thinks=False, **answer):
        self.kind, self.end = kind, encode(kind, END)[0]
        templates = {**TEMPLATES, "magistral": TEMPLATES["mistral"] + "[THINK]"}
        self.dialect = dialect(kind, templates.get(format, "") + "<think>" * thinks)
        self.toolset, self.prompt_ids = check_tools(tools, choice), encode(kind, prompt)
        self.answer = check_constraint(**answer)
        known = self.dialect, self.toolset, self.prompt_ids, self.answer
        checked = CHECKER.checked(functools.partial(reply_grammar, *known), "tools")
        self.lark = checked and checked.lark

    def matcher(self):
        insets = self.answer.insets if self.answer else {}
        for name, placeholder in placeholders(self.toolset).items() if self.toolset else ():
            lark = lark_of(**dict([self.toolset.formats[name]]))
            insets[placeholder] = tool_input(self.dialect, lark)
        return grammars(self.kind).matcher(self.lark, {self.end}, insets=insets)

    def allows(self, text):
        matcher = self.matcher()
        for token in encode(self.kind, text):
            if not matcher.allows(token):
                return False
            matcher.commit(token)
        return matcher.complete

    def read(self, ids):
        options = {"toolset": self.toolset, "constrained": self.answer is not None}
        reply, texts, _ = read(self.dialect, ids, self.prompt_ids, **options)
        return "".join(texts), [(call.name, call.arguments) for call in reply.tool_calls]

    def wander(self, draw):
        """Any tokens that the grammar allows."""
        matcher, ids = self.matcher(), []
        while not (matcher.finished or (matcher.complete and draw.random() < 0.5)):
            ids.append(int(draw.choice([i for i in matcher.mask().nonzero()[0] if i != self.end])))
            matcher.commit(ids[-1])
        return ids


@every_kind
@every_format
def test_required(kind, format):
    request = Request(kind, format, "required")
    assert request.allows(written(format, OBAN))
    assert request.allows(written(format, LOG, OBAN, ("lamps", {})) + "\n")
    for call in (LYON, ("moon", {}), ("tide.log", {}), ("lamps", {"a": 1})):
        assert not request.allows(written(format, call))
    for text in (
        "",
        "No.",
        f"Sure. {written(format, OBAN)}",
        f"<think></think>\n{written(format, OBAN)}",
    ):
        assert not request.allows(text)


@every_kind
def test_another_opener_and_other_tags_are_held_to_the_same_rules(kind):
    def aliased(*calls):
        return written("granite3", *calls).replace("<|tool_call|>", "<tool_call>")

    for choice in ("auto", "required"):
        request = Request(kind, "granite3", choice)
        assert request.allows(aliased(OBAN)) and not request.allows(aliased(("moon", {})))
    assert not Request(kind, "granite3", "none").allows(aliased(OBAN))
    request = Request(kind, "magistral", "required")
    assert request.allows(f"[THINK]Hm.[/THINK]\n{written('mistral', OBAN)}")


@every_kind
@every_format
def test_a_named_tool(kind, format):
    request = Request(kind, format, {"type": "function", "function": {"name": "tide.log"}})
    assert request.allows(written(format, LOG))
    assert not request.allows(written(format, OBAN))


@every_kind
@every_format
def test_strict_binds_only_a_call_that_has_begun(kind, format):
    request = Request(kind, format)
    is_llama = format in ("llama3", "pythonic")
    opener = "<|python_tag|>" * is_llama
    for text in ("", "1 < 2 [so] é", '{"name": "Biscuit"}', "<think>Hm.</think>\n\nNo."):
        assert request.allows(text)
    for before in ("", opener, f"Wait.\n{opener}", "<think>\nHm.\n</think>\n\n"):
        assert request.allows(before + written(format, OBAN, ("tide.log", {"any": [1]})))
        assert not request.allows(before + written(format, LYON))
        assert not request.allows(before + written(format, LOG, LYON))
    assert request.allows(written(format, OBAN) + "\nDone.") == (not is_llama)


def test_a_marker_spelled_out_is_no_way_round():
    request = Request("special", "hermes")
    matcher = grammars("special").matcher(request.lark, {request.end})
    *start, last = encode("spelled", "<tool_call>")
    for token in start:
        matcher.commit(token)
    assert not matcher.allows(last)


@every_kind
@every_format
def test_none(kind, format):
    request = Request(kind, format, "none")
    assert request.allows("It is high tide.")
    assert request.allows("<think>Hm.</think>\n\nIt is high tide.")
    assert not request.allows(written(format, OBAN))


@every_kind
@every_format
def test_a_call_or_a_matching_answer(kind, format):
    request = Request(kind, format, json_schema=ANSWER, thinks=True)
    for before in ("", "<think>\nHm.\n</think>\n\n"):
        for text, parsed in [
            (written(format, OBAN), ("", [OBAN])),
            (written(format, LOG), ("", [LOG])),
            ('{"name": "Cork"}', ('{"name": "Cork"}', [])),
        ]:
            assert request.allows(before + text)
            assert request.read(encode(kind, before + text)) == parsed
        assert not request.allows(before + "Cork")
        assert not request.allows(before + written(format, LYON))
        assert not request.allows(before + '{"name": "Lyon"}')


@every_kind
def test_a_constraint_waits_for_the_reasoning(kind):
    options = {"tools": None, "choices": ["yes", "<b>", "\n\nno"]}
    may = Request(kind, "", thinks=True, **options)
    opened = Request(kind, "", prompt=f"Well?{END}assistant\n<think>\n", **options)
    closed = Request(kind, "", prompt="<think>\n\n</think>\n\n", thinks=True, **options)
    for answer in options["choices"]:
        assert may.allows(answer)
        assert closed.allows(answer)
        assert not opened.allows(answer)
        for request, start in ((may, "<think>"), (opened, "")):
            text = f"{start}Is 1 </ 2?\n</think>\n\n{answer}"
            assert request.allows(text)
            assert request.read(encode(kind, text)) == (answer, [])
    assert not may.allows("<think>a</think>\n\nmaybe")
    assert not may.allows("<think>a</think>b</think>\n\nyes")
    assert closed.lark == lark_of(choices=["a"]) == Request(kind, "", **options).lark


@every_kind
@every_format
def test_whatever_the_grammar_allows_is_parsed_as_it_meant(kind, format):
    draw = random.Random(kind + format)
    schemas = {t["function"]["name"]: t["function"]["parameters"] for t in TOOLS}
    required = Request(kind, format, "required")
    either = Request(kind, format, tools=TOOLS[:1], json_schema=ANSWER)
    for request in [required, either] * 8:
        text, calls = request.read(request.wander(draw))
        for name, arguments in calls:
            jsonschema.validate(arguments, schemas[name])
        if calls or request is required:
            assert (text, bool(calls)) == ("", True)
        else:
            jsonschema.validate(json.loads(text), ANSWER)


def test_plain_tools_need_no_grammar():
    assert Request("added", "hermes", tools=TOOLS[1:]).lark is None


@pytest.mark.parametrize("format", ["hermes", "llama3", "qwen3_coder", "pythonic"])
def test_references_in_parameters_resolve(format):
    given = tool("go", True, to={"$ref": "#/$defs/Port"})
    given["function"]["parameters"]["$defs"] = {"Port": PORT}
    request = Request("added", format, tools=[given], json_schema=ANSWER)
    assert request.allows(written(format, ("go", {"to": "Cork"})))
    assert not request.allows(written(format, ("go", {"to": "Lyon"})))


@pytest.mark.parametrize(
    "fault",
    [{"uniqueItems": 1}, {"$ref": "other.json"}, {"pattern": "(a"}, {"enum": []}, {"type": "list"}],
    ids=str,
)
def test_an_invalid_keyword_stops_a_strict_tool_and_costs_another_only_itself(fault, caplog):
    properties = {"terms": fault, "copies": {"type": "integer", "maximum": 3}}
    place = f"'#/properties/terms/{next(iter(fault))}'"
    with pytest.raises(ConstraintError, match=f"tool 'sum'.*{re.escape(place)}"):
        Request("added", "hermes", tools=[tool("sum", True, **properties)])
    caplog.clear()
    request = Request("added", "hermes", "required", [tool("sum", **properties)])
    assert request.allows(written("hermes", ("sum", {"terms": [1, 2], "copies": 3})))
    assert not request.allows(written("hermes", ("sum", {"terms": [1, 2], "copies": 10})))
    assert place in caplog.text


@pytest.mark.parametrize("format", ["hermes", "qwen3_coder", "pythonic"])
def test_many_tools(format):
    tools = [tool(f"t{number}", port=PORT) for number in range(128)]
    request = Request("added", format, "required", tools)
    assert request.allows(written(format, ("t127", {"port": "Cork"}), ("t1", {"port": "Oban"})))


def test_a_limit_of_the_lexer_names_its_cure(monkeypatch):
    """The real limit takes hundreds of strict tools to reach."""
    monkeypatch.setattr(
        "ct2stream.constraints.grammars.limits", lambda: LLParserLimits(step_lexer_fuel=50)
    )
    with pytest.raises(ConstraintError, match=r"too complex.*fewer strict tools"):
        Request("added", "hermes", tools=[tool("rare", True, port=PORT)]).allows("<tool_call>")


def test_no_format_no_enforcement():
    with pytest.raises(PromptError, match="reply_format="):
        Request("added", "", "required")


@pytest.mark.parametrize("version", ["240323.model.v3", "241114.model.v7"])
def test_calls_as_mistrals_own_tokenizer_writes_them(version):
    """SentencePiece, with control tokens for markers and a dummy space after them."""
    calls = pytest.importorskip("mistral_common.protocol.instruct.tool_calls")
    from mistral_common.protocol.instruct.messages import AssistantMessage
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    path = str(files("mistral_common") / "data" / f"mistral_instruct_tokenizer_{version}")
    function = calls.FunctionCall(name="tide", arguments='{"port": "Oban"}')
    message = AssistantMessage(tool_calls=[calls.ToolCall(id="a1b2c3d4e", function=function)] * 2)
    writer = MistralTokenizer.from_file(path).instruct_tokenizer
    ids = writer.encode_assistant_message(message, False)

    processor = SentencePieceProcessor(model_file=path)
    vocabulary, toolset = Vocabulary(processor), check_tools(TOOLS, "required")
    mistral = Dialect(processor, vocabulary, "mistral")
    lark = reply_grammar(mistral, toolset, [], None, [].append)
    matcher = Grammars(vocabulary, processor.encode, vocabulary.size).matcher(lark, {ids[-1]})
    for token in ids:
        assert matcher.allows(token)
        matcher.commit(token)
    reply, texts, _ = read(mistral, ids, toolset=toolset)
    assert (texts, [(call.name, call.arguments) for call in reply.tool_calls]) == ([], [OBAN] * 2)


PATCH = r"""start: "Begin" LF line~1..2 "End"
line: "+" /[a\\"\té]{1,4}/ LF | "\"" /[^"]{0,2}/ "\"" LF
%import common.LF
"""


def text_tool(name, **format):
    spec = tool(name, input={"type": "string"})
    return {**spec, "function": {**spec["function"], **format}}


@every_kind
@every_format
def test_a_tools_string_keeps_to_its_grammar(kind, format):
    tools = [text_tool("patch", grammar=PATCH), text_tool("dial", regex=r"\d{0,2}"), TOOLS[0]]
    request, draw, names = Request(kind, format, "required", tools), random.Random(0), set()
    assert "grammar" not in request.toolset.specs[0]["function"]
    patch = r'Begin\n((\+[a\\"\té]{1,4}|"[^"]{0,2}")\n){1,2}End'
    for _ in range(12):
        text, calls = request.read(request.wander(draw))
        assert calls and not text
        for name, arguments in calls:
            names.add(name)
            pattern = {"patch": patch, "dial": r"\d{0,2}", "tide": "Oban|Cork"}[name]
            assert re.fullmatch(pattern, *arguments.values())
    assert len(names) > 1
    good = 'Begin\n+a\\"\t\n"x"\nEnd'
    assert request.allows(written(format, ("patch", {"input": good}), ("dial", {"input": ""})))
    for bad in (good[:-1], good + "!", good.replace("x", '"'), "12"):
        assert not request.allows(written(format, ("patch", {"input": bad})))


@pytest.mark.parametrize(
    "tools",
    [
        [text_tool("a", grammar="start: A", regex="a")],
        [{"function": {**TOOLS[0]["function"], "regex": "a"}}],
        [text_tool(f"a{number}", regex="a") for number in range(17)],
    ],
)
def test_a_grammar_is_for_a_few_tools_of_one_string(tools):
    with pytest.raises(ValueError, match="a grammar or a regex"):
        check_tools(tools)
