"""The types of tools' parameters, for formats in which a value's syntax does not show its type."""

from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import unquote

from ct2stream.chat.calls import load
from ct2stream.chat.literals import quoted, whole_literal
from ct2stream.chat.scanner import Mismatch

_TYPE_OF = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _target(root: Mapping[str, Any], reference: str) -> Any:
    found: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(found, list):
            found = {str(place): item for place, item in enumerate(found)}
        key = step.replace("~1", "/").replace("~0", "~")
        found = found.get(key) if isinstance(found, dict) else None
    return found


def _parts(root: Mapping[str, Any], schemas: Iterable[Any]) -> list[dict[str, Any]]:
    """These schemas, and all that they refer to or combine. They may be malformed."""
    found, pending = {}, list(schemas)
    while pending:
        if isinstance(node := pending.pop(), dict) and id(node) not in found:
            found[id(node)] = node
            for keyword in ("allOf", "anyOf", "oneOf"):
                pending += as_list(node.get(keyword))
            if str(node.get("$ref")).partition("/")[0] == "#":
                pending.append(_target(root, node["$ref"]))
    return list(found.values())


def _entries(nodes: list[dict[str, Any]], keyword: str) -> list[tuple[str, Any]]:
    found = (node.get(keyword) for node in nodes)
    return [entry for each in found if isinstance(each, dict) for entry in each.items()]


class Parameters:
    """A tool's parameters. `listed` has the schemas of each one that the tool names."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._root = schema
        objects = _parts(schema, [schema])
        self.listed: dict[str, list[Any]] = {}
        for name, subschema in _entries(objects, "properties"):
            self.listed.setdefault(name, []).append(subschema)
        # A client's pattern could take very long to match, so every pattern is assumed to match.
        others = [subschema for _, subschema in _entries(objects, "patternProperties")]
        others += [node.get("additionalProperties") for node in objects]
        self._unlisted = _parts(schema, others)

    def named(self, name: str) -> "Parameter":
        schemas = self.listed.get(name)
        return Parameter(_parts(self._root, schemas) if schemas else self._unlisted)


class Parameter:
    """`types` has the JSON types that its schemas allow, which is all of them if none is named."""

    def __init__(self, parts: list[dict[str, Any]]) -> None:
        self.types: set[str] = set()
        self._choices: list[Any] = []
        for node in parts:
            if "const" in node or "enum" in node:
                self._choices += [node["const"]] if "const" in node else as_list(node["enum"])
            else:
                self.types |= {t for t in _TYPE_OF.values() if t in as_list(node.get("type"))}
        self.types |= {_TYPE_OF[type(choice)] for choice in self._choices}
        if not self.types or any({} in as_list(node.get("anyOf")) for node in parts):
            self.types = set(_TYPE_OF.values())
        if "number" in self.types:
            self.types.add("integer")
        if any(node.get("nullable") for node in parts):  # OpenAPI's keyword
            self.types.add("null")

    def takes(self, json_text: str) -> bool:
        return _TYPE_OF[type(load(json_text))] in self.types

    def typed(self, json_text: str) -> str:
        """`2.0` becomes `2` if the parameter takes integers and no other numbers."""
        value = load(json_text)
        is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
        takes_only_whole = "integer" in self.types and "number" not in self.types
        return str(int(value)) if is_whole and takes_only_whole else json_text

    def json_of(self, text: str) -> str:
        """The JSON for an unquoted text: the literal that it spells if that fits, else a string."""
        try:
            spelled = whole_literal(text.strip())
            value = load(spelled)
        except Mismatch:
            return quoted(text)
        if "string" not in self.types:
            return self.typed(spelled)
        # A text such as 007 or +44 would lose something as a number.
        is_respelled = type(value) in (int, float) and spelled != text.strip()
        is_text = is_respelled or isinstance(value, str) or text in self._choices
        return quoted(text) if is_text or not self.takes(spelled) else spelled
