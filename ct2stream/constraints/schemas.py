"""Writing a JSON Schema as a part of a Lark grammar.

The schema is converted to one draft (canonical.py), rewritten for llguidance (rewriting.py) and
compiled. If it does not compile, the keywords at fault are found and loosened.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from ct2stream.chat.formats.base import Syntax
from ct2stream.constraints.canonical import (
    CONSTRAINING,
    PLACE,
    TYPES,
    Node,
    Schema,
    SchemaFault,
    canonical,
    shown,
    subschemas,
)
from ct2stream.constraints.checking import Check, Subgrammar, Uncompilable, check_encodable
from ct2stream.constraints.parameters import ArgumentGrammar
from ct2stream.constraints.patterns import for_python
from ct2stream.constraints.rewriting import FORMATS, LOOSENABLE, Analysis, Rewriting
from ct2stream.constraints.validation import Postcondition
from ct2stream.errors import ConstraintError

_COMPILER_OPTIONS = {
    # This allows compact, spaced and indented JSON, but not endless whitespace.
    "whitespace_pattern": r"(?: |\r?\n(?: {0,24}|\t{0,8}))",
    "json_allow_general_unicode_escapes": True,
}
_PLACES_SHOWN = 5
# The keywords that constrain nothing on their own, including OpenAPI's and vendors' extensions.
_ANNOTATION = re.compile(
    r"\$(schema|id|anchor|dynamicAnchor|recursiveAnchor|vocabulary|comment|defs)|id|definitions"
    r"|title|description|default|examples?|deprecated|readOnly|writeOnly|additionalItems"
    r"|content(Encoding|MediaType|Schema)|nullable|x-.*"
)


def json_expression(
    schema: Mapping[str, Any],
    check: Check,
    tool: str | None = None,
    strict: bool = True,
    within: Callable[[Schema], Node] | None = None,
    syntax: Syntax = "json",
) -> str:
    """The body of a Lark rule that matches the JSON for `schema`: a tool's, or else the answer's.

    Keywords that a grammar cannot enforce are loosened. If `strict`, a postcondition checks them
    afterwards. If not, nothing does, and invalid keywords are loosened too. `within` wraps the
    schema in a larger one. `syntax` is how a tool's arguments are written.
    """
    name = _name_of(tool)
    check_has_keyword(schema, tool)
    try:
        copy = json.loads(_dump(schema, name))
        return _Expression(copy, check, tool, strict, within, syntax).write()
    except SchemaFault as fault:
        raise ConstraintError(f"{name}: {fault}.") from None
    except RecursionError:
        raise ConstraintError(f"{name}: it is nested too deeply. Flatten it.") from None


def check_has_keyword(schema: Mapping[str, Any], tool: str | None) -> None:
    """Refuse a sketch such as {"city": "string"}, whose unknown keys would allow any value."""
    fields = [str(k) for k, v in schema.items() if v in TYPES or not _ANNOTATION.fullmatch(str(k))]
    if fields and CONSTRAINING.isdisjoint(fields):
        raise ConstraintError(
            f"{_name_of(tool)}: {shown(fields[0])} is not a JSON Schema keyword that constrains, "
            'so any value would match. List the fields under "properties", as in '
            '{"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}.'
        )


def _name_of(tool: str | None) -> str:
    return "json_schema" if tool is None else f"The parameters of tool {tool!r}"


def _dump(schema: Mapping[str, Any], name: str) -> str:
    try:
        text = json.dumps(dict(schema), ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise ConstraintError(f"{name} is not JSON: {error}") from None
    return check_encodable(text, name)


def postcondition(root: Node, tool: str | None, loosened: bool) -> Postcondition:
    """Prepare a canonical schema for validating a finished reply."""
    schema, patterns = json.loads(json.dumps(root)), []
    for node in subschemas(schema):
        if node.get("format") not in FORMATS:
            node.pop("format", None)
        if "pattern" in node:
            node["pattern"] = for_python(node["pattern"])
            patterns.append((f"{node[PLACE]}/pattern", node["pattern"]))
        if "patternProperties" in node:
            # Two patterns may have the same translation, so a regex comment keeps the keys apart.
            given = enumerate(node["patternProperties"].items())
            named = {f"{for_python(pattern)}(?#{i})": each for i, (pattern, each) in given}
            node["patternProperties"] = named
            patterns += [(f"{node[PLACE]}/patternProperties", each) for each in named]
    return Postcondition(tool, _name_of(tool), json.dumps(schema), tuple(patterns), loosened)


def _has_open_object(rewriting: Rewriting) -> bool:
    """Whether an object lists properties and also allows others.

    There llguidance takes a listed name that is written with an escape for one of the others.
    """
    return any(
        (node.get("properties") or node.get("patternProperties"))
        and node.get("additionalProperties") is not False
        for node in subschemas({"allOf": [rewriting.schema], **rewriting.definitions})
    )


class _Expression:
    def __init__(
        self,
        schema: Node,
        check: Check,
        tool: str | None,
        strict: bool,
        within: Callable[[Schema], Node] | None,
        syntax: Syntax,
    ) -> None:
        self._check, self._tool, self._strict, self._within = check, tool, strict, within
        self._name, self._syntax = _name_of(tool), syntax
        self._invalid: list[str] = []
        self._analysis = Analysis(canonical(schema, None if strict else self._invalid))

    def write(self) -> str:
        rewriting = Rewriting(self._analysis, ())
        try:
            return self._checked(rewriting)
        except Uncompilable as error:
            culprits = self._culprits(rewriting.kept, error)
            if self._strict and "Unsatisfiable schema" in str(error):
                place = shown(culprits[0])
                raise SchemaFault(
                    f"no value can fit {place} together with the other keywords. Change one of them"
                ) from None
        return self._checked(Rewriting(self._analysis, set(culprits)))

    def _json(self, schema: Schema, definitions: Node) -> str:
        whole = schema if isinstance(schema, dict) else {"allOf": [schema]}
        text = _dump({**whole, **definitions, "x-guidance": _COMPILER_OPTIONS}, self._name)
        return f"%json {text}"

    def _subgrammar(self, rewriting: Rewriting) -> Subgrammar:
        schema = self._within(rewriting.schema) if self._within else rewriting.schema
        body = self._json(schema, rewriting.definitions)
        has_regex = bool(re.search(r'"pattern(Properties)?"', body))
        if self._syntax != "json":
            body = ArgumentGrammar(rewriting, self._syntax, self._json).expression()
        return Subgrammar(f"start: {body}", self._name, has_regex, optional=not self._strict)

    def _checked(self, rewriting: Rewriting) -> str:
        part = self._subgrammar(rewriting)
        # In XML or Python, the reply's parser may give a value another type than the grammar did.
        is_converted = self._syntax != "json" and self._tool is not None
        if places := [*self._invalid, *rewriting.loosened]:
            listed = ", ".join(map(shown, places[:_PLACES_SHOWN]))
            if len(places) > _PLACES_SHOWN:
                listed += f" and {len(places) - _PLACES_SHOWN} more"
            warning = f"{self._name}: the grammar does not enforce {listed}."
            if self._strict:
                warning += " The reply is validated once it ends."
            else:
                warning += " Make the tool strict to have its calls validated."
            part = part._replace(warning=warning)
        if self._strict and (places or is_converted or _has_open_object(rewriting)):
            condition = postcondition(self._analysis.root, self._tool, loosened=bool(places))
            part = part._replace(postcondition=condition)
        self._check(part)
        return part.lark.removeprefix("start: ")

    def _culprits(self, kept: Mapping[str, str], error: Uncompilable) -> list[str]:
        """Bisect to find the places of the keywords that keep the schema from compiling."""
        places = sorted(kept, key=lambda place: LOOSENABLE.index(kept[place]))
        skipped = set(places)

        def compiles(without: set[str]) -> bool:
            try:
                self._check(self._subgrammar(Rewriting(self._analysis, without)))
            except Uncompilable:
                return False
            return True

        def restore(group: list[str]) -> None:
            if compiles(skipped.difference(group)):
                skipped.difference_update(group)
            elif len(group) > 1:
                restore(group[: len(group) // 2])
                restore(group[len(group) // 2 :])

        if not compiles(skipped):
            raise error
        restore(places)
        return [place for place in places if place in skipped]
