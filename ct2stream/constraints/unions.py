"""Making the branches of a `oneOf` exclusive, so that a grammar can treat it as `anyOf`.

That is exact only if no value that the grammar allows matches two branches. Where two overlap, it
may be enough to require a tag, or to forbid in each branch a property that the other requires.
"""

import itertools
import json
from collections import defaultdict
from typing import Any, NamedTuple

from ct2stream.chat.parameters import as_list
from ct2stream.constraints.canonical import TYPES, Node, Schema, SchemaFault, subschemas, target

_STEPS = 50_000  # a limit for a whole schema, since the work is quadratic in a union's branches
_DEPTH = 8
_TYPE_OF = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}


def type_of(value: Any) -> str:
    return _TYPE_OF.get(type(value), "number")


def listed_values(node: Node) -> list[Any] | None:
    return [node["const"]] if "const" in node else node.get("enum")


def types_of(node: Node) -> set[str]:
    """The types that a schema allows, with integers counted as numbers."""
    return {"number" if name == "integer" else name for name in as_list(node.get("type", [*TYPES]))}


class Case(NamedTuple):
    """One way to match a schema: the subschemas that then apply, and what they say of the value."""

    nodes: tuple[Node, ...]
    types: set[str]
    values: set[str] | None
    required: set[str]

    @classmethod
    def of(cls, node: Node) -> "Case":
        types, values, listed = types_of(node), None, listed_values(node)
        if listed is not None:
            types &= set(map(type_of, listed))
            if not types & {"array", "object"}:
                values = {json.dumps(int(v) if _is_whole(v) else v) for v in listed}
        return cls((node,), types, values, set(node.get("required", ())))

    def intersect(self, other: "Case") -> "Case":
        values = other.values if self.values is None else self.values
        nodes, required = self.nodes + other.nodes, self.required | other.required
        return Case(nodes, self.types & other.types, values, required)

    def nodes_listing(self, name: str) -> list[Node]:
        return [node for node in self.nodes if name in node.get("properties", ())]


def _is_whole(value: Any) -> bool:
    return isinstance(value, float) and value.is_integer()


class _OutOfSteps(Exception):
    pass


class Unions:
    """Finds the changes that make each `oneOf` exclusive. Its tables use each subschema's `id`."""

    def __init__(self, root: Node) -> None:
        self._root, self._steps = root, _STEPS
        self._known: dict[int, list[Case]] = {}
        self.required: dict[int, set[str]] = defaultdict(set)  # tags, which must be written
        self.forbidden: dict[int, set[str]] = defaultdict(set)  # what another branch requires
        self.exclusive: set[int] = set()  # the unions that are exclusive after those changes
        for node in subschemas(root):
            try:
                if "oneOf" in node and self._separate(node):
                    self.exclusive.add(id(node))
            except _OutOfSteps:
                break

    def cases(self, schema: Schema) -> list[Case]:
        """The ways to match a schema. Raises SchemaFault if there are too many."""
        self._steps = _STEPS
        try:
            return [case for case in self._cases(schema) if case.types]
        except _OutOfSteps:
            raise SchemaFault("its unions combine in too many ways. Simplify them") from None

    def _separate(self, union: Node) -> bool:
        own, branches = Case.of(union), union["oneOf"]
        cases = [(i, own.intersect(c)) for i, one in enumerate(branches) for c in self._cases(one)]
        # pydantic requires the tag even if it has a default, or if the branches differ without it.
        for _, case in cases:
            self._require(case, union.get("discriminator", ""))
        exclusive = True
        for (i, one), (j, other) in itertools.combinations(cases, 2):
            if i != j and not self._are_disjoint(one, other) and not self._require_tag(one, other):
                both = self._forbid(branches[i], one, other), self._forbid(branches[j], other, one)
                exclusive &= all(both)
        return exclusive

    def _require(self, case: Case, name: str) -> None:
        for node in case.nodes_listing(name)[-1:]:
            self.required[id(node)].add(name)

    def _require_tag(self, one: Case, other: Case) -> bool:
        """Require an optional property whose values tell two objects apart."""
        if one.types & other.types != {"object"}:
            return False
        names = [name for node in one.nodes for name in node.get("properties", ())]
        for name in filter(other.nodes_listing, names):
            mine, theirs = self._property(one, name), self._property(other, name)
            tagged = mine and theirs and all(case.values for case in mine + theirs)
            if tagged and self._all_disjoint(mine, theirs):
                self._require(one, name)
                self._require(other, name)
                return True
        return False

    def _forbid(self, branch: Schema, one: Case, other: Case) -> bool:
        """Forbid in one branch a property that only the other branch requires."""
        if one.types & other.types != {"object"} or len(one.nodes) != 2:
            return False
        names = other.required - one.required - one.nodes[1].get("properties", {}).keys()
        if branch is True or not names:
            return False
        self.forbidden[id(branch)].add(min(names))
        return True

    def _all_disjoint(self, ones: list[Case], others: list[Case], depth: int = 0) -> bool:
        return all(self._are_disjoint(one, other, depth) for one in ones for other in others)

    def _are_disjoint(self, one: Case, other: Case, depth: int = 0) -> bool:
        self._step()
        common = one.types & other.types
        if not common or (one.values and other.values and one.values.isdisjoint(other.values)):
            return True
        if common != {"object"} or depth > 1:
            return False
        return any(
            self._all_disjoint(self._property(one, name), self._property(other, name), depth + 1)
            for name in sorted(one.required | other.required)
        )

    def _property(self, case: Case, name: str) -> list[Case]:
        self._step()
        for node in reversed(case.nodes):
            if name in node.get("properties", ()):
                return self._cases(node["properties"][name])
            if node.get("additionalProperties") is False and "patternProperties" not in node:
                return []
        return self._cases(True)

    def _cases(self, schema: Schema, depth: int = 0) -> list[Case]:
        """Expand a schema's unions. Any value that matches the schema matches one of the cases."""
        if isinstance(schema, bool) or depth > _DEPTH:
            return [] if schema is False else [Case.of({})]
        if id(schema) not in self._known:
            terms = [[term] for term in schema.get("allOf", ())]
            terms += [schema[keyword] for keyword in ("anyOf", "oneOf") if keyword in schema]
            terms += [[target(self._root, schema["$ref"])]] if "$ref" in schema else []
            cases = [Case.of(schema)]
            for branches in terms:
                others = [case for branch in branches for case in self._cases(branch, depth + 1)]
                self._step(sum(len(case.nodes) for case in cases) * len(others))
                cases = [case.intersect(other) for case in cases for other in others]
                self._step(sum(len(case.nodes) for case in cases))
            self._known[id(schema)] = cases
        return self._known[id(schema)]

    def _step(self, count: int = 1) -> None:
        self._steps -= count
        if self._steps < 0:
            raise _OutOfSteps
