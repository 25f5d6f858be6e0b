"""A typed Python function, described as a tool."""

import inspect
from typing import Any

import docstring_parser
import pydantic
from pydantic.json_schema import GenerateJsonSchema


class _Schema(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # a title repeats the name, and would cost tokens in every prompt

    def sort(self, value: Any, parent_key: str | None = None) -> Any:
        return value


def describe(function: Any) -> dict[str, Any]:
    """The name, description and parameters, from the signature and the docstring."""
    name = getattr(function, "__name__", "")
    if inspect.isclass(function) or not name.isidentifier():
        raise TypeError(f"A tool must be a function made with def, or a dict, not {function!r}")
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
            raise TypeError(f"Tool {name!r} must take {parameter.name!r} by name, not by position")
        if parameter.annotation is parameter.empty and parameter.kind != parameter.VAR_KEYWORD:
            raise TypeError(f"Tool {name!r} needs a type hint for {parameter.name!r}")
    try:
        schema = pydantic.TypeAdapter(function).json_schema(schema_generator=_Schema)
    except (pydantic.PydanticUserError, NameError) as error:
        raise TypeError(
            f"The type hints of tool {name!r} have no JSON schema, so give it as a dict: "
            f"{str(error).splitlines()[0]}"
        ) from error
    if schema.get("additionalProperties") is False:
        del schema["additionalProperties"]  # models are trained on tools that omit it
    docstring = docstring_parser.parse(inspect.getdoc(function) or "")
    for entry in docstring.params:
        if entry.description and entry.arg_name in schema["properties"]:
            schema["properties"][entry.arg_name]["description"] = entry.description
    description = (docstring.description or "").strip()
    return {"name": name, "description": description, "parameters": schema}
