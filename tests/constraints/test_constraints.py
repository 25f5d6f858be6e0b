"""Constraints without a model: what each allows, on real tokenizers, and what is refused."""

import datetime
import functools
import json
import random
import re
import shutil
import socket
import sys
from importlib import resources
from typing import Literal

import numpy as np
import pydantic
import pytest
import tokenizers
import transformers
from huggingface_hub import hf_hub_download

from ct2stream import TextDecoder
from ct2stream.constraints.checking import NotCached
from ct2stream.constraints.constraint import check_constraint
from ct2stream.constraints.grammars import CACHED_GRAMMARS, Grammars
from ct2stream.errors import ConstraintError
from ct2stream.text.encoder import TextEncoder
from ct2stream.text.vocabulary import Vocabulary
from tests.helpers import SMOL, T5, lark_of, run

jsonschema = pytest.importorskip("jsonschema")

PADDING = 40  # models have more logits than their tokenizers have tokens
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "âge": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["a b", "日本", None]}, "maxItems": 3},
    },
    "required": ["name", "âge", "tags"],
}


class Speller:
    """A tokenizer with its grammars."""

    def __init__(self, tokenizer, end):
        self.vocabulary, self.end = Vocabulary(tokenizer), end
        self.encode = TextEncoder(tokenizer).encode
        self.grammars = Grammars(self.vocabulary, self.encode, self.vocabulary.size + PADDING)

    def matcher(self, prompt_ids=(), end_ids=None, **option):
        lark, insets = lark_of(**option), check_constraint(**option).insets
        return self.grammars.matcher(lark, end_ids or [self.end], prompt_ids, insets=insets)

    def passes(self, text, **option):
        """Whether the text, in its usual tokens, needs no correction."""
        matcher = self.matcher(**option)
        for token in self.encode(text):
            if not matcher.allows(token):
                return False
            matcher.commit(token)
        return matcher.allows(self.end)

    def wander(self, seed, prompt_ids=(), **option):
        """The text that a reader sees of a model that picks any allowed token."""
        draw, matcher = random.Random(seed), self.matcher(prompt_ids, **option)
        decoder = TextDecoder(self.vocabulary, prompt_ids=prompt_ids, skip_special_tokens=False)
        text = ""
        while not matcher.finished:
            tokens = matcher.forced() or [int(draw.choice(np.flatnonzero(matcher.mask())))]
            for token in tokens:
                assert matcher.allows(token)
                assert token < self.vocabulary.size
                matcher.commit(token)
                text += decoder.push(token) if token != self.end else ""
        return text + decoder.flush()


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    @functools.cache
    def load(name):
        if name != "mistral":
            path = hf_hub_download({"smol": SMOL, "t5": T5}[name], "tokenizer.json")
            return Speller(tokenizers.Tokenizer.from_file(path), 2 if name == "smol" else 1)
        pytest.importorskip("mistral_common")
        folder = tmp_path_factory.mktemp("mistral")
        model = resources.files("mistral_common") / "data" / "tokenizer.model.v1"
        shutil.copy(model, folder / "tokenizer.model")
        return Speller(transformers.LlamaTokenizer.from_pretrained(folder), 2)

    return load


@pytest.fixture
def smol_text(named):
    return named("smol")


@pytest.mark.parametrize("name", ["smol", "mistral"])
@pytest.mark.parametrize("prompt", ["", "Answer:"])
def test_any_walk_through_the_masks_matches(named, name, prompt):
    speller = named(name)
    wander = functools.partial(speller.wander, prompt_ids=speller.encode(prompt))
    choices = ["yes", " yes", "  no", "", "né 😀", "<|im_end|></s>", 'a"\\\n/']
    pattern = r" ?[a-c]{1,3}/\d\d( é)?"
    assert {wander(seed, choices=choices) for seed in range(150)} == set(choices)
    for seed in range(15):
        jsonschema.validate(json.loads(wander(seed, json_schema=PERSON)), PERSON)
        assert re.fullmatch(pattern, wander(seed, regex=pattern), re.ASCII)
        sums = wander(seed, grammar='start: N ("+" N)~0..2 // a sum\r\nN: /[1-9]/')
        assert re.fullmatch(r"\d(\+\d){0,2}", sums)


@pytest.mark.parametrize("name", ["smol", "mistral"])
def test_json_as_models_write_it_needs_no_correction(named, name):
    value = {"name": 'Zoë "Z"', "âge": 7, "tags": ["日本", None]}
    layouts = [{"separators": (",", ":")}, {}, {"indent": 2}, {"indent": 4}, {"indent": "\t"}]
    for layout in layouts:
        text = json.dumps(value, ensure_ascii=False, **layout)
        assert named(name).passes(text, json_schema=PERSON), text
    assert named(name).passes(json.dumps("Zoë 😀"), json_schema={"type": "string"})


@pytest.mark.parametrize("blank", [" ", "\n", "\t", "\n "])
def test_whitespace_cannot_run_on(smol_text, blank):
    for text in ["_[1]", "[_1]", "[1_]", "[1,_2]", "[1]_"]:
        assert not smol_text.passes(text.replace("_", blank * 26), json_schema={"type": "array"})


def test_deeply_indented_json_needs_no_correction(smol_text):
    assert smol_text.passes(json.dumps([[[[[[1]]]]]], indent=4), json_schema={})


def test_only_listed_properties_are_written_unless_the_schema_asks_for_more(smol_text):
    listed = {"type": "object", "properties": {"a": {}}}
    passes = functools.partial(smol_text.passes, '{"a": 1, "b": 2}')
    assert not passes(json_schema=listed)
    assert not passes(json_schema={"$ref": "#/$defs/x", "$defs": {"x": listed}})
    assert passes(json_schema={"type": "object"})
    assert passes(json_schema={**listed, "additionalProperties": True})
    assert passes(json_schema={**listed, "required": ["a", "b"]})
    assert passes(json_schema={"allOf": [listed, {"properties": {"b": {}}}]})
    assert passes(json_schema={"anyOf": [listed], "properties": {"b": {}}})


def test_dates_are_on_the_calendar(smol_text):
    def passes(text, form):
        return smol_text.passes(f'"{text}"', json_schema={"type": "string", "format": form})

    for year in [0, 4, 400, 1900, 1996, 2000, 2023, 2024]:
        for month, day in [(2, 28), (2, 29), (1, 31), (12, 29)]:
            try:
                real = bool(datetime.date(year, month, day))
            except ValueError:
                real = False
            text = f"{year:04}-{month:02}-{day:02}"
            assert passes(text, "date") == passes(f"{text}T10:00:59Z", "date-time") == real, text
    assert passes("10:00:59Z", "time")
    assert not passes("10:00:60Z", "time")


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    born: datetime.date


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    good: bool | None = None


class Home(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind", alias="Pet")


def test_a_pydantic_model_is_parsed(smol_text):
    constraint = check_constraint(json_schema=Home)
    homes = [constraint.parse(smol_text.wander(seed, json_schema=Home)) for seed in range(12)]
    assert {type(home.pet) for home in homes} == {Cat, Dog}


def test_a_validator_that_rejects_the_reply_loses_nothing():
    class Even(pydantic.BaseModel):
        n: int

        @pydantic.field_validator("n")
        @classmethod
        def even(cls, n):
            raise ValueError("it is odd")

    with pytest.raises(ConstraintError, match=r'(?s)it is odd.*\{"n": 3\}'):
        check_constraint(json_schema=Even).parse('{"n": 3}')


def test_a_schema_is_read_at_the_call():
    schema = {"enum": ["a"]}
    constraint = check_constraint(json_schema=schema)
    schema["enum"][0] = "b"
    assert '["a"]' in constraint.lark([].append)


def test_an_end_token_comes_only_where_the_text_is_complete(smol_text):
    [a], [comma] = smol_text.encode("a"), smol_text.encode(",")
    matcher = smol_text.matcher(regex="[a,]{2,}", end_ids=[2, comma])
    for _ in range(2):
        assert (matcher.allows(2), matcher.allows(comma)) == (False, False)
        matcher.commit(a)
    assert (matcher.allows(2), matcher.allows(comma), matcher.allows(0)) == (True, True, False)
    assert not matcher.finished
    with pytest.raises(ConstraintError, match="stop_token_ids"):
        smol_text.matcher(choices=[",a"], end_ids=[comma])


def test_a_character_that_the_tokenizer_lacks_is_an_error(named):
    t5 = named("t5")
    assert {t5.wander(seed, choices=["yes", "not so"]) for seed in range(20)} == {"yes", "not so"}
    for option in [{"json_schema": PERSON}, {"choices": ["a{b"]}]:
        with pytest.raises(ConstraintError, match="tokenizer lacks"):
            t5.wander(0, **option)


def test_a_tokenizer_with_no_fixed_spelling_is_refused():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece({"[UNK]": 0, "a": 1, "##a": 2}))
    tokenizer.decoder = tokenizers.decoders.WordPiece()
    with pytest.raises(ConstraintError, match="byte-level or SentencePiece"):
        Speller(tokenizer, 0).matcher(choices=["a"])


def test_the_cache_of_grammars_is_bounded(smol_text):
    for number in range(CACHED_GRAMMARS + 5):
        smol_text.matcher(regex=str(number))
    assert len(smol_text.grammars._compiled) == CACHED_GRAMMARS


def test_thousands_of_choices(smol_text):
    choices = [f"item {number}" for number in range(5000)]
    assert smol_text.wander(0, choices=choices) in choices


def nested(depth):
    return functools.reduce(lambda inner, _: {"items": inner}, range(depth), {})


CHAIN = "start: a0\n" + "".join(f'a{i}: "x" a{i + 1}\n' for i in range(9000)) + 'a9000: "y"'
IMPOSSIBLE = {
    "type": "object",
    "properties": {"a/b": {"type": "integer", "minimum": 3, "maximum": 2}},
    "required": ["a/b"],
}


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("json_schema", {"type": "strng"}, "^json_schema: '#/type' must be one or more of null, "),
        ("json_schema", {"items": {"$dynamicRef": "#a"}}, r"'#/items/\$dynamicRef' is not supp"),
        ("json_schema", {"not": {}}, "no value can fit '#/not'"),
        ("json_schema", {"required": "a"}, "'#/required' must be a list of names"),
        ("json_schema", {"properties": [], "required": [[]]}, "'#/properties' must be an object"),
        ("json_schema", {"anyOf": [{}, 3]}, "'#/anyOf/1' must be a schema"),
        ("json_schema", {"items": {"pattern": "(a"}}, "'#/items/pattern' is not valid: missing"),
        ("json_schema", IMPOSSIBLE, "no value can fit '#/properties/a~1b/maximum'"),
        ("json_schema", {"$ref": "#/$defs/x"}, r"\$defs/x"),
        ("json_schema", {"$ref": "#"}, "matches no text"),
        ("json_schema", {"x-guidance": {"lenient": True}}, "x-guidance"),
        ("json_schema", {"const": {1, 2}}, "not JSON"),
        ("json_schema", {"const": float("nan")}, "not JSON"),
        ("json_schema", {"const": "\ud800"}, "surrogate"),
        ("json_schema", {"const": "a" * 300_000}, "limit is 200,000"),
        ("json_schema", nested(200), "recursion limit"),
        ("regex", "(a", "^regex: .*unclosed group"),
        ("regex", "a)(b", "^regex: "),
        ("regex", r"(a)\1", "backreferences"),
        ("regex", "\ud800", "surrogate"),
        ("regex", "a?b?" * 40_000, "limit of 2 s"),
        ("grammar", "start: b", 'unknown name: "b"'),
        ("grammar", 'start: "a"\nb: (', r"^grammar: 2\("),
        ("grammar", '{"type": "object"}', "json_schema"),
        ("grammar", "start: <|nothing|>", "nothing"),
        ("grammar", CHAIN, "limit of depth"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_constraint_names_its_cause(smol_text, option, value, cause):
    with pytest.raises(ConstraintError, match=cause) as caught:
        smol_text.matcher(**{option: value})
    assert len(str(caught.value)) < 500


def test_a_remote_reference_is_never_fetched(smol_text):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"
        with pytest.raises(ConstraintError, match=r"\$ref.*outside the schema"):
            smol_text.matcher(json_schema={"properties": {"a": {"$ref": url}}})
        with pytest.raises(ConstraintError):
            smol_text.matcher(grammar=f'start: %json {{"$ref": "{url}"}}')
        assert smol_text.passes(json.dumps({"$ref": url}), json_schema={"const": {"$ref": url}})
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"regex": "a", "choices": ["a"]}, ValueError, "regex and choices"),
        ({"regex": "a", "stop": ["b"]}, ValueError, "stop cannot be used with regex"),
        ({"regex": "a", "target_prefix": "b"}, ValueError, "target_prefix"),
        ({"regex": re.compile("a")}, TypeError, "regex must be a string"),
        ({"json_schema": "{}"}, TypeError, "a dict or the class"),
        ({"json_schema": Dog(kind="dog")}, TypeError, "the class of a pydantic model"),
        ({"json_schema": nested(5000)}, ValueError, "too deeply"),
        ({"choices": "ab"}, TypeError, "list of strings"),
        ({"choices": [1]}, TypeError, "not int"),
        ({"choices": []}, ValueError, "at least one"),
        ({"choices": list[str]}, TypeError, "an Enum or a Literal"),
        ({"choices": Literal["a"] | str}, TypeError, "an Enum or a Literal"),
        ({"choices": Literal[b"a"]}, TypeError, "not bytes"),
        ({"choices": Literal["1", 1]}, ValueError, "both written '1'"),
    ],
    ids=range(14),
)
def test_a_wrong_option_is_refused_at_once(options, error, cause):
    with pytest.raises(error, match=cause):
        check_constraint(**options)


def test_llguidance_and_pydantic_are_imported_only_when_used():
    code = (
        "import sys, ct2stream.sampling.logits_processor, ct2stream.constraints.constraint as c\n"
        "constraint = c.check_constraint(json_schema={})\n"
        "assert 'llguidance' not in sys.modules\n"
        "constraint.lark([].append)\n"
        "assert 'pydantic' not in sys.modules\n"
    )
    done = run(sys.executable, "-c", code)
    assert done.returncode == 0, done.stderr


def test_no_choice_follows_a_lone_space_that_is_dropped(named):
    speller = named("mistral")
    lark = f"{lark_of(choices=['a']).strip()} | /call/"  # as beside a tool
    insets = check_constraint(choices=["Lisbon", "Tehran"]).insets
    mask = speller.grammars.matcher(lark, [speller.end], insets=insets).mask()
    allowed = set(map(speller.vocabulary.bytes, np.flatnonzero(mask).tolist()))
    assert {b" Lis", b" call"} <= allowed and b" " not in allowed


def test_a_long_list_of_choices_is_left_to_the_thread_that_compiles(smol_text):
    smol_text.matcher(choices=["a"])
    insets = check_constraint(choices=list(map(str, range(1000)))).insets
    with pytest.raises(NotCached):
        smol_text.grammars.matcher(lark_of(choices=["a"]), [2], wait=False, insets=insets)
