"""Tool calls as a Python list: `[name(key=value, ...), ...]`."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import regex

from ct2stream.chat.calls import TOOL_NAME, Calls, load
from ct2stream.chat.literals import CLOSERS, QUOTES, items, literal, quoted, scalar
from ct2stream.chat.parameters import Parameter, Parameters
from ct2stream.chat.scanner import SCALAR, Mismatch, Nesting, Read, Sink, lookahead

KEY = r"""[^\s\x00-\x1f=,()\[\]{}'"]"""
_KEY = re.compile(f"{KEY}*")
_LEADING_ZERO = re.compile(r"0\d")
_LINK = lookahead(r"[^(]{1,128}\(\)\]\(")  # a Markdown link, such as [open()](url)


class _PythonNesting(Nesting):
    quotes, openers, closers = "\"'", "{[(", "}])"


class PythonCalls(Calls):
    """A call needs no marker, so it must name an offered tool and use keyword arguments."""

    _nesting_type = _PythonNesting
    _around_arguments = "["

    @cached_property
    def _next_call(self) -> "regex.Pattern[str]":
        names = "|".join(map(regex.escape, self._schemas))
        return lookahead(rf" ({names})\( ({KEY}{{1,128}} =|\))")

    def _is_between_calls(self) -> bool:
        nesting = self._nesting
        return nesting.open == ["["] and not (nesting.quoted or nesting.has_closed)

    def _items(self) -> Read[None]:
        scanner = self._scanner
        while True:
            yield from scanner.spaces()
            if not (yield from scanner.sees(self._next_call)) or (yield from scanner.sees(_LINK)):
                raise Mismatch
            self.in_array = True
            name = yield from scanner.run(TOOL_NAME)
            yield from scanner.expect("(")
            yield from self.converted(name, self._keywords)
            yield from scanner.spaces()
            has_comma = yield from scanner.take(",")
            yield from scanner.spaces()
            if not has_comma or (yield from scanner.peek()) == "]":
                return
            self._pass_comma()

    def _keywords(self, schema: Mapping[str, Any], send: Sink) -> Read[None]:
        scanner, parameters = self._scanner, Parameters(schema)

        def keyword() -> Read[None]:
            if not (key := (yield from scanner.run(_KEY))):
                raise Mismatch
            yield from scanner.expect("=")
            send(f"{quoted(key)}: ")
            yield from scanner.spaces()
            yield from self._value(parameters.named(key), send)

        send("{")
        yield from items(scanner, send, ")", keyword)
        # If the model leaves out the last parenthesis, the end of the list closes the call.
        if not (yield from scanner.take(")")) and (yield from scanner.peek()) != "]":
            raise Mismatch
        send("}")

    def _value(self, parameter: Parameter, send: Sink) -> Read[None]:
        """Use the schema's type, since small models quote numbers and leave postal codes bare."""
        scanner, takes_text = self._scanner, "string" in parameter.types
        first = yield from scanner.peek()
        if first in CLOSERS or (first in QUOTES and takes_text):
            yield from literal(scanner, send)
        elif first in QUOTES:
            pieces: list[str] = []
            yield from literal(scanner, pieces.append)
            send(parameter.json_of(load("".join(pieces))))
        else:
            word = yield from scanner.run(SCALAR)
            value = scalar(word)
            fits = parameter.takes(value) and not _LEADING_ZERO.match(word)
            send(
                quoted(word)
                if takes_text and value != "null" and not fits
                else parameter.typed(value)
            )
