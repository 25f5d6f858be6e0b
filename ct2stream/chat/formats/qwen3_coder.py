"""Qwen3-Coder and Qwen3.5: `<tool_call><function=name><parameter=key>value</parameter>...`.

A string has no quotes and no escapes, so only the tool's schema tells it from another value.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cache, partial
from itertools import islice
from typing import Any

import regex

from ct2stream.chat.calls import TOOL_NAME, Calls
from ct2stream.chat.formats.base import ARGUMENTS, Layout
from ct2stream.chat.formats.hermes import Hermes
from ct2stream.chat.literals import escaping, literal, quoted
from ct2stream.chat.parameters import Parameter, Parameters
from ct2stream.chat.scanner import Mismatch, Read, Scanner, Sink, lookahead

KEY = r"[^<>\n]"
# A string that has none of these is sure to be read as it was written.
TAGS = ("<function=", "<parameter=", "</parameter>", "</tool_call>")

_MOST_QUOTED = 3  # levels of quoted calls, since a model in a loop would nest them without end
_MOST_NAMES = 256  # a pattern with more would be slow to compile, on CTranslate2's thread
_KEY = re.compile(f"{KEY}*")
_PLAIN = re.compile(r"[^<\r\n]*")
_AFTER_NAME = lookahead("> (<parameter=|</function>|</tool_call>)")
_BRACKET = lookahead(r" [\[{]")
_ONE_WORD = lookahead(r" [-+.\w]{1,100} </?(parameter|function)")
_QUOTED_CALL = lookahead(r"<function=[^<>\n]{1,128}> (<parameter=|</function>)")
_CALL_END = lookahead("</function>")


class Qwen3Coder(Hermes):
    lead = "<function="
    can_quote_calls = True

    def fits(self, template: str) -> bool:
        return all(tag in template for tag in (self.opener, self.lead, "<parameter="))

    def read_calls(self, scanner: Scanner, calls: Calls) -> Read[None]:
        yield from scanner.expect(self.lead)
        name = yield from scanner.run(TOOL_NAME)
        if not name or not (yield from scanner.sees(_AFTER_NAME)):
            raise Mismatch
        yield from scanner.expect(">")
        yield from calls.converted(name, partial(_arguments, scanner))

    def write(self, calls: Sequence[str]) -> str:
        return ""  # Hermes's JSON would teach the model the wrong format

    def layout(self, template: str) -> Layout:
        call = ("NAME>", ARGUMENTS)
        return Layout(call, before=(f" {self.lead}",), after=(" ", self.closer), syntax="xml")


def _value_end(parameters: Parameters, line_end: str) -> "regex.Pattern[str]":
    """A string may contain these tags, so one ends it only if the rest of a call follows.

    Models also leave </parameter> out, so a line that starts a listed parameter ends it too.
    """
    listed = islice(parameters.listed, _MOST_NAMES)
    names = "|".join(regex.escape(f"{name}>", literal_spaces=True) for name in listed)
    return lookahead(
        rf"({line_end}|\n)?</parameter> "
        "(<parameter=|</tool_call>|</function> (</?tool_call>|<function=))"
        rf"|({line_end}|\n)(<parameter=({names})|</function> </tool_call>)"
    )


def _arguments(scanner: Scanner, schema: Mapping[str, Any], send: Sink) -> Read[None]:
    parameters = Parameters(schema)
    value_end = cache(partial(_value_end, parameters))
    send("{")
    separator = ""
    yield from scanner.spaces()
    while (yield from scanner.take("<parameter=")):
        key = yield from scanner.run(_KEY)
        yield from scanner.expect(">")
        send(f"{separator}{quoted(key)}: ")
        # The line end after the tag shows whether a last carriage return belongs to the value.
        end = value_end((yield from scanner.take_any(("\r\n", "\n"))) or "\n")
        yield from _value(scanner, parameters.named(key), end, send)
        yield from scanner.spaces()
        yield from scanner.take("</parameter>")
        yield from scanner.spaces()
        separator = ", "
    if not (yield from scanner.take_any(("</function>", "</tool_call>"))):
        raise Mismatch
    send("}")


def _value(
    scanner: Scanner, parameter: Parameter, end: "regex.Pattern[str]", send: Sink
) -> Read[None]:
    """A value is held back only while its type is in doubt."""
    types = parameter.types
    may_nest = bool(types & {"array", "object"}) and (yield from scanner.sees(_BRACKET))
    if may_nest and "string" not in types:
        yield from scanner.spaces()
        yield from literal(scanner, send)
    elif types == {"string"} or (
        "string" in types and not may_nest and not (yield from scanner.sees(_ONE_WORD))
    ):
        send('"')
        yield from _text(scanner, end, escaping(send))
        send('"')
    else:
        pieces: list[str] = []
        yield from _text(scanner, end, pieces.append)
        send(parameter.json_of("".join(pieces)))


def _text(scanner: Scanner, end: "regex.Pattern[str]", sink: Sink) -> Read[None]:
    """Read up to the end of a value. The tags of a call that it quotes do not end it."""
    depth = 0
    yield from scanner.run(_PLAIN, sink)
    while depth or not (yield from scanner.sees(end, or_its_start=True)):
        if (yield from scanner.sees(_QUOTED_CALL)):
            depth += 1
        elif depth and (yield from scanner.sees(_CALL_END)):
            depth -= 1
        if depth > _MOST_QUOTED:
            raise Mismatch
        sink((yield from scanner.character()))
        yield from scanner.run(_PLAIN, sink)
