"""Checking the tools that a caller offers."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ct2stream.errors import about

Tool = Mapping[str, Any] | Callable[..., Any]
ToolChoice = Literal["auto", "none", "required"] | Mapping[str, Any]

# A name goes into prompts, JSON and grammars as it is.
_NAME = re.compile(r"[\w.:/-]{1,128}")
MOST_FORMATS = 16  # tools with a grammar or a regex, in one request
_FORMATS = ("grammar", "regex")
_SHAPE = '{"type": "function", "function": {"name": ...}}'


@dataclass(frozen=True, slots=True)
class Toolset:
    """A request's tools. The template sees `specs`, and the model may call `allowed`."""

    specs: tuple[dict[str, Any], ...]
    allowed: tuple[dict[str, Any], ...]
    required: bool
    parallel: bool
    keeps_broken: bool = False

    @property
    def schemas(self) -> dict[str, dict[str, Any]]:
        """The parameters of each tool, by its name."""
        functions = (spec["function"] for spec in self.specs)
        return {function["name"]: function.get("parameters", {}) for function in functions}

    @property
    def enforced(self) -> bool:
        """Whether these options need a grammar to enforce them."""
        strict = self.formats or any(function.get("strict") for function in self.allowed)
        return self.required or not self.allowed or bool(strict)

    @property
    def formats(self) -> dict[str, tuple[str, str]]:
        """Maps each tool that has a pattern to ("grammar" or "regex", that pattern)."""
        return {f["name"]: (key, f[key]) for f in self.allowed for key in _FORMATS if key in f}


@about("tools")
def check_tools(
    tools: Any, tool_choice: Any = None, parallel_tool_calls: Any = None, keep_broken: Any = False
) -> Toolset | None:
    """Return a checked copy of the tools, or None if there are none."""
    if isinstance(tools, str | bytes | Mapping) or not isinstance(tools, Iterable | None):
        raise TypeError(f"tools must be a list of typed functions, or of dicts like {_SHAPE}")
    if not isinstance(parallel_tool_calls, bool | None):
        raise TypeError("parallel_tool_calls must be True or False")
    if not isinstance(keep_broken, bool):
        raise TypeError("keep_broken_calls must be True or False")
    specs = tuple(_check_tool(tool, index) for index, tool in enumerate(tools or ()))
    functions = {spec["function"]["name"]: spec["function"] for spec in specs}
    if len(functions) < len(specs):
        [(name, _)] = Counter(spec["function"]["name"] for spec in specs).most_common(1)
        raise ValueError(f"Two tools are named {name!r}. Give each a name of its own")
    if sum(key in function for function in functions.values() for key in _FORMATS) > MOST_FORMATS:
        raise ValueError(f"At most {MOST_FORMATS} tools may have a grammar or a regex. Offer fewer")
    # The model is not shown a tool's grammar or regex.
    specs = tuple(
        {**spec, "function": {k: v for k, v in spec["function"].items() if k not in _FORMATS}}
        for spec in specs
    )
    return _choose(tool_choice, specs, functions, parallel_tool_calls is not False, keep_broken)


@about("tool_choice")
def _choose(
    tool_choice: Any,
    specs: tuple[dict[str, Any], ...],
    functions: Mapping[str, dict[str, Any]],
    parallel: bool,
    keep_broken: bool,
) -> Toolset | None:
    match tool_choice:
        case None | "auto" | "none" if not specs:
            return None
        case "none":
            return Toolset(specs, (), False, parallel)
        case None | "auto" | "required" if specs:
            required = tool_choice == "required"
            return Toolset(specs, tuple(functions.values()), required, parallel, keep_broken)
        case "required":
            raise ValueError("tool_choice='required' needs at least one tool in tools")
        case {"function": {"name": str(name)}} if tool_choice.get("type", "function") == "function":
            if name not in functions:
                raise ValueError(f"tool_choice names {name!r}, which is not among the tools")
            return Toolset(specs, (functions[name],), True, False, keep_broken)
    raise ValueError(f"tool_choice must be 'auto', 'none', 'required' or like {_SHAPE}")


def _check_tool(tool: Any, index: int) -> dict[str, Any]:
    if callable(tool):
        from ct2stream.chat.functions import describe  # pydantic takes a while to import

        tool = {"type": "function", "function": describe(tool)}
    typed = isinstance(tool, Mapping) and tool.get("type", "function") == "function"
    given = tool.get("function") if typed else None
    if not isinstance(given, Mapping) or not isinstance(name := given.get("name"), str):
        raise TypeError(f"Tool {index} must be a typed function, or a dict like {_SHAPE}")
    if not _NAME.fullmatch(name):
        raise ValueError(
            f"The name of tool {index} must be 1 to 128 letters, digits and any of _-.:/, "
            f"not {name[:140]!r}"
        )
    kinds = {"description": str, "parameters": dict, "strict": bool, "grammar": str, "regex": str}
    for key, kind in kinds.items():
        if not isinstance(given.get(key), kind | None):
            raise TypeError(f"The {key!r} of tool {name!r} must be a {kind.__name__}")
    if (given.get("parameters") or {}).get("type", "object") != "object":
        raise ValueError(f"The 'parameters' of tool {name!r} must be a schema of type 'object'")
    # SDKs write None for what was left out, and templates would print it.
    function = {key: value for key, value in given.items() if value is not None}
    if formats := [key for key in _FORMATS if key in function]:
        _check_one_string(function, formats)
    try:
        text = json.dumps(function, ensure_ascii=False, allow_nan=False).encode()
        return {"type": "function", "function": json.loads(text)}
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"Tool {name!r} must hold only JSON values: {error}") from None


def _check_one_string(function: Mapping[str, Any], formats: list[str]) -> None:
    match function, formats:
        case {"parameters": {"properties": dict(properties)}}, [_]:
            match list(properties.values()):
                case [{"type": "string"}]:
                    return
    raise ValueError(
        f"Tool {function['name']!r} may have either a grammar or a regex, and only if its one "
        "parameter is a string"
    )
