"""The schemas that apps write: what is rewritten, what is loosened, and what is then validated."""

import enum
import json
import random
import re
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer

import ct2stream
from ct2stream.constraints import validation
from ct2stream.constraints.constraint import check_constraint
from ct2stream.constraints.parsers import limits
from ct2stream.server import create_app
from tests.dialects import tool
from tests.helpers import CHECKER, serving
from tests.puppet import write_puppet

ANSWERING = "<think></think>"  # or the puppet would reason first
BYTES = LLTokenizer("byte")
INTEGER, STRING = {"type": "integer"}, {"type": "string"}
# As `z.toJSONSchema` wrote them, in zod 4.6 unless a name says otherwise.
ZOD = json.loads(Path(__file__).with_name("zod_schemas.json").read_text())


class Held:
    """A schema's grammar, and what is checked at the end."""

    def __init__(self, schema):
        checked = CHECKER.checked(check_constraint(json_schema=schema).lark, "json_schema")
        self.condition = checked.postconditions.get(None)
        self.parser = LLMatcher(BYTES, checked.lark, log_level=0, limits=limits())

    def after(self, text):
        parser = self.parser.deep_copy()
        return parser if parser.consume_tokens([*text.encode()]) else None

    def writes(self, value):
        parser = self.after(json.dumps(value, ensure_ascii=False))
        return bool(parser and parser.is_accepting())

    def passes(self, value):
        try:
            if self.condition:
                CHECKER.validation.validate(self.condition, json.dumps(value))
        except ct2stream.ConstraintError:
            return False
        return True


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    friend: "Pet | None" = None


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


Pet = Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]


class Size(enum.Enum):
    SMALL, LARGE = "s", "l"


def schema_of(kind):
    return pydantic.TypeAdapter(kind).json_schema()


def record(**keywords):
    return {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}, **keywords}


UUID = "9f1c2d3e-0000-4000-8000-00000000abcd"
A, B, AB = {"a": 1}, {"b": 1}, {"a": 1, "b": 1}
DRAFT4 = {"$schema": "http://json-schema.org/draft-04/schema#", "id": "urn:own"}
# A schema, values that fit it, and values that do not.
EXACT = {
    "tags with defaults": (
        schema_of(Pet),
        [{"kind": "dog"}, {"kind": "cat", "friend": {"kind": "cat"}}],
        [{}, {"kind": "cat", "friend": {}}],
    ),
    "dict of Literal": (
        schema_of(dict[Literal["a", "b"], int]),
        [{}, B, AB],
        [{"c": 1}, {"a": ""}],
    ),
    "a boolean required": ({"properties": {"a": {**STRING, "required": True}}}, [{"a": ""}], [A]),
    "dict of Enum": (schema_of(dict[Size, int]), [{"l": 1}], [A]),
    "set of Enum": (schema_of(set[Size]), [[], ["l", "s"]], [["s", "s"]]),
    "Path": (schema_of(Path), ["a/b"], [1]),
    "bytes": (schema_of(bytes), ["ab"], [1]),
    "UUID4": (schema_of(pydantic.UUID4), [UUID], [UUID.replace("-4", "-1"), "a"]),
    "z.record": (ZOD["record"], [{"any": 1}], [{"any": ""}]),
    "z.partialRecord": (ZOD["partialRecord"], [B], [{"c": 1}]),
    "z.startsWith": (ZOD["startsWith"], ["a.b"], ["ab"]),
    "z.email": (ZOD["email"], ["a.b@c.de"], ["a..b@c.de"]),
    "z.never": (ZOD["never"], [{}], [A]),
    "look-aheads": (ZOD["password"], ["abcdefG1"], ["abcdefgh1", "abcdefGH", "G1"]),
    "JavaScript's classes": ({"pattern": r"^[\w-.[]\_{$"}, ["-_{", "[_{"], [",_{"]),
    "names by pattern": ({"propertyNames": {"pattern": "^a"}}, [A], [B]),
    "only names that a pattern lists": ({"patternProperties": {"^a": INTEGER}}, [A], [B]),
    "names by length": ({"propertyNames": {"maxLength": 1}}, [A], [{"ab": 1}]),
    "one or the other": (
        record(oneOf=[{"required": ["a"]}, {"required": ["b"]}]),
        [A, B],
        [{}, AB],
    ),
    "not both": (record(**{"not": {"required": ["a", "b"]}}), [{}, A, B], [AB]),
    "not these": ({**STRING, "not": {"enum": ["ab", "b"]}}, ["", "a", "abc"], ["ab", "b"]),
    "not this property": (
        record(**{"not": {"properties": {"c": STRING}}}),
        [{"c": 1}],
        [A, {"c": ""}],
    ),
    "dependencies": (record(dependencies={"a": ["b"]}), [{}, B, AB], [A]),
    "if": (record(**{"if": {"required": ["a"]}, "else": {"required": ["b"]}}), [A, B], [{}]),
    "draft 4": (
        DRAFT4
        | {"items": [{"$ref": "urn:own#/definitions/n"}], "additionalItems": False}
        | {"definitions": {"n": {"minimum": 0, "exclusiveMinimum": True}}},
        [[1]],
        [[0], [1, 1]],
    ),
}
LOOSENED = {
    "a bounded dict of Literal": (
        {**schema_of(dict[Literal["a", "b"], int]), "minProperties": 2},
        [AB],
        [A],
    ),
    "set of str": (schema_of(set[str]), [["a", "b"]], [["a", "a"]]),
    "an email with look-ahead": (ZOD["email in 4.1"], ["a.b@c.de"], ["a..b@c.de", ".a@c.de"]),
    "names by two rules": (ZOD["record of short words"], [{"abcd": True}], [{"abcde": True}]),
    "overlapping branches": ({"oneOf": [INTEGER, {"minimum": 2}]}, [1, 2.5], [2]),
    "branches by format": ({"oneOf": [{"format": "ipv4"}, {"format": "ipv6"}]}, ["::1"], ["a"]),
    "decimal steps": ({"multipleOf": 0.01, "not": {"const": 1}}, [0.07], [1, 0.001]),
    "a backreference": ({"pattern": r"^(?<c>\p{L}|\d)\k<c>$"}, ["éé"], ["ab", "aa\n", "٣٣"]),
    "contains": ({"contains": {"const": 1}}, [[0, 1]], [[0]]),
    "a count of optionals": (record(minProperties=2), [AB], [A]),
    "overlapping patterns": (
        {"patternProperties": {"a": {"minimum": 1}, "b": {"maximum": 2}}},
        [{"ab": 2}],
        [{"ab": 3}],
    ),
    "a recursion with siblings": (
        {"properties": {"a": {"required": ["b"], "$ref": "#"}}},
        [{"a": B}],
        [{"a": {}}],
    ),
}


@pytest.mark.parametrize("name", [*EXACT, *LOOSENED])
def test_a_schema_lets_its_values_through_and_no_others(name):
    schema, good, bad = (EXACT | LOOSENED)[name]
    held = Held(schema)
    assert bool(held.condition and held.condition.loosened) == (name in LOOSENED)
    assert [value for value in good + bad if held.writes(value) and held.passes(value)] == good


def random_schema(draw, depth):
    def inner():
        return random_schema(draw, depth - 1) if depth else draw.choice([True, INTEGER, STRING])

    def names():
        return draw.sample("abc", draw.randint(1, 2))

    keywords = {
        "type": lambda: draw.choice(["object", "object", "string", "integer", ["array", "null"]]),
        "enum": lambda: draw.sample([1, 2.0, "a", "b", None, True], 2),
        "required": names,
        "properties": lambda: {name: inner() for name in names()},
        "additionalProperties": lambda: draw.choice([False, INTEGER]),
        "patternProperties": lambda: {draw.choice(["^a$", "^[ab]$", "b"]): inner()},
        "propertyNames": lambda: draw.choice([{"enum": names()}, {"pattern": "[ab]"}]),
        "dependentRequired": lambda: {"a": names()},
        "uniqueItems": lambda: True,
        **dict.fromkeys(["minProperties", "maxProperties"], lambda: draw.randint(1, 2)),
        **dict.fromkeys(["not", "if", "then", "else", "items"], inner),
        **dict.fromkeys(["oneOf", "anyOf", "allOf"], lambda: [inner(), inner()]),
    }
    chosen = draw.sample([*keywords, "oneOf", "type", "properties", "required"], draw.randint(1, 4))
    return {keyword: keywords[keyword]() for keyword in chosen}


def random_value(draw, depth=2):
    if not depth or draw.random() < 0.3:
        return draw.choice([1, 2, 0.5, "a", "b", "", None, True, [], ["a", "a"], ["a", 1]])
    return {name: random_value(draw, depth - 1) for name in draw.sample("abc", draw.randint(0, 3))}


def test_whatever_passes_fits_the_schema_as_jsonschema_reads_it():
    passed = 0
    for seed in range(60):
        draw = random.Random(seed)
        schema = random_schema(draw, draw.randint(1, 2))
        values = [random_value(draw) for _ in range(30)]
        fits = jsonschema.Draft202012Validator(schema).is_valid
        try:
            held = Held(schema)
        except ct2stream.ConstraintError as error:
            assert "no value can fit '#/" in str(error), schema
            continue
        for value in filter(held.writes, values):
            assert held.passes(value) == fits(value), (schema, value)
            passed += fits(value)
    assert passed > 200


def test_an_escape_in_a_name_is_no_way_round_its_schema():
    held = Held({"properties": {"âge": INTEGER}, "additionalProperties": True})
    assert held.after(json.dumps({"âge": "x"})).is_accepting()
    assert held.passes({"âge": 1}) and not held.passes({"âge": "x"})


def wide(count):
    return {"type": "object", "properties": {f"p{i}": {"const": 1} for i in range(count)}}


@pytest.fixture(scope="module")
def puppet(tmp_path_factory):
    """It calls get_weather with {"city": "Lyon"}, if it is let."""
    source = write_puppet(tmp_path_factory.mktemp("puppet"))
    with ct2stream.load_sync(source, quantization="float32", threads=1) as model:
        yield model


@pytest.mark.parametrize(
    "sketch",
    [{"city": "string"}, {"title": "A", "city": STRING}, {"city": "x", "schema": STRING}],
)
def test_a_sketch_with_no_keyword_is_refused(puppet, sketch):
    with pytest.raises(ct2stream.ConstraintError, match=r"'city' is not a .* under \"properties"):
        puppet.generate(ANSWERING, json_schema=sketch).result()
    function = {"name": "get_weather", "parameters": sketch}
    with pytest.raises(ct2stream.ConstraintError, match="tool 'get_weather': 'city' is not"):
        puppet.chat("Hi", tools=[{"function": {**function, "strict": True}}]).result()
    lax = puppet.chat("Hi", tools=[{"function": function}], tool_choice="required").result()
    assert [call.name for call in lax.tool_calls] == ["get_weather"]


def test_a_sketch_whose_fields_are_named_as_annotations_is_refused(puppet):
    sketch = {"id": "integer", "title": "string", "description": "string"}
    with pytest.raises(ct2stream.ConstraintError, match="'id' is not a"):
        puppet.generate(ANSWERING, json_schema=sketch).result()
    assert Held({"title": "string", "type": "string"}).writes("a")


@pytest.mark.parametrize(
    "schema",
    [{}, {"title": "A", "description": "B"}, {"$defs": {}, "x-a": 1}, {"minimum": 0, "unit": "m"}],
)
def test_a_schema_may_constrain_little_or_nothing(puppet, schema):
    assert Held(schema).writes(1) and Held(schema).writes({"city": []})
    tools = [{"function": {"name": "get_weather", "parameters": schema, "strict": True}}]
    assert puppet.chat("Hi", tools=tools, tool_choice="required").result().tool_calls


def test_a_schema_of_never_is_false():
    schema = {"properties": {"a": INTEGER}, "required": ["a"], "additionalProperties": {"not": {}}}
    held = Held(schema)
    assert held.writes(A) and held.after('{"a": 1,') is None


def test_many_optional_properties_are_finished_or_refused_before_any_text(puppet):
    held = Held(wide(520))
    for text in ("{", '{"p0": 1,', '{"p0": 1, "p1": 1, "p519": 1'):
        assert any(held.after(text).compute_bitmask())
    assert held.writes({"p0": 1, "p1": 1, "p519": 1})
    stream = puppet.generate(ANSWERING, json_schema={"items": {"allOf": [wide(800), wide(800)]}})
    with pytest.raises(ct2stream.ConstraintError, match="'#/items' has 1,600 optional"):
        next(iter(stream))


def pair(first, second):
    items = {"prefixItems": [{"const": first}, {"const": second}], "minItems": 2, "maxItems": 2}
    return {"type": "array", **items, "uniqueItems": True}


def test_what_was_loosened_is_validated_and_no_text_is_lost(puppet):
    assert puppet.generate(ANSWERING, json_schema=pair(1, 2)).result().parsed == [1, 2]
    shown = []
    with pytest.raises(ct2stream.ConstraintError, match="breaks '#/uniqueItems'") as caught:
        for text in puppet.generate(ANSWERING, json_schema=pair(1, 1)):
            shown.append(text)
    assert json.loads("".join(shown)) == [1, 1]
    assert str(caught.value).endswith("".join(shown))
    cut = puppet.generate(ANSWERING, json_schema=pair(1, 1), max_tokens=2).result()
    assert (cut.finish_reason, cut.parsed) == ("length", None)


def weather(strict, unwanted):
    return [tool("get_weather", strict, city={**STRING, "not": {"pattern": unwanted}})]


@pytest.mark.parametrize(
    ("strict", "unwanted", "called"), [(True, "x", True), (True, "L", False), (False, "L", True)]
)
def test_a_strict_tool_s_call_is_given_only_once_it_is_valid(puppet, strict, unwanted, called):
    events, error = [], ""
    stream = puppet.chat("Hi", tools=weather(strict, unwanted), tool_choice="required")
    try:
        for event in stream.events():
            events.append(event)
    except ct2stream.ConstraintError as caught:
        error = str(caught)
    calls = [event.arguments for event in events if isinstance(event, ct2stream.ToolCall)]
    assert calls == [{"city": "Lyon"}] * called
    assert bool(re.search(r"(?s)'/city' .* '#/properties/city/not'.*Lyon", error)) != called


def test_a_reply_that_does_not_fit_is_an_error_over_http(puppet):
    openai = pytest.importorskip("openai")
    wanted = {"type": "json_schema", "json_schema": {"name": "pair", "schema": pair(1, 1)}}
    with serving(create_app(ct2stream.Model(puppet._handle), name="puppet")) as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        chat = {"messages": [{"role": "user", "content": "Hi"}], "tools": weather(True, "L")}
        text = {"prompt": ANSWERING, "extra_body": {"response_format": wanted}}
        for route, request in [(client.chat.completions, chat), (client.completions, text)]:
            with pytest.raises(openai.APIError, match=r"breaks .*#/"):
                route.create(model="puppet", max_tokens=99, **request)
            with pytest.raises(openai.APIError, match=r"breaks .*#/"):
                for chunk in route.create(model="puppet", max_tokens=99, **request, stream=True):
                    assert not any(choice.finish_reason for choice in chunk.choices)


def test_loosening_is_logged_once_and_escaped(puppet, caplog):
    schema = {"properties": {"a\n\x1b%s": {"uniqueItems": True}}}
    for most in (1, 1, 2):
        puppet.generate(ANSWERING, json_schema={**schema, "maxItems": most}, max_tokens=1).result()
    [logged] = [record for record in caplog.records if "not enforce" in record.getMessage()]
    assert logged.name == "ct2stream"
    assert r"'#/properties/a\n\x1b%s/uniqueItems'" in logged.getMessage()


def doubling(depth):
    defined = {str(i): {"allOf": [{"$ref": f"#/$defs/{i + 1}"}] * 2} for i in range(depth)}
    return {"const": 1, "not": {"$ref": "#/$defs/0"}, "$defs": {**defined, str(depth): {}}}


@pytest.mark.parametrize(
    "schema",
    [
        {"const": "a" * 60, "not": {"pattern": "^(a|a)+(?!$)$"}},
        {"const": {"a" * 60: 1}, "not": {"patternProperties": {"^(a+)+b": False}}},
        doubling(40),
    ],
    ids=["pattern", "patternProperties", "references"],
)
def test_a_schema_that_would_take_for_ever_to_validate_fails_alone(puppet, monkeypatch, schema):
    with monkeypatch.context() as patch:
        patch.setattr(validation, "_SECONDS", 0.2)
        with pytest.raises(ct2stream.ConstraintError, match=r"(?s)not be validated.*reply was"):
            puppet.generate(ANSWERING, json_schema=schema).result()
    assert puppet.generate(ANSWERING, json_schema=pair(1, 2)).result().parsed == [1, 2]


def test_a_program_with_no_python_validates_by_itself():
    with pytest.raises(ct2stream.ConstraintError, match="breaks '#/uniqueItems'"):
        validation.Validation(None).validate(Held(pair(1, 1)).condition, "[1, 1]")


@pytest.mark.parametrize(
    ("choices", "values"),
    [
        (Size, {"s": Size.SMALL, "l": Size.LARGE}),
        (Literal["a", "b"], {"a": "a", "b": "b"}),
        (Literal[7, None], {"7": 7, "null": None}),
        ([Size.LARGE], {"l": Size.LARGE}),
    ],
    ids=range(4),
)
def test_choices_takes_an_enum_or_a_literal(puppet, choices, values):
    results = puppet.generate_batch([ANSWERING] * 4, choices=choices, temperature=1.0).results()
    assert all(result.parsed == values[result.text] for result in results)
