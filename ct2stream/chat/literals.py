"""Reading Python or JSON literals, and streaming them out as JSON text."""

import json
import re
from collections.abc import Callable
from contextlib import suppress

from ct2stream.chat.scanner import MAX_DEPTH, SCALAR, Mismatch, Read, Scanner, Sink

QUOTES = ('"""', "'''", '"', "'")
CLOSERS = {"[": "]", "(": ")", "{": "}"}
PYTHON_WORDS = {"true": "True", "false": "False", "null": "None"}
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?")
_IN_STRING = re.compile(r"""[^"'\\]*""")
_HEX_DIGITS = re.compile("[0-9a-fA-F]*")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def escaping(send: Sink) -> Sink:
    """A sink for the pieces of a string, which sends them on without quotes around them."""
    return lambda text: send(quoted(text)[1:-1])


def scalar(word: str) -> str:
    """A number, a boolean or null, as JSON. A word that is valid JSON keeps its spelling."""
    for in_json, in_python in PYTHON_WORDS.items():
        if word in (in_json, in_python):
            return in_json
    if _NUMBER.fullmatch(word):
        return word
    for number in (int, float):
        with suppress(ValueError):
            return json.dumps(number(word), allow_nan=False)
    raise Mismatch


def literal(scanner: Scanner, send: Sink, depth: int = 1) -> Read[None]:
    """Read one value. A tuple becomes an array."""
    if quote := (yield from scanner.take_any(QUOTES)):
        yield from _string(scanner, send, quote)
    elif opener := (yield from scanner.take_any(CLOSERS)):
        yield from _collection(scanner, send, opener, depth)
    else:
        send(scalar((yield from scanner.run(SCALAR))))


def whole_literal(text: str) -> str:
    """Convert a text to JSON. Raises Mismatch unless the text is exactly one literal."""
    scanner, pieces = Scanner(), list[str]()

    def read() -> Read[None]:
        yield from literal(scanner, pieces.append)
        if (yield from scanner.peek()):
            raise Mismatch

    scanner.feed(text)
    scanner.ended = True
    next(read(), None)
    return "".join(pieces)


def items(scanner: Scanner, send: Sink, closer: str, item: Callable[[], Read[None]]) -> Read[None]:
    """Read comma-separated items, allowing a trailing comma. The closer is left unread."""
    is_first = True
    while is_first or (yield from scanner.take(",")):
        yield from scanner.spaces()
        if (yield from scanner.peek()) == closer:
            return
        if not is_first:
            send(", ")
        yield from item()
        yield from scanner.spaces()
        is_first = False


def _collection(scanner: Scanner, send: Sink, opener: str, depth: int) -> Read[None]:
    if depth >= MAX_DEPTH:
        raise Mismatch
    is_object = opener == "{"

    def item() -> Read[None]:
        if is_object:
            if (yield from scanner.peek()) in QUOTES:
                yield from literal(scanner, send)
            else:
                send(quoted(scalar((yield from scanner.run(SCALAR)))))
            yield from scanner.expect(":")
            send(": ")
            yield from scanner.spaces()
        yield from literal(scanner, send, depth + 1)

    send("{" if is_object else "[")
    yield from items(scanner, send, CLOSERS[opener], item)
    yield from scanner.expect(CLOSERS[opener])
    send("}" if is_object else "]")


def _string(scanner: Scanner, send: Sink, quote: str) -> Read[None]:
    send('"')
    send_text = escaping(send)
    yield from scanner.run(_IN_STRING, send_text)
    while not (yield from scanner.take(quote)):
        if (character := (yield from scanner.character())) == "\\":
            send((yield from _escape(scanner, quote)))
        else:
            send_text(character)
        yield from scanner.run(_IN_STRING, send_text)
    send('"')


def _escape(scanner: Scanner, quote: str) -> Read[str]:
    """Convert the escape after a backslash to JSON. A slash is escaped only in double quotes."""
    letter = yield from scanner.character()
    if letter in '"\\bfnrtu' or (letter == "/" and quote == '"'):
        return f"\\{letter}"
    if letter not in "'\navxU01234567":  # Python keeps the backslash of any other
        return quoted(f"\\{letter}")[1:-1]
    digits = yield from scanner.run(_HEX_DIGITS)
    try:
        return json.dumps(f"\\{letter}{digits}".encode().decode("unicode_escape"))[1:-1]
    except UnicodeDecodeError:
        raise Mismatch from None
