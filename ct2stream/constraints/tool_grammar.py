"""One Lark grammar for a whole reply: its reasoning, its tool calls and its answer.

llguidance's lexer takes the longest match and never backtracks. So free text and the marker after
it must be one terminal, unless the marker is a special token. Each run of a call's fixed text is
one terminal too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from ct2stream.chat.dialect import Dialect
from ct2stream.chat.formats import FORMATS
from ct2stream.chat.formats.base import ARGUMENTS, NAME, Format, Layout, Syntax
from ct2stream.chat.formats.qwen3_coder import TAGS
from ct2stream.chat.tools import Toolset
from ct2stream.constraints.canonical import Node, Schema, shown
from ct2stream.constraints.checking import Check
from ct2stream.constraints.constraint import Constraint
from ct2stream.constraints.insets import Unquoted
from ct2stream.constraints.parameters import one_string
from ct2stream.constraints.patterns import SPACE, escape
from ct2stream.constraints.schemas import check_has_keyword, json_expression
from ct2stream.constraints.spelling import TOOL_INPUTS
from ct2stream.errors import ConstraintError, PromptError

_ANY = "(?s:.*)"


def reply_grammar(
    dialect: Dialect,
    toolset: Toolset | None,
    prompt_ids: Sequence[int],
    constraint: Constraint | None,
    check: Check,
) -> str | None:
    """The grammar, or None if there is nothing to enforce. `constraint` applies to the answer."""
    answer = constraint.lark(check) if constraint else None
    reasoning = dialect.reasoning_after(prompt_ids)
    free = answer is None and not (toolset and toolset.required)
    if free and not (toolset and toolset.enforced):
        return None
    if answer is not None and toolset and not toolset.allowed:
        toolset = None
    if not toolset and reasoning == "unlikely":
        return answer

    grammar = _Grammar(dialect, check)
    if toolset:
        if dialect.format is None:
            raise PromptError(
                "ct2stream has no grammar for this model's tool calls, so it cannot enforce "
                "tool_choice, strict, or a constraint beside tools. Leave those out, or load the "
                f"model with reply_format= one of {', '.join(FORMATS)}."
            )
        body = grammar.with_tools(dialect.format, toolset, answer)
    else:
        body = grammar.nest(answer or "")
    think, end_think = dialect.think
    thought = grammar.up_to(grammar.text_without(end_think), end_think)
    if not free:
        # The reply's parser drops up to two line feeds after the reasoning. If a choice starts with
        # a line feed, require both, so that the choice keeps its own.
        choices = constraint.value if constraint and constraint.option == "choices" else ()
        needs_two = any(choice.startswith("\n") for choice in choices)
        thought += r" /\n\n/" if needs_two else r" /\n{1,2}/"
    if reasoning == "open":
        body = f"{thought} {body}"
    elif reasoning == "likely" or free:
        body = f"({grammar.pieces([think])} {thought})? {body}"
    return "\n".join([f"start: {body}", *grammar.lines, ""])


def placeholders(toolset: Toolset) -> dict[str, str]:
    """The placeholder token for the string of each tool that has a grammar or a regex."""
    return dict(zip(toolset.formats, TOOL_INPUTS, strict=False))


def tool_input(dialect: Dialect, lark: str) -> str | Unquoted:
    """The inset for a tool's string that must match this grammar."""
    is_xml = dialect.format and dialect.format.layout(dialect.template).syntax == "xml"
    return Unquoted(lark, TAGS) if is_xml else lark


def _parameters(function: Mapping[str, Any]) -> dict[str, Any]:
    check_has_keyword(function.get("parameters", {}), function["name"])
    schema = {"type": "object", **function.get("parameters", {"properties": {}})}
    if schema.get("properties") == {} and not schema.get("required"):
        schema.setdefault("additionalProperties", False)
    return schema


def _arguments(function: Mapping[str, Any], required: bool, check: Check, syntax: Syntax) -> str:
    """A rule for a tool's arguments. A required call follows its schema even if not strict."""
    name, strict, warning = function["name"], bool(function.get("strict")), ""
    if strict or required:
        try:
            return json_expression(_parameters(function), check, name, strict, syntax=syntax)
        except ConstraintError as error:
            if strict:
                raise
            warning = f"Tool {name!r} may be called with any object: {shown(str(error))}"
    return json_expression(
        {"type": "object"}, lambda part: check(part._replace(warning=warning)), syntax=syntax
    )


def _call_as_json(function: Mapping[str, Any], key: str, check: Check) -> str:
    """A whole call as `%json`, the only form that llguidance can follow beside a JSON answer."""
    schema = _parameters(function) if function.get("strict") else {"type": "object"}

    def call(arguments: Schema) -> Node:
        properties = {"name": {"const": function["name"]}, key: arguments}
        closed = {"required": [*properties], "additionalProperties": False}
        return {"type": "object", "properties": properties, **closed}

    return json_expression(schema, check, function["name"], within=call)


def _bare_start(toolset: Toolset) -> str:
    """A regex for the text that the reply's parser takes as the start of a call with no opener."""
    names = "|".join(map(escape, sorted(toolset.schemas)))
    as_json = rf'\{{ ("type" : "function" , )*"name" : "(?:{names})"'
    return rf"{as_json}|\[ (?:{names})\(".replace(" ", r"\s*")


class _Grammar:
    """Collects definitions. Each method returns an expression for use in a rule."""

    def __init__(self, dialect: Dialect, check: Check) -> None:
        self._dialect, self._check = dialect, check
        self._names: dict[str, str] = {}
        self._markers = {dialect.think.start}

    @property
    def lines(self) -> list[str]:
        return [f"{name}: {body}" for body, name in self._names.items()]

    def _define(self, body: str, stem: str = "rule") -> str:
        return self._names.setdefault(body, f"{stem}_{len(self._names)}")

    def nest(self, lark: str) -> str:
        return self._define(f"%lark {{\n{lark}\n}}")

    def text_without(self, *markers: str, start: str = "") -> str:
        """Free text that contains none of `markers`, and does not start with the regex `start`."""
        unwanted = f"{_ANY}(?:{'|'.join(map(escape, markers))})" + (start and rf"|\s*(?:{start})")
        return self._define(f"/{_ANY}/ & ~/(?:{unwanted}){_ANY}/", "TEXT")

    def up_to(self, text: str, marker: str) -> str:
        if marker in self._dialect.special:
            return f"{text} {self.pieces([marker])}"
        return self._define(f"{text} /{escape(marker)}/", "TEXT")

    def pieces(self, pieces: Sequence[str], name: str = "", arguments: str = "") -> str:
        """An expression that matches the pieces of a Layout, for one tool's name and arguments."""
        special, parts = self._dialect.special, []
        for is_separate, run in groupby(
            pieces, lambda piece: piece == ARGUMENTS or piece in special
        ):
            if is_separate:
                parts += [arguments if p == ARGUMENTS else f"<[{special[p]}]>" for p in run]
            else:
                regex = "".join(escape(p) if p in self._markers else p for p in run)
                parts.append(f"/{regex.replace(' ', SPACE).replace(NAME, escape(name))}/")
        return " ".join(parts)

    def with_tools(self, format: Format, toolset: Toolset, answer: str | None) -> str:
        self._markers |= {*format.openers, *format.markers}
        # Free text must not start like reasoning or like a call, or it would be parsed as one.
        start = escape(self._dialect.think.start)
        if format.bare:
            start += f"|{_bare_start(toolset)}"
        if not toolset.allowed:
            return self.text_without(*format.starts, *format.markers, start=start)
        layout = format.layout(self._dialect.template)
        arguments = self._arguments_of(toolset, layout.syntax)
        calls = self._calls(layout, arguments)

        def rest() -> str:
            """The calls, without the layout's `before`."""
            return self._calls(replace(layout, before=()), arguments)

        opener = self._define(" | ".join(self.pieces([one]) for one in format.openers))
        space = self.pieces([" "])
        if toolset.required and format.bare:
            return f"{opener}? {calls} {space}"
        only_calls = f"({opener} {calls} {space})+"
        if toolset.required:
            return only_calls
        if answer is not None:
            key, formats = format.bare, toolset.formats
            plain = [f for f in toolset.allowed if f["name"] not in formats]
            if layout.syntax == "python":
                # A JSON answer's `[` is a terminal of its own, so the calls' `[` must be one too.
                bare = [f"{self.pieces(layout.before)} {rest()}" if "%json" in answer else calls]
            else:
                bare = [_call_as_json(f, key, self._check) for f in plain] if key else []
            return self._define(
                " | ".join([self.nest(answer), only_calls, *map(self._define, bare)])
            )

        def then_calls(text: str) -> str:
            ways = [f"{self.up_to(text, one)} {calls}" for one in format.openers]
            if format.lead:
                ways.append(f"{self.up_to(text, format.lead)} {rest()}")
            return self._define(" | ".join(ways))

        first, later = (self.text_without(*format.starts, start=s) for s in (start, ""))
        begun = then_calls(first)
        if format.bare:  # text after a call could be read as another
            return self._define(f"{first} | {begun} {space} | {calls} {space}")
        return self._define(f"{first} | {begun} {then_calls(later)}* {later}")

    def _arguments_of(self, toolset: Toolset, syntax: Syntax) -> dict[str, str]:
        """The rule for each tool's arguments."""
        strings, rules = placeholders(toolset), {}
        for function in toolset.allowed:
            if (name := function["name"]) in strings:
                arguments = one_string(function, strings[name], syntax)
            else:
                arguments = _arguments(function, toolset.required, self._check, syntax)
            rules[name] = self._define(arguments)
        return rules

    def _calls(self, layout: Layout, arguments: Mapping[str, str]) -> str:
        """A rule for everything that follows one opener."""

        def call(*before: str) -> str:
            each = (self.pieces([*before, *layout.call], *tool) for tool in arguments.items())
            return self._define(" | ".join(each))

        more = f"({self.pieces(layout.between)} {call()})*" if layout.between else ""
        return self._define(f"{call(*layout.before)} {more} {self.pieces(layout.after)}")
