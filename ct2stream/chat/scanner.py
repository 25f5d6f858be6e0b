"""Reading text that arrives in pieces, as if it were all there.

Each method is a generator that yields when it needs more text. A parser is then plain code, with
`yield from` before each read, and gives the same result wherever the text was split.
"""

import json
import re
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import TypeVar

import regex

T = TypeVar("T")
Read = Generator[None, None, T]
Sink = Callable[[str], object]

# Deeper JSON could pass Python's recursion limit wherever it is next copied or rendered.
MAX_DEPTH = 100
SCALAR = re.compile(r"[-+.\w]*", re.ASCII)
_SPACES = re.compile(r"\s*")
_IN_STRING = re.compile(r'[^",\\\x00-\x1f]*')
_BETWEEN_STRINGS = re.compile(r"[-+.:\w\s]*", re.ASCII)


class Mismatch(Exception):
    """The text is not what was expected, or ends too soon."""


def lookahead(pattern: str) -> "regex.Pattern[str]":
    """A pattern for `Scanner.sees`, in which a space stands for optional whitespace."""
    return regex.compile(pattern.replace(" ", r"\s{0,40}"))


class Nesting:
    """Tracks the open brackets and quotes of a JSON text, whether or not it is valid."""

    quotes, openers, closers = '"', "{[", "}]"

    def __init__(self, text: str = "") -> None:
        self.open: list[str] = []
        self.quoted = ""  # the quote that is open
        self.escaped = False
        self.has_closed = False  # whether the outermost bracket has been closed
        self.feed(text)

    @property
    def in_list(self) -> bool:
        return not self.quoted and self.open[-1:] == ["["]

    def feed(self, text: str) -> None:
        for character in text:
            if self.escaped or character == "\\":
                self.escaped = not self.escaped
            elif self.quoted:
                self.quoted = "" if character == self.quoted else self.quoted
            elif character in self.quotes:
                self.quoted = character
            elif character in self.openers:
                self.open.append(character)
            elif character in self.closers and self.open:
                self._close(character)

    def _close(self, bracket: str) -> None:
        """A list's end closes the objects left open in it. No brace closes the outermost list."""
        if bracket == "]" and "[" in self.open:
            while self.open.pop() != "[":
                pass
        elif self.open != ["["]:
            self.open.pop()
        self.has_closed |= not self.open


class Scanner:
    """A cursor over the text. It can rewind over whatever it has read since the last commit."""

    def __init__(self) -> None:
        self.ended = False
        self._text = ""
        self._at = 0
        self._taken: list[str] = []
        self.tape: list[str] | None = None  # set it to a list to record the committed text

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    @property
    def uncommitted(self) -> str:
        return "".join(self._taken)

    def commit(self) -> None:
        """Forget what has been read so far, so that `rewind` returns to this point."""
        if self.tape is not None:
            self.tape += self._taken
        self._taken.clear()

    def rewind(self) -> None:
        """Go back to the last commit."""
        if self._taken:
            self._text, self._at = self.uncommitted + self._text[self._at :], 0
            self._taken.clear()

    def put_back(self, marker: str) -> None:
        """Go back over the marker that `until` has just returned."""
        self._at -= len(marker)

    def _advance(self, end: int) -> str:
        piece, self._at = self._text[self._at : end], end
        self._taken.append(piece)
        return piece

    def peek(self) -> Read[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def character(self) -> Read[str]:
        if not (yield from self.peek()):
            raise Mismatch
        return self._advance(self._at + 1)

    def take(self, literal: str, *, or_its_start: bool = False) -> Read[bool]:
        """Read `literal` if it comes next, or with `or_its_start`, if the text ends within it."""
        while (ahead := self._text[self._at : self._at + len(literal)]) != literal:
            if not literal.startswith(ahead) or (self.ended and not or_its_start):
                return False
            if self.ended:
                break
            yield
        self._advance(self._at + len(ahead))
        return True

    def take_any(self, literals: Iterable[str]) -> Read[str]:
        """Read the first of `literals` that comes next. Returns it, or "" if none does."""
        for literal in literals:
            if (yield from self.take(literal)):
                return literal
        return ""

    def sees(self, pattern: "regex.Pattern[str]", *, or_its_start: bool = False) -> Read[bool]:
        """Whether `pattern` matches here. Each new piece retries it, so it must match little."""
        while found := pattern.match(self._text, self._at, partial=True):
            if not found.partial or self.ended:
                return or_its_start or not found.partial
            yield
        return False

    def expect(self, literal: str) -> Read[None]:
        """Read `literal`, and the whitespace before it."""
        yield from self.spaces()
        if not (yield from self.take(literal)):
            raise Mismatch

    def run(self, characters: re.Pattern[str], sink: Sink | None = None) -> Read[str]:
        """Read all that a pattern such as `[a-z]*` matches."""
        pieces = []
        while True:
            found = characters.match(self._text, self._at)
            if found and found[0]:
                pieces.append(self._advance(found.end()))
                if sink:
                    sink(found[0])
            if self._at < len(self._text) or self.ended:
                return "".join(pieces)
            yield

    def spaces(self) -> Read[str]:
        return self.run(_SPACES)

    def until(self, markers: Sequence[str], sink: Sink) -> Read[str]:
        """Send text to `sink` and commit it, up to a marker. Returns that, or "" at the end."""
        any_marker = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        starts = tuple(marker[:size] for marker in markers for size in range(1, len(marker)))
        while True:
            found = any_marker.search(self._text, self._at)
            end = found.start() if found else len(self._text)
            if not found and not self.ended and self._text.endswith(starts, self._at):
                end -= max(len(start) for start in starts if self._text.endswith(start, self._at))
            if end > self._at:
                sink(self._text[self._at : end])
            self._at = found.end() if found else end
            self.commit()
            if found or self.ended:
                return found[0] if found else ""
            yield

    def json(
        self, sink: Sink | None = None, next_call: "regex.Pattern[str] | None" = None
    ) -> Read[str]:
        """Read one JSON value. Only its strings and brackets are checked.

        `next_call` matches the start of an array's next call. If it matches at a comma that does
        not separate a list's items, this value was never closed, and Mismatch is raised.
        """
        first = yield from self.peek()
        if first not in ('"', "{", "["):
            return (yield from self.run(SCALAR, sink))
        pieces: list[str] = []

        def keep(piece: str) -> None:
            pieces.append(piece)
            if sink:
                sink(piece)

        nesting = Nesting()
        while True:
            character = yield from self.peek()
            is_expected = character and (nesting.quoted or character in '"{}[],')
            if not is_expected or len(nesting.open) > MAX_DEPTH:
                raise Mismatch
            if (
                character == ","
                and next_call
                and not nesting.in_list
                and (yield from self.sees(next_call))
            ):
                raise Mismatch
            self._advance(self._at + 1)
            # Models put raw line feeds in strings, which a client's JSON parser would reject.
            is_raw = character < " " and not nesting.escaped
            keep(json.dumps(character)[1:-1] if is_raw else character)
            nesting.feed(character)
            if not nesting.open and not nesting.quoted:
                return "".join(pieces)
            if not nesting.escaped:
                yield from self.run(_IN_STRING if nesting.quoted else _BETWEEN_STRINGS, keep)
