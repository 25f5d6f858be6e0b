"""What each rewrite of a JSON Schema is worth, and what llguidance does without any.

    python -m benchmarks.schema_rewrites PATH/jsonschemabench/data

No model runs. Each grammar is followed by seeded random bytes, and the text is then validated as
a reply would be. A rewrite is measured only on the schemas whose grammar it changes.
"""

import argparse
import datetime
import decimal
import enum
import json
import logging
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from unittest.mock import patch

import numpy as np
import pydantic
from llguidance import LLMatcher, LLTokenizer

from ct2stream import ConstraintError
from ct2stream.constraints import rewriting, schemas
from ct2stream.constraints.canonical import SchemaFault, canonical
from ct2stream.constraints.checking import Checker, Subgrammar, limits
from ct2stream.constraints.constraint import check_constraint
from ct2stream.constraints.patterns import Regular
from ct2stream.constraints.unions import Unions

WALKS, MOST_BYTES = 10, 2_000
BYTES, CHECKER = LLTokenizer("byte"), Checker(sys.executable)


class Sample(NamedTuple):
    name: str
    text: str  # the schema
    parse: Callable[[str], Any] = json.loads


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


Size = enum.Enum("Size", {"SMALL": "s", "MEDIUM": "m", "LARGE": "l"})
PYDANTIC = {
    "a tagged union": Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
    "a plain union": Cat | Dog | None,
    "dict of Literal": dict[Literal["a", "b"], int],
    "dict of Enum": dict[Size, int],
    "dict of short names": dict[Annotated[str, pydantic.Field(max_length=2)], int],
    "dict of patterned names": dict[Annotated[str, pydantic.Field(pattern="^[a-z]+$")], int],
    "dict that is not empty": Annotated[dict[str, int], pydantic.Field(min_length=1)],
    "set of Enum": set[Size],
    "set of str": set[str],
    "tuple": tuple[int, str],
    "digits": Annotated[str, pydantic.Field(pattern=r"^\d{3}-\w+$")],
    "date": datetime.date,
    "datetime": datetime.datetime,
    "time": datetime.time,
    "Decimal": decimal.Decimal,
    "UUID4": pydantic.UUID4,
    "Path": Path,
}


def from_libraries() -> Iterator[Sample]:
    for name, kind in PYDANTIC.items():
        adapter = pydantic.TypeAdapter(kind)
        yield Sample(name, json.dumps(adapter.json_schema()), adapter.validate_json)
    zod = Path(__file__).parent.parent / "tests" / "constraints" / "zod_schemas.json"
    for name, schema in json.loads(zod.read_bytes()).items():
        yield Sample(f"zod {name}", json.dumps(schema))


def from_folder(folder: Path, seed: int) -> Iterator[Sample]:
    paths = sorted(folder.rglob("*.json"))
    random.Random(seed).shuffle(paths)
    return (Sample(path.name, path.read_text("utf-8")) for path in paths)


def loosening(*keywords: str) -> AbstractContextManager[Any]:
    keep = rewriting.Rewriting._keep

    def keep_others(self, node, keyword, *rest):
        return keyword not in keywords and keep(self, node, keyword, *rest)

    return patch.object(rewriting.Rewriting, "_keep", keep_others)


def llguidance_alone(schema, check):
    options = {**schemas._COMPILER_OPTIONS, "lenient": True, "coerce_one_of": True}
    body = f"%json {json.dumps({**schema, 'x-guidance': options})}"
    check(Subgrammar(f"start: {body}", "json_schema", has_regex=True))
    return body


def refuse(_, kept, error):
    raise error


AFTER_COMPILING = "Loosening what does not compile"
# For each rewrite: a word that any schema which it changes must have, and how to turn it off.
SWITCHES = {
    "All of them": (
        "",
        patch("ct2stream.constraints.constraint.json_expression", llguidance_alone),
    ),
    "Closing objects": ("", patch.object(rewriting, "_lists_its_properties", lambda _: False)),
    AFTER_COMPILING: (
        "",
        patch.object(schemas._Expression, "_culprits", refuse),
    ),
    "Requiring a union's tag": ("oneOf", patch.object(Unions, "_require", lambda *_: None)),
    "Forbidding another branch's property": (
        "oneOf",
        patch.object(Unions, "_forbid", lambda *_: False),
    ),
    "JavaScript's patterns": (
        '"pattern',
        patch.object(rewriting, "regular", lambda pattern: Regular([pattern], True)),
    ),
    "Dates and UUIDs": ('"format"', patch.object(rewriting, "_FORMAT_PATTERNS", {})),
    "propertyNames": ("propertyNames", loosening("propertyNames")),
    "Counts of properties": ("minProperties", loosening("minProperties", "maxProperties")),
    "uniqueItems": ("uniqueItems", loosening("uniqueItems")),
    "not": ('"not"', loosening("not")),
    "if": ('"if"', loosening("if")),
    "Dependencies": ('"dependen', loosening("dependentSchemas")),
}


def grammar(sample: Sample) -> str | None:
    """None if the schema is refused."""
    constraint = check_constraint(json_schema=json.loads(sample.text))
    CHECKER._verdicts.clear()  # The cache does not know which rewrites are on.
    try:
        return CHECKER.checked(constraint.lark, constraint.option).lark
    except ConstraintError:
        return None


def draft(sample: Sample) -> str | None:
    """The grammar as it is first written, which is much quicker to get."""
    try:
        return check_constraint(json_schema=json.loads(sample.text)).lark(lambda _: None)
    except ConstraintError:
        return None


def may_change(name: str, sample: Sample) -> bool:
    word, switched_off = SWITCHES[name]
    if word not in sample.text:
        return False
    with switched_off:
        if name == AFTER_COMPILING:
            return grammar(sample) is None
        off = draft(sample)
    return off != draft(sample)


def walk(parser: LLMatcher, draw: random.Random) -> str | None:
    """A text that the grammar allows. None if it runs on, or comes to a dead end.

    Half of the bytes are punctuation, which first opens values and later closes them.
    """
    text, turn = bytearray(), draw.randrange(400)
    while not parser.is_accepting():
        mask = parser.compute_logit_bias()
        allowed = np.frombuffer(mask, np.uint8, 255).nonzero()[0]
        if len(text) > MOST_BYTES or not len(allowed):
            return None
        marks = [mark for mark in (b'",{[' if len(text) < turn else b'"}]') if mask[mark]]
        text.append(draw.choice(marks if marks and draw.random() < 0.5 else allowed))
        parser.consume_token(text[-1])
    return text.decode()


def valid_walks(sample: Sample, lark: str | None) -> int:
    if lark is None:
        return 0
    try:
        condition = schemas.postcondition(canonical(json.loads(sample.text)), None, loosened=True)
    except SchemaFault:  # then no reply can be validated
        return 0
    parser, valid = LLMatcher(BYTES, lark, log_level=0, limits=limits()), 0
    for number in range(WALKS):
        text = walk(parser.deep_copy(), random.Random(f"{sample.name} {number}"))
        if text is None:
            continue
        try:
            CHECKER.validation.validate(condition, text)
            sample.parse(text)
        except (ConstraintError, ValueError):
            continue
        valid += 1
    return valid


def measure(name: str, samples: Iterable[Sample], most: int, verbose: bool) -> str:
    """A row of the table."""
    _, switched_off = SWITCHES[name]
    counts = Counter[str]()
    for sample in samples:
        counts["read"] += 1
        if not may_change(name, sample):
            continue
        on = grammar(sample)
        with switched_off:
            off = grammar(sample)
        if on == off:
            continue
        valid_on, valid_off = valid_walks(sample, on), valid_walks(sample, off)
        counts.update(changed=1, on=valid_on, off=valid_off)
        counts.update(refused_on=int(on is None), refused_off=int(off is None))
        if verbose and valid_on != valid_off:
            print(f"  {sample.name}: {valid_on} on, {valid_off if off else 'refused'} off")
        if counts["changed"] == most:
            break
    walks = WALKS * max(counts["changed"], 1)
    return (
        f"| {name} | {counts['changed']} of {counts['read']:,} "
        f"| {counts['refused_on']} | {counts['refused_off']} "
        f"| {counts['on'] / walks:.0%} | {counts['off'] / walks:.0%} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="without it, pydantic's and zod's")
    parser.add_argument("--count", type=int, default=40, help="schemas for each rewrite")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", nargs="+", choices=SWITCHES, default=SWITCHES)
    parser.add_argument("--verbose", action="store_true", help="name the schemas that differ")
    given = parser.parse_args()
    logging.getLogger("ct2stream").setLevel(logging.ERROR)

    samples = list(from_folder(given.folder, given.seed) if given.folder else from_libraries())
    print("| Rewrite | Schemas changed | Refused: on | Off | Valid walks: on | Off |")
    print("|---|---|---|---|---|---|")
    for name in given.only:
        print(measure(name, samples, given.count, given.verbose), flush=True)
    CHECKER.close()


if __name__ == "__main__":
    main()
