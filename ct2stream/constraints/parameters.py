"""A grammar for arguments that are written one parameter at a time, in XML or in Python.

Parameters come in their schema's order. Each value is JSON, except that True, False and None are
also allowed, and that a string in XML has no quotes.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from ct2stream.chat import python_calls
from ct2stream.chat.formats import qwen3_coder
from ct2stream.chat.formats.base import Syntax
from ct2stream.chat.literals import PYTHON_WORDS
from ct2stream.constraints.canonical import (
    DEFINED,
    Node,
    Schema,
    SchemaFault,
    shown,
    subschemas,
    target,
)
from ct2stream.constraints.patterns import ANY_CHARACTER, SPACE, escape, whole_match
from ct2stream.constraints.rewriting import Rewriting
from ct2stream.constraints.unions import Case, Unions, listed_values
from ct2stream.errors import ConstraintError

_MOST_PARAMETERS = 256  # each one nests the rules a level deeper
_ANYTHING = f"{ANY_CHARACTER}*"
_TAGS = "|".join(map(escape, qwen3_coder.TAGS))
_WITHOUT_TAGS = f"/{_ANYTHING}/ & ~/{_ANYTHING}(?:{_TAGS}){_ANYTHING}/"
# llguidance's lexer never backtracks. So it must not mistake a number or a word, with its closing
# tag, for the start of a string whose pattern could still match later.
_NOT_AFTER_NUMBER = rf" & ~/-?[0-9][-+.0-9eE]*\n{_ANYTHING}/"
_WORDS = "|".join([*PYTHON_WORDS, *PYTHON_WORDS.values()])
_NOT_AFTER_WORD = rf" & ~/(?:{_WORDS})\n<\/parameter>{_ANYTHING}/"
_KEYS = {"xml": f"{qwen3_coder.KEY}{{1,128}}", "python": f"{python_calls.KEY}{{1,128}}"}
# The regexes for what comes before a key, after it, after a value, and after the last parameter.
_PUNCTUATION = {
    "xml": (rf"{SPACE}<parameter=", r">\n", r"\n<\/parameter>", rf"{SPACE}<\/function>"),
    "python": (SPACE, "=", "", rf"{SPACE}\)"),
}
_WHOLE_OBJECT_KEYWORDS = ("const", "enum", "minProperties", "maxProperties", "patternProperties")


def _key(name: str, syntax: Syntax) -> str:
    if not re.fullmatch(_KEYS[syntax], name):
        raise SchemaFault(f"this model cannot write the parameter name {shown(name)}. Rename it")
    return escape(name)


def one_string(function: Mapping[str, Any], placeholder: str, syntax: Syntax) -> str:
    """A grammar for the arguments of a tool whose only parameter is a string, which is an inset."""
    (name,) = function["parameters"]["properties"]
    if syntax == "json":
        key = escape(json.dumps(name, ensure_ascii=False))
        return rf'/\{{{SPACE}{key}{SPACE}:{SPACE}"/ {placeholder} /"{SPACE}\}}/'
    try:
        key = _key(name, syntax)
    except SchemaFault as fault:
        raise ConstraintError(f"Tool {function['name']!r}: {fault}.") from None
    before_key, after_key, after_value, end = _PUNCTUATION[syntax]
    quote = '"' if syntax == "python" else ""
    closer = after_value.removeprefix(r"\n")  # the inset matches the line feed
    return f"/{before_key}{key}{after_key}{quote}/ {placeholder} /{quote}{closer}{end}/"


def _schema_in(node: Node, name: str | None) -> Schema:
    """An object's schema for one property or, given None, for the properties it does not list."""
    others = True if "patternProperties" in node else node.get("additionalProperties", True)
    found: Schema = node.get("properties", {}).get(name, others)
    return found


def _takes(case: Case, word: str) -> bool:
    kind = "null" if word == "null" else "boolean"
    return kind in case.types and (case.values is None or word in case.values)


def _takes_all(case: Case) -> bool:
    return all(node.keys() <= {"anyOf", "allOf", "$ref"} for node in case.nodes)


class ArgumentGrammar:
    """Writes the grammar, and adds what it cannot enforce to `rewriting.loosened`."""

    def __init__(
        self, rewriting: Rewriting, syntax: Syntax, as_json: Callable[[Schema, Node], str]
    ) -> None:
        self._rewriting, self._syntax, self._as_json = rewriting, syntax, as_json
        self._unions = Unions(rewriting.definitions)
        self._names: dict[str, str] = {}
        self._before_key, self._after_key, self._after_value, self._end = _PUNCTUATION[syntax]
        self._objects = [c for c in self._unions.cases(rewriting.schema) if "object" in c.types]

    def expression(self) -> str:
        if not self._objects:
            raise SchemaFault("no object can fit this schema. Change it")
        nodes = [node for case in self._objects for node in case.nodes]
        keywords = ("properties", "required")
        names = dict.fromkeys(name for k in keywords for node in nodes for name in node.get(k, ()))
        if len(names) > _MOST_PARAMETERS:
            raise SchemaFault(f"this model can write {_MOST_PARAMETERS} at most. List fewer")
        self._loosen(nodes, "#", _WHOLE_OBJECT_KEYWORDS)
        if len(self._objects) > 1:
            self._rewriting.loosened["which parameters go together"] = None

        schemas = {name: self._schema(name) for name in [*names, None]}

        # The rules are built from the last parameter back to the first. `first` matches the
        # remaining parameters if none has been written yet, and `later` matches them if one has.
        comma = '","' if self._syntax == "python" else ""
        first = later = f"/{self._end}/"
        if value := self._value(None, schemas[None]):
            unlisted = f"/{_KEYS[self._syntax]}/ & ~/(?:{'|'.join(map(escape, names))})/"
            other = self._parameter(self._define(unlisted, "KEY"), value)
            later = self._define(f"({comma} {other})* {later}")
            first = self._define(f"{other} {later} | {first}")
        for name in reversed(names):
            value = self._value(name, schemas[name])
            is_required = all(name in case.required for case in self._objects)
            if is_required and not value:
                raise SchemaFault(f"no value can fit the parameter {shown(name)}. Change it")
            if value:
                this = self._parameter(f"/{_key(name, self._syntax)}/", value)
                first = self._define(f"{this} {later}" + ("" if is_required else f" | {first}"))
                later = self._define(f"({comma} {this}){'' if is_required else '?'} {later}")
        # A lazy rule ends at its first match, so an unquoted string ends at its first closing tag.
        lines = [
            f"{name}{'[lazy]' if name.startswith('text') else ''}: {body}"
            for body, name in self._names.items()
        ]
        return "\n".join(["%lark {", f"start: {first}", *lines, "}"])

    def _define(self, body: str, stem: str = "rule") -> str:
        return self._names.setdefault(body, f"{stem}_{len(self._names)}")

    def _loosen(self, nodes: list[Node], place: str, keywords: tuple[str, ...]) -> None:
        for keyword in keywords:
            if any(keyword in node for node in nodes):
                self._rewriting.loosened[f"{place}/{keyword}"] = None

    def _parameter(self, key: str, value: str) -> str:
        head = self._define(f"/{self._before_key}/ {key} /{self._after_key}/", "HEAD")
        return self._define(f"{head} {value}")

    def _schema(self, name: str | None) -> Node:
        ways = [[_schema_in(node, name) for node in case.nodes] for case in self._objects]
        return {"anyOf": [{"allOf": way} for way in ways]}

    def _value(self, name: str | None, schema: Node) -> str:
        """A rule for a parameter's value and what closes it, or "" if no value is valid."""
        cases = self._unions.cases(schema)
        types = {kind for case in cases for kind in case.types}
        choices = [
            f"/(?:{word}|{in_python}){self._after_value}/"
            for word, in_python in PYTHON_WORDS.items()
            if any(_takes(case, word) for case in cases)
        ]
        others = types - {"string"}
        types -= {"boolean", "null"}
        if self._syntax == "xml" and "string" in types:
            types.remove("string")
            strings = [self._unquoted(c, name, others) for c in cases if "string" in c.types]
            text = f"({' | '.join(strings)})"
            if any(map(_takes_all, cases)):
                types = set()  # any text is valid, so the other types need no rule
            elif types & {"array", "object"}:  # a text that starts like one would be parsed as one
                text += rf" & ~/\s*[\[{{]{_ANYTHING}/"
            choices.append(self._define(f"({text}) /{self._after_value}/", "text"))
        if types:
            value = self._as_json({**schema, "type": sorted(types)}, self._definitions(schema))
            choices.append(self._define(value) + (self._after_value and f" /{self._after_value}/"))
        return self._define(" | ".join(choices)) if choices else ""

    def _unquoted(self, case: Case, name: str | None, others: set[str]) -> str:
        """A terminal for an unquoted string. `others` are the parameter's other types."""
        place = "#/additionalProperties" if name is None else f"#/properties/{name}"
        self._loosen(list(case.nodes), place, ("format",))
        regexes = []
        for node in case.nodes:
            if (values := listed_values(node)) is not None:
                regexes.append("|".join(escape(v) for v in values if isinstance(v, str)))
            if "minLength" in node or "maxLength" in node:
                # With a longer minLength, an early closing tag would count as part of the string.
                least = min(1, node.get("minLength", 0))
                if node.get("minLength", 0) > 1:
                    self._loosen([node], place, ("minLength",))
                more = node["maxLength"] - least if "maxLength" in node else ""
                regexes.append(rf"[^\n]{{{least}}}{ANY_CHARACTER}{{0,{more}}}")
            if "pattern" in node:
                if regex := whole_match(node["pattern"]):
                    regexes.append(regex)
                else:
                    self._loosen([node], place, ("pattern",))
        # Tags are excluded only here, since doing that beside a length exceeds llguidance's limits.
        if not regexes:
            return _WITHOUT_TAGS
        text = " & ".join(f"/(?:{regex})/" for regex in regexes)
        if any("pattern" in node for node in case.nodes):
            text += _NOT_AFTER_NUMBER if "number" in others else ""
            text += _NOT_AFTER_WORD if others & {"boolean", "null"} else ""
        return text

    def _definitions(self, schema: Schema) -> Node:
        """Only the definitions that `schema` uses, since each parameter gets its own copy."""
        needed: dict[str, Schema] = {}
        pending = [schema]
        while pending:
            for node in subschemas(pending.pop()):
                if "$ref" in node and (name := node["$ref"].removeprefix(DEFINED)) not in needed:
                    needed[name] = target(self._rewriting.definitions, node["$ref"])
                    pending.append(needed[name])
        return {"$defs": needed} if needed else {}
