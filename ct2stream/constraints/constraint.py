"""The options json_schema, regex, choices and grammar: their checks, and each as Lark."""

import copy
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, EnumType
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from ct2stream.constraints.checking import LONE_SURROGATE, LONGEST, Check, Subgrammar
from ct2stream.constraints.insets import InsetSource
from ct2stream.constraints.schemas import json_expression
from ct2stream.constraints.spelling import CHOICES
from ct2stream.errors import ConstraintError


@dataclass(frozen=True, slots=True)
class Constraint:
    """One of the four options, with a value of the right type that nobody else can change."""

    option: str
    value: Any

    def lark(self, check: Check) -> str:
        """A grammar with its own `start`. Raises ConstraintError."""
        from llguidance import regex_to_lark

        match self.option:
            case "json_schema":
                return f"start: {json_expression(self._schema(), check)}\n"
            case "regex":
                try:
                    lark = f"start: /{regex_to_lark(self.value, 'd')}/\n"  # \d is 0-9 alone
                except UnicodeEncodeError:
                    lark = self.value  # the check says what is wrong with it
            case "choices":
                _check_spellable(self.value)
                return f"start: {CHOICES}\n"
            case _:
                lark = f"{self.value}\n"
                if lark.lstrip().startswith("{"):
                    raise ConstraintError("grammar must be Lark. Pass a schema as json_schema.")
        option = self.option
        check(Subgrammar(lark, option, has_regex=True, as_written=option == "grammar"))
        return lark

    @property
    def insets(self) -> dict[str, InsetSource]:
        """What the placeholders in its grammar stand for."""
        return {CHOICES: tuple(self.value)} if self.option == "choices" else {}

    def _schema(self) -> Any:
        if isinstance(self.value, dict):
            return self.value
        try:
            return self.value.model_json_schema()
        except BaseException as error:
            raise ConstraintError(f"{self.value.__name__} has no JSON Schema: {error}") from error

    def parse(self, text: str) -> Any:
        """The value of a whole reply. Raises ConstraintError if a pydantic model rejects it."""
        if self.option != "json_schema":
            return self.value.get(text, text) if self.option == "choices" else None
        load = json.loads if isinstance(self.value, dict) else self.value.model_validate_json
        try:
            return load(text)
        except BaseException as error:  # a model's own validators may raise anything
            raise ConstraintError(
                f"The reply fits the schema, but it could not be parsed: {error}\n"
                f"The reply was: {text}"
            ) from error


def check_constraint(
    json_schema: Any = None,
    regex: Any = None,
    choices: Any = None,
    grammar: Any = None,
    *,
    stop: Sequence[str] = (),
    target_prefix: str | None = None,
) -> Constraint | None:
    """Check what can be checked at once. Raises TypeError or ValueError."""
    options = {"json_schema": json_schema, "regex": regex, "choices": choices, "grammar": grammar}
    given = [option for option, value in options.items() if value is not None]
    if not given:
        return None
    if len(given) > 1:
        raise ValueError(f"{' and '.join(given)} cannot be used together: pass one of them")
    option, value = given[0], options[given[0]]
    if stop:
        raise ValueError(
            f"stop cannot be used with {option}: it could cut the reply before it matches. "
            "Leave it out: the reply ends when it is complete"
        )
    if target_prefix:
        raise ValueError(
            f"target_prefix cannot be used with {option}: make the prefix a part of {option}"
        )
    if option == "json_schema":
        return Constraint(option, _check_schema(value))
    if option == "choices":
        return Constraint(option, check_choices(option, value))
    if not isinstance(value, str):
        raise TypeError(f"{option} must be a string, not {type(value).__name__}")
    return Constraint(option, value)


def _check_schema(schema: Any) -> Any:
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        return schema
    if not isinstance(schema, Mapping):
        found = f"the class {schema.__name__}" if isinstance(schema, type) else None
        raise TypeError(
            "json_schema must be a dict or the class of a pydantic model, not "
            f"{found or type(schema).__name__}"
        )
    try:
        return copy.deepcopy(dict(schema))
    except RecursionError:
        raise ValueError("json_schema nests beyond the limit of depth: flatten it") from None


def check_choices(name: str, choices: Any) -> dict[str, Any]:
    """Each choice's value, by the text that stands for it. `name` is the argument's."""
    choices = getattr(choices, "__value__", choices)  # of a `type` statement
    typed = isinstance(choices, EnumType) or get_origin(choices) in (Literal, Union, UnionType)
    if not typed and (
        isinstance(choices, str | bytes | type)
        or get_origin(choices)
        or not isinstance(choices, Iterable)
    ):
        raise TypeError(
            f"{name} must be a list of strings, an Enum or a Literal, not {type(choices).__name__}"
        )
    spelled: dict[str, Any] = {}
    for choice in _members(choices) if typed else choices:
        value = choice.value if isinstance(choice, Enum) else choice
        if not isinstance(value, str):
            if not (typed or isinstance(choice, Enum)) or not isinstance(value, int | float | None):
                raise TypeError(f"Each of {name} must be a string, not {type(value).__name__}")
            value = json.dumps(value)
        if spelled.setdefault(value, choice) != choice:
            raise ValueError(f"Two of {name} are both written {value!r}: change one of them")
    if not spelled:
        raise ValueError(f"{name} must hold at least one string")
    return spelled


def _check_spellable(choices: Iterable[str]) -> None:
    if len(text := ",".join(choices)) > LONGEST:
        raise ConstraintError(
            f"choices is too large: it has {len(text):,} characters, and the limit is {LONGEST:,}."
        )
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ConstraintError(f"choices: {LONE_SURROGATE}") from None


def _members(kind: Any) -> Iterator[Any]:
    if isinstance(kind, EnumType):
        yield from kind
    elif get_origin(kind) is Literal:
        yield from get_args(kind)
    elif get_origin(kind) in (Union, UnionType):
        for part in get_args(kind):
            yield from _members(part)
    elif kind is type(None):
        yield None
    else:
        raise TypeError(f"A union of choices may hold only Enums, Literals and None, not {kind}")
