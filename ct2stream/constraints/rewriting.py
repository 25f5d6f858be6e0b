"""Rewriting a canonical schema with only the keywords that llguidance supports.

A keyword that cannot be expressed with those is loosened: it is left out, and its place is listed.
No other rewrite allows more than the schema does. benchmarks/schema_rewrites.py measures them.
"""

import itertools
from collections.abc import Collection
from typing import Any

from ct2stream.chat.parameters import as_list
from ct2stream.constraints.canonical import (
    DEFINED,
    PLACE,
    TYPES,
    Node,
    Schema,
    SchemaFault,
    shown,
    subschemas,
    target,
)
from ct2stream.constraints.patterns import ANY_CHARACTER, none_of, regular
from ct2stream.constraints.unions import Unions, listed_values, type_of, types_of

FORMATS = "date time date-time duration email hostname ipv4 ipv6 uri uuid".split()
# The keywords that can be loosened. If two do not compile together, the later one is loosened.
LOOSENABLE = (
    "$ref anyOf oneOf allOf required type const enum minItems maxItems minimum maximum "
    "exclusiveMinimum exclusiveMaximum patternProperties pattern format minLength maxLength "
    "multipleOf propertyNames minProperties maxProperties uniqueItems not dependentSchemas if "
    "contains unevaluatedItems unevaluatedProperties"
).split()

_MOST_CONDITIONS = 4  # each may double the grammar
_MOST_UNIQUE = 4  # every permutation of the values is listed
_MOST_EXCLUDED = 1_000  # characters in all the strings that a `not` excludes
_MOST_OPTIONAL = 1_500  # optional properties in a row, since a step's time is quadratic in them
_COMBINATORS = {"allOf", "anyOf", "oneOf", "$ref"}
# An object with one of these keywords may need properties that it does not list.
_ASK_FOR_MORE = {"additionalProperties", "minProperties", "enum", "const"}
_SHAPE = {"properties", "patternProperties", "required", "prefixItems", "items"} | _ASK_FOR_MORE

# llguidance's formats allow the year 0, February 29 in any year, and second 60 in any minute.
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_YEAR = "(?:[1-9]...|0[1-9]..|00[1-9].|000[1-9])"
_DAY = f"(?:(?:..{_FOURTH}|{_FOURTH}00)-02-29|{_YEAR}-(?:0[13-9]-..|1.-..|02-(?:[01].|2[0-8])))"
_TIME = "..:..:[0-5]"
_UUID = "^x{8}-x{4}-vx{3}-[89abAB]x{3}-x{12}$".replace("x", "[0-9a-fA-F]")
_FORMAT_PATTERNS = {
    "date": f"^{_DAY}",
    "time": f"^{_TIME}",
    "date-time": f"^{_DAY}.{_TIME}",
    **{f"uuid{version}": _UUID.replace("v", version) for version in "1345678"},  # pydantic's
}


class Analysis:
    """The facts about a canonical schema that are the same for every rewriting of it."""

    def __init__(self, root: Node) -> None:
        self.root, self.unions = root, Unions(root)
        nodes = list(subschemas(root))
        self.closable = not any(map(_intersects, nodes))
        self._widths: dict[int, int] = {}
        for node in nodes:
            if (width := self._width(node)) > _MOST_OPTIONAL:
                raise SchemaFault(
                    f"{shown(node[PLACE])} has {width:,} optional properties in a row, "
                    f"and the limit is {_MOST_OPTIONAL:,}. List fewer, or require some"
                )

    def _width(self, node: Schema, depth: int = 0) -> int:
        """The most optional properties that may come next at any one point of an object."""
        if isinstance(node, bool) or depth > 20:
            return 0
        if id(node) not in self._widths:
            self._widths[id(node)] = 0
            required = set(node.get("required", ()))
            runs = itertools.groupby(node.get("properties", ()), required.__contains__)
            own = max((len(list(run)) for needed, run in runs if not needed), default=0)
            terms = [term for key in ("allOf", "anyOf", "oneOf") for term in node.get(key, ())]
            terms += [target(self.root, node["$ref"])] if "$ref" in node else []
            self._widths[id(node)] = own + sum(self._width(term, depth + 1) for term in terms)
        return self._widths[id(node)]


class Rewriting:
    """One rewriting of a schema. It also loosens the keywords at the places in `skipped`."""

    def __init__(self, analysis: Analysis, skipped: Collection[str]) -> None:
        self._analysis, self._skipped = analysis, skipped
        self._conditions = _MOST_CONDITIONS
        self._referred: list[str] = []
        self._defined: dict[str, Schema] = {}
        self.loosened: dict[str, None] = {}
        self.kept: dict[str, str] = {}  # the keywords that were not skipped, by their places
        self.schema = self._schema(analysis.root)
        for reference in self._referred:  # the list grows during the loop
            name = reference.removeprefix(DEFINED)
            self._defined[name] = self._schema(target(analysis.root, reference))
        self.definitions = {"$defs": self._defined} if self._defined else {}

    def _schema(self, node: Schema) -> Schema:
        if isinstance(node, bool):
            return node
        out: Node = {}
        also: list[Schema] = []  # more schemas that the value must match
        for keyword, value in node.items():
            if keyword in ("items", "additionalProperties"):
                out[keyword] = self._schema(value)
            elif keyword == "prefixItems":
                out[keyword] = [self._schema(item) for item in value]
            elif keyword == "properties":
                out[keyword] = {name: self._schema(each) for name, each in value.items()}
            elif keyword in LOOSENABLE and not self._keep(node, keyword, out, also):
                self._loosen(node, keyword)
        self._complete_object(node, out, also)
        if also:
            out["allOf"] = [*out.get("allOf", ()), *also]
        return out

    def _loosen(self, node: Node, keyword: str) -> None:
        self.loosened[f"{node[PLACE]}/{keyword}"] = None

    def _keep(self, node: Node, keyword: str, out: Node, also: list[Schema]) -> bool:
        """Add what llguidance can enforce of a keyword to `out` or `also`. True if that is all."""
        value, place = node[keyword], f"{node[PLACE]}/{keyword}"
        if place in self._skipped:
            return False
        self.kept[place] = keyword
        match keyword:
            case "$ref":
                return self._refer(value, out, also)
            case "allOf" | "anyOf":
                out[keyword] = [self._schema(term) for term in value]
            case "oneOf":
                branches = {"anyOf": [self._schema(branch) for branch in value]}
                if "anyOf" in node:
                    also.append(branches)
                else:
                    out |= branches
                return id(node) in self._analysis.unions.exclusive
            case "pattern":
                (out["pattern"], *more), exact = regular(value)
                also += [{"pattern": pattern} for pattern in more]
                return exact
            case "format":  # an unknown format is only an annotation
                if value in FORMATS:
                    out["format"] = value
                if value in _FORMAT_PATTERNS and "pattern" not in node:
                    out["pattern"] = _FORMAT_PATTERNS[value]
            case "patternProperties":
                patterns = {_one_pattern(pattern): each for pattern, each in value.items()}
                if None in patterns or len(patterns) < len(value):
                    return False
                out[keyword] = {pattern: self._schema(each) for pattern, each in patterns.items()}
            case "minProperties" | "maxProperties":
                return _count_properties(node, keyword, out)
            case "propertyNames":
                return self._restrict_names(node, also)
            case "uniqueItems":
                return not value or self._list_permutations(node, also)
            case "not":
                negation = _negation(value)
                also += [] if negation is None else [negation]
                return negation is not None
            case "if":
                return self._branch(value, node.get("then", True), node.get("else", True), also)
            case "dependentSchemas":
                given = [({"type": "object", "required": [n]}, s) for n, s in value.items()]
                # all() gets a list, so that it does not stop adding at the first one that fails.
                return all([self._branch(*pair, True, also) for pair in given])  # noqa: C419
            case "contains" | "unevaluatedItems" | "unevaluatedProperties":
                return keyword != "contains" and value is True
            case _:
                out[keyword] = value
        return True

    def _refer(self, reference: str, out: Node, also: list[Schema]) -> bool:
        name = reference.removeprefix(DEFINED)
        if target(self._analysis.root, reference) is False:  # llguidance refuses a $ref to false
            also.append(False)
            return True
        if name not in self._defined:
            self._defined[name] = True
            self._referred.append(reference)
        out["$ref"] = reference
        return True

    def _dereference(self, schema: Schema) -> Schema:
        """The schema itself or, if it is only a `$ref`, its target."""
        if isinstance(schema, dict) and schema.keys() == {PLACE, "$ref"}:
            return target(self._analysis.root, schema["$ref"])
        return schema

    def _restrict_names(self, node: Node, also: list[Schema]) -> bool:
        names = self._dereference(node["propertyNames"])
        rules = {"enum": []} if names is False else {} if names is True else dict(names)
        rules.pop(PLACE, None)
        if "string" in types_of(rules):
            rules.pop("type", None)
        if rules.get("format") not in FORMATS:
            rules.pop("format", None)
        if not rules:
            return True
        if (values := listed_values(rules)) is not None:
            listed = {name: True for name in values if isinstance(name, str)}
            also.append({"properties": listed, "additionalProperties": False})
            return len(rules) == 1
        if "pattern" in rules:
            pattern, exact = _one_pattern(rules["pattern"]), len(rules) == 1
        else:
            least, most = rules.pop("minLength", 0), rules.pop("maxLength", "")
            pattern, exact = f"^{ANY_CHARACTER}{{{least},{most}}}$", not rules
        if pattern is None or "patternProperties" in node:
            return False
        also.append({"patternProperties": {pattern: True}, "additionalProperties": False})
        return exact

    def _list_permutations(self, node: Node, also: list[Schema]) -> bool:
        """Enforce `uniqueItems` over a few strings, by listing every array that is allowed."""
        if node.get("maxItems", 2) < 2 or "array" not in types_of(node):
            return True
        items = self._dereference(node.get("items", True))
        values = listed_values(items) if isinstance(items, dict) else None
        if not values or "prefixItems" in node or node.get("type") != "array":
            return False
        if len(values) > _MOST_UNIQUE or not all(isinstance(value, str) for value in values):
            also.append({"maxItems": len(values)})
            return False
        sizes, values = range(len(values) + 1), list(dict.fromkeys(values))
        also.append({"enum": [list(p) for n in sizes for p in itertools.permutations(values, n)]})
        return True

    def _branch(self, test: Schema, then: Schema, otherwise: Schema, also: list[Schema]) -> bool:
        """Rewrite a condition as (`test` and `then`) or (not `test` and `otherwise`)."""
        if then is True and otherwise is True:
            return True
        if (negation := _negation(test)) is None or not self._conditions:
            return False
        self._conditions -= 1
        # A test that can be negated uses only keywords that llguidance supports.
        ways = [[_strip_places(test), self._schema(then)], [negation, self._schema(otherwise)]]
        also.append({"anyOf": [{"allOf": way} for way in ways]})
        return True

    def _complete_object(self, node: Node, out: Node, also: list[Schema]) -> None:
        unions = self._analysis.unions
        if tags := unions.required.get(id(node)):
            out["required"] = [*dict.fromkeys([*out.get("required", ()), *sorted(tags)])]
        if forbidden := unions.forbidden.get(id(node)):
            also.append({"properties": dict.fromkeys(sorted(forbidden), False)})
        if "patternProperties" in node and "patternProperties" not in out:
            # The patterns were loosened, so any name may have a value that one of them allows.
            values = map(self._schema, node["patternProperties"].values())
            out["additionalProperties"] = {
                "anyOf": [*values, out.get("additionalProperties", True)]
            }
        elif self._analysis.closable and _lists_its_properties(node):
            out["additionalProperties"] = False


def _one_pattern(pattern: str) -> str | None:
    patterns, exact = regular(pattern)
    return patterns[0] if exact and len(patterns) == 1 else None


def _count_properties(node: Node, keyword: str, out: Node) -> bool:
    """Keep minProperties or maxProperties if llguidance supports it. True if that is exact.

    llguidance supports few counts on objects with optional properties. It also counts a repeated
    name twice, so a minimum is exact only if at most one more name is needed.
    """
    required = set(node.get("required", ()))
    beyond = node[keyword] - len(required)
    if keyword == "minProperties" and beyond <= 0:
        return True
    closed = node.get("additionalProperties") is False and "patternProperties" not in node
    if node.get("properties", {}).keys() - required and not (closed and beyond == 1):
        return False
    out[keyword] = node[keyword]
    return keyword == "maxProperties" or 1 in (node[keyword], beyond)


def _strip_places(schema: Schema) -> Schema:
    """A copy of a schema that `_negation` understands, without its places."""
    if isinstance(schema, bool):
        return schema
    bare = {keyword: value for keyword, value in schema.items() if keyword != PLACE}
    if "properties" in bare:
        bare["properties"] = {
            name: _strip_places(each) for name, each in bare["properties"].items()
        }
    return bare


def _negation(schema: Schema) -> Schema | None:
    """The schema's negation. None if it tests more than types, plain values and properties."""
    if isinstance(schema, bool):
        return not schema
    ways: list[Schema] = []
    for keyword, value in schema.items():
        if keyword == "type" and "integer" not in as_list(value):
            ways.append(_other_types(types_of(schema)))
        elif keyword == "required":
            ways += [{"type": "object", "properties": {name: False}} for name in value]
        elif keyword == "properties":
            for name, each in value.items():
                if (negation := _negation(each)) is None:
                    return None
                ways.append({"type": "object", "properties": {name: negation}, "required": [name]})
        elif keyword in ("const", "enum"):
            if (others := _other_values([value] if keyword == "const" else value)) is None:
                return None
            ways += others
        elif keyword != PLACE:
            return None
    return {"anyOf": ways} if ways else False


def _other_types(types: Collection[str]) -> Schema:
    others = [name for name in TYPES if name not in types and name != "integer"]
    return {"type": others} if others else False


def _other_values(values: list[Any]) -> list[Schema] | None:
    types, texts = set(map(type_of, values)), [value for value in values if isinstance(value, str)]
    if types - {"null", "boolean", "string"} or sum(map(len, texts)) > _MOST_EXCLUDED:
        return None
    others = [_other_types(types)]
    if "boolean" in types:
        others.append({"enum": [flag for flag in (True, False) if flag not in values]})
    if texts:
        others.append({"type": "string", "pattern": none_of(texts)})
    return others


def _intersects(node: Node) -> bool:
    """Whether one value must match several schemas, each of which lists only some properties.

    If so, no object in the schema is closed, since that could forbid what another part lists.
    """
    terms = [node[keyword] for keyword in ("then", "else", "contains") if keyword in node]
    terms += node.get("dependentSchemas", {}).values()
    if isinstance(negated := node.get("not"), dict) and "properties" in negated:
        return True
    combinators = node.keys() & _COMBINATORS
    if len(node.get("allOf", ())) > 1 or (
        combinators and len(combinators | _SHAPE & node.keys()) > 1
    ):
        terms += [term for keyword in combinators - {"$ref"} for term in node[keyword]]
        if "$ref" in node:
            return True
    listed = node.get("properties", {}).keys()
    return any(
        term.keys() & (_SHAPE | _COMBINATORS) - {"required"}
        or set(term.get("required", ())) - listed
        for term in terms
        if isinstance(term, dict)
    )


def _lists_its_properties(node: Node) -> bool:
    """Whether to forbid unlisted properties. Otherwise a small model invents them without end."""
    listed = node.get("properties", {}).keys()
    if node.keys() & _ASK_FOR_MORE or bool(listed) == bool(node.get("patternProperties")):
        return False
    return set(node.get("required", ())).issubset(listed)
