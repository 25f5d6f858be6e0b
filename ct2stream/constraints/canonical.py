"""Converting a JSON Schema of any draft to draft 2020-12, without its annotations.

Each subschema's `$comment` holds its place, which is its JSON pointer in the original schema. Each
`$ref` names an entry in the root's `$defs`, so no later step has anything to fetch.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from ct2stream.chat.parameters import as_list

Node = dict[str, Any]
Schema = Node | bool

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
PLACE = "$comment"
DEFINED = "#/$defs/"

_MOST_SUBSCHEMAS = 20_000
# The keywords whose value is one schema, a list of schemas, or a mapping from names to schemas.
_HOLD_ONE = set(
    "additionalProperties contains else if items not propertyNames then unevaluatedItems "
    "unevaluatedProperties".split()
)
_HOLD_LIST = {"allOf", "anyOf", "oneOf", "prefixItems"}
_HOLD_NAMED = {"properties", "patternProperties", "dependentSchemas"}
_COUNTED = ("Length", "Items", "Properties", "Contains")
_BOUNDS = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}
_REFUSED = {
    "$dynamicRef": "is not supported. Use $ref",
    "$recursiveRef": "is not supported. Use $ref",
    "x-guidance": "is not supported. Use it in a grammar instead",
}


class SchemaFault(Exception):
    """What is wrong with a schema. The message is put after its name, as in "json_schema: ..."."""


def shown(text: str) -> str:
    """Quote a user's text for a message or a log: shortened, with control characters escaped."""
    return repr(text if len(text) <= 160 else f"{text[:60]}...{text[-100:]}")


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _are_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


# For each keyword whose value is not a schema: a description of a valid value, and a test of it.
_VALUES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "const": ("any value", lambda _: True),
    "enum": ("a list", lambda v: isinstance(v, list)),
    "type": (f"one or more of {', '.join(TYPES)}", lambda v: all(t in TYPES for t in as_list(v))),
    "required": ("a list of names", _are_names),
    "uniqueItems": ("true or false", lambda v: isinstance(v, bool)),
    "multipleOf": ("a number above 0", lambda v: _is_number(v) and v > 0),
    **dict.fromkeys(["pattern", "format"], ("a string", lambda v: isinstance(v, str))),
    **dict.fromkeys([*_BOUNDS, *_BOUNDS.values()], ("a number", _is_number)),
    **dict.fromkeys(
        [end + what for end in ("min", "max") for what in _COUNTED],
        ("a whole number, 0 or more", lambda v: _is_number(v) and v >= 0 and v == int(v)),
    ),
}
CONSTRAINING = {*_VALUES, *_HOLD_ONE, *_HOLD_LIST, *_HOLD_NAMED, *_REFUSED}
CONSTRAINING |= {"$ref", "dependencies", "dependentRequired"}


def subschemas(root: Schema) -> Iterator[Node]:
    pending: list[Any] = [root]
    while pending:
        if isinstance(node := pending.pop(), dict):
            yield node
            for keyword, value in node.items():
                if keyword in _HOLD_NAMED or keyword == "$defs":
                    pending += value.values()
                elif keyword in _HOLD_ONE or keyword in _HOLD_LIST:
                    pending += as_list(value)


def target(root: Node, reference: str) -> Schema:
    found: Schema = root["$defs"][reference.removeprefix(DEFINED)]
    return found


def canonical(schema: Node, dropped: list[str] | None = None) -> Node:
    """An invalid keyword raises SchemaFault or, given `dropped`, is left out and listed there."""
    return _Canonicalizer(schema, dropped).read()


class _Canonicalizer:
    def __init__(self, root: Node, dropped: list[str] | None) -> None:
        self._root, self._dropped = root, dropped
        self._count = 0
        self._numbers: dict[int, int] = {}
        self._targets: list[tuple[Any, str, Any]] = []
        self._scope = self._root_resolver()

    def read(self) -> Node:
        root = self._node(self._root, "#", self._scope)
        # The list grows during the loop, so a long chain of references needs no recursion.
        defined = {str(i): self._schema(*found) for i, found in enumerate(self._targets)}
        return {**root, "$defs": defined} if defined else root

    def _root_resolver(self) -> Any:
        """A resolver of references that knows only this schema, and so can fetch nothing."""
        from referencing import Registry
        from referencing.jsonschema import DRAFT202012, specification_with

        self._draft = specification_with(str(self._root.get("$schema")), default=DRAFT202012)
        resource = self._draft.create_resource(self._root)
        with suppress(AttributeError, TypeError):  # raised if the schema's id is not a string
            return Registry().resolver_with_root(resource)
        return Registry().with_resource("", resource).resolver()

    def _schema(self, given: Any, place: str, scope: Any) -> Schema:
        if isinstance(given, bool):
            return given
        if isinstance(given, dict):
            is_never = given.get("not") is True or given.get("not") == {}  # zod's way to say false
            return False if is_never else self._node(given, place, scope)
        self._fault(place, "must be a schema: an object, true or false")
        return True

    def _inner(self, given: Any, place: str, scope: Any) -> Schema:
        if isinstance(given, dict) and ("$id" in given or "id" in given):
            with suppress(AttributeError, TypeError, ValueError):
                scope = scope.in_subresource(self._draft.create_resource(given))
        return self._schema(given, place, scope)

    def _node(self, given: Node, place: str, scope: Any) -> Node:
        self._count += 1
        if self._count > _MOST_SUBSCHEMAS:
            raise SchemaFault(f"it is too large: it has over {_MOST_SUBSCHEMAS:,} subschemas")
        node: Node = {PLACE: place}
        for written, value in given.items():
            keyword, here = written, f"{place}/{written}"
            if isinstance(given.get("items"), list):  # a tuple, before 2020-12
                keyword = {"items": "prefixItems", "additionalItems": "items"}.get(written, written)
            if keyword in _BOUNDS and isinstance(value, bool):  # draft 4
                if value and _is_number(bound := given.get(_BOUNDS[keyword])):
                    node[keyword] = bound
            elif keyword == "required" and isinstance(value, bool):
                continue  # This is draft 3's form. People still write it, so it is ignored.
            elif keyword in _VALUES:
                wanted, fits = _VALUES[keyword]
                if not fits(value):
                    self._fault(here, f"must be {wanted}")
                else:
                    node[keyword] = int(value) if keyword[3:] in _COUNTED else value
            elif keyword in _HOLD_ONE:
                node[keyword] = self._inner(value, here, scope)
            elif keyword in _HOLD_LIST:
                if not isinstance(value, list):
                    self._fault(here, "must be a list of schemas")
                    continue
                node[keyword] = [self._inner(v, f"{here}/{i}", scope) for i, v in enumerate(value)]
            elif keyword in _HOLD_NAMED or keyword in ("dependencies", "dependentRequired"):
                self._named(node, keyword, value, here, scope)
            elif keyword == "$ref":
                node |= self._reference(value, here, scope)
            elif keyword == "discriminator" and isinstance(value, dict):
                node[keyword] = str(value.get("propertyName"))
            elif keyword in _REFUSED:
                self._fault(here, _REFUSED[keyword])
        return node

    def _named(self, node: Node, keyword: str, given: Any, place: str, scope: Any) -> None:
        if not isinstance(given, dict):
            self._fault(place, "must be an object")
            return
        depends = keyword.startswith("depend")
        named = node.setdefault("dependentSchemas" if depends else keyword, {})
        for name, value in given.items():
            here = f"{place}/{name.replace('~', '~0').replace('/', '~1')}"
            value = {"required": value} if depends and isinstance(value, list) else value
            schema = self._inner(value, here, scope)
            named[name] = {PLACE: here, "allOf": [named[name], schema]} if name in named else schema

    def _reference(self, reference: Any, place: str, scope: Any) -> Node:
        if not isinstance(reference, str):
            self._fault(place, "must be a string")
            return {}
        # Many schemas give ids to their parts, but still write pointers that start at the root.
        for resolver in (scope, self._scope):
            try:
                found = resolver.lookup(reference)
            except Exception:  # a lookup may read the whole schema, which may be malformed
                continue
            number = self._numbers.setdefault(id(found.contents), len(self._targets))
            if number == len(self._targets):
                self._targets.append((found.contents, reference, found.resolver))
            return {"$ref": f"{DEFINED}{number}"}
        self._fault(
            place,
            f"points at {shown(reference)}, which the schema does not have. Define it"
            if reference.startswith("#")
            else f"points outside the schema, at {shown(reference)}, and nothing is fetched. Copy "
            'that schema into "$defs"',
        )
        return {}

    def _fault(self, place: str, fault: str) -> None:
        if self._dropped is None:
            raise SchemaFault(f"{shown(place)} {fault}")
        self._dropped.append(place)
