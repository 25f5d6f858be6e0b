"""The options json_schema, regex, choices and grammar: checking them, and writing them as Lark."""

import copy
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, EnumType
from typing import Any, Literal, get_args, get_origin

from ct2stream.constraints.checking import LONGEST, Check, Subgrammar, check_encodable
from ct2stream.constraints.insets import InsetSource
from ct2stream.constraints.schemas import json_expression
from ct2stream.constraints.spelling import CHOICES
from ct2stream.errors import ConstraintError


@dataclass(frozen=True, slots=True)
class Constraint:
    """One of the four options, with a checked copy of its value."""

    option: str
    value: Any

    def lark(self, check: Check) -> str:
        """A whole grammar, with a `start` rule. Raises ConstraintError."""
        from llguidance import regex_to_lark

        if self.option == "json_schema":
            return f"start: {json_expression(self._schema(), check)}\n"
        if self.option == "choices":
            if (length := len(check_encodable(",".join(self.value), "choices"))) > LONGEST:
                raise ConstraintError(
                    f"choices is too large: it has {length:,} characters, and the limit is "
                    f"{LONGEST:,}."
                )
            return f"start: {CHOICES}\n"
        lark = check_encodable(self.value, self.option)
        if self.option == "regex":
            lark = f"start: /{regex_to_lark(lark, 'd')}/"  # With "d", \d matches only 0 to 9.
        elif lark.lstrip().startswith("{"):
            raise ConstraintError("grammar must be Lark. Pass a schema as json_schema.")
        check(Subgrammar(f"{lark}\n", self.option, has_regex=True))
        return f"{lark}\n"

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
        """The value of a finished reply. Raises ConstraintError if pydantic rejects it."""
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
    """Check what needs no compiling. Raises TypeError or ValueError."""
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
        raise ValueError("json_schema is nested too deeply: flatten it") from None


def check_choices(name: str, choices: Any) -> dict[str, Any]:
    """Map the text of each choice to its value. `name` is the argument's name, for errors."""
    choices = getattr(choices, "__value__", choices)  # This unwraps an alias made by `type X =`.
    is_literal = get_origin(choices) is Literal
    if is_literal:
        choices = get_args(choices)
    elif not isinstance(choices, EnumType) and (
        isinstance(choices, str | bytes | type)
        or get_origin(choices)
        or not isinstance(choices, Iterable)
    ):
        given = choices if get_origin(choices) else type(choices).__name__
        raise TypeError(f"{name} must be a list of strings, an Enum or a Literal, not {given}")
    spelled: dict[str, Any] = {}
    for choice in choices:
        value = choice.value if isinstance(choice, Enum) else choice
        if not isinstance(value, str):
            is_typed = is_literal or isinstance(choice, Enum)
            if not (is_typed and isinstance(value, int | float | None)):
                raise TypeError(f"Each of {name} must be a string, not {type(value).__name__}")
            value = json.dumps(value)
        if spelled.setdefault(value, choice) != choice:
            raise ValueError(f"Two of {name} are both written {value!r}: change one of them")
    if not spelled:
        raise ValueError(f"{name} must hold at least one string")
    return spelled
