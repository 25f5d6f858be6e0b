"""Reading tool calls that are written in JSON. Each format adds its own markers around them."""

import json
import re
import secrets
import string
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import regex

from ct2stream.chat.scanner import Mismatch, Nesting, Read, Scanner, Sink, lookahead
from ct2stream.events import Event, ToolCall, ToolCallDelta

NEXT = ","
TOOL_NAME = re.compile(r"[\w.:/-]*")
Schemas = Mapping[str, Mapping[str, Any]]  # the parameters of each offered tool, by its name
_SPARE_BRACES = re.compile(r"[\s}]*")


def new_call_id() -> str:
    """Nine letters and digits, because Mistral's templates accept no other kind of id."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def arguments_text(arguments: Any) -> str:
    """Raises ValueError for NaN, infinity or a lone surrogate, which clients cannot parse."""
    return json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode().decode()


def load(text: str) -> Any:
    """Parse JSON. Raises Mismatch if it is invalid, or could not be sent to a client."""
    try:
        value = json.loads(text)
        arguments_text(value)
    except (ValueError, RecursionError):
        raise Mismatch from None
    return value


class Calls:
    """Reads calls, and emits their events. Each method raises Mismatch if it finds no call.

    With `keep_broken`, a broken call whose deltas have begun stays a call instead of becoming text.
    """

    _nesting_type = Nesting
    _around_arguments = "[{"  # the brackets that are open when the arguments of a call begin

    def __init__(
        self,
        scanner: Scanner,
        schemas: Schemas,
        emit: Callable[[Event], None],
        keep_broken: bool = False,
    ) -> None:
        self.unfinished: Sink | None = None  # receives the rest of a broken call that is kept
        self.in_array = False  # in an array, more calls may follow a broken one
        self._nesting = Nesting()  # the array's nesting at the scanner's last commit
        self._keep_broken = keep_broken
        self._scanner = scanner
        self._schemas = schemas
        self._emit = emit
        self._begun = 0

    def _begin(self, name: str) -> tuple[str, Callable[[str], None]]:
        index, call_id = self._begun, new_call_id()
        self._begun += 1
        if self._keep_broken:
            self._nesting = self._nesting_type(self._around_arguments)

        def send(piece: str) -> None:
            self._emit(ToolCallDelta(index, call_id, name, piece))
            if self._keep_broken:
                self._scanner.commit()
                self.unfinished = send
                if self.in_array:
                    self._nesting.feed(piece)

        return call_id, send

    def _finish(self, call: ToolCall) -> None:
        self.unfinished = None
        self._scanner.commit()
        self._emit(call)

    def _whole(self, name: str, arguments: Any) -> ToolCall:
        """Emit arguments in one delta. They were quoted, absent, or written before the name."""
        if isinstance(arguments, str):
            arguments = load(arguments or "{}")
        if not isinstance(arguments, dict | None):
            raise Mismatch
        call_id, send = self._begin(name)
        send(arguments_text(arguments or {}))
        return ToolCall(call_id, name, arguments or {})

    def _arguments(self, name: str) -> Read[ToolCall]:
        if (yield from self._scanner.peek()) != "{":
            return self._whole(name, load((yield from self._scanner.json())))
        call_id, send = self._begin(name)
        next_call = self._next_call if self.in_array else None
        return ToolCall(call_id, name, load((yield from self._scanner.json(send, next_call))))

    @cached_property
    def _next_call(self) -> "regex.Pattern[str]":
        """How the next call of an array starts, with or without its comma."""
        names = "|".join(map(regex.escape, self._schemas))
        return lookahead(rf',? \{{ ("name" : "({names})"|"(arguments|parameters)" :)')

    def arguments(self, name: str) -> Read[None]:
        """Read the arguments of a call whose name is already known."""
        yield from self._scanner.spaces()
        self._finish((yield from self._arguments(name)))

    def converted(
        self, name: str, read: Callable[[Mapping[str, Any], Sink], Read[None]]
    ) -> Read[None]:
        """Read arguments that are not JSON. `read` gets the tool's schema, and converts them."""
        call_id, send = self._begin(name)
        pieces: list[str] = []

        def keep(piece: str) -> None:
            pieces.append(piece)
            send(piece)

        yield from read(self._schemas.get(name, {}), keep)
        self._finish(ToolCall(call_id, name, load("".join(pieces))))

    def object(self, *, marked: bool = True) -> Read[None]:
        """Read `{"name": ..., "arguments": {...}}`.

        An object that no marker precedes may just be an answer in JSON. So it counts as a call
        only if it names an offered tool, and then gives arguments.
        """
        scanner = self._scanner
        name: str | None = None
        call: ToolCall | None = None
        early: list[Any] = []
        yield from scanner.expect("{")
        while True:
            yield from scanner.spaces()
            key = load((yield from scanner.json()))
            yield from scanner.expect(":")
            yield from scanner.spaces()
            if key == "name" and name is None:
                text = yield from scanner.json()
                name = load(text)
                if not (isinstance(name, str) and name and (marked or text[1:-1] in self._schemas)):
                    raise Mismatch
            elif key in ("arguments", "parameters") and not call and not early:
                if name:
                    call = yield from self._arguments(name)
                elif marked:
                    early.append(load((yield from scanner.json())))
                else:
                    raise Mismatch
            elif key == "type":
                yield from scanner.expect('"function"')
            elif key == "id" and marked:
                yield from scanner.json()
            else:
                raise Mismatch  # a ToolCall would lose an unknown key, so show it as text
            yield from scanner.spaces()
            if not (yield from scanner.take(",")):
                break
            yield from scanner.spaces()
            if call and self.in_array and (yield from scanner.peek()) == "{":
                break
        # Small models often leave out the last brace. The call counts if its arguments are whole.
        closed = yield from scanner.take("}")
        if not call:
            if not (name and marked and closed):
                raise Mismatch
            call = self._whole(name, early[0] if early else None)
        self._finish(call)

    def array(self) -> Read[None]:
        """Read a JSON array of calls."""
        self._nesting = self._nesting_type()
        yield from self._scanner.expect("[")
        yield from self._until_array_ends()

    def rest_of_array(self) -> Read[None]:
        """Read the rest of an array, from just after its opening bracket or one of its commas."""
        self._nesting = self._nesting_type("[")
        yield from self._until_array_ends()

    def _until_array_ends(self) -> Read[None]:
        yield from self._items()
        self.in_array = False
        yield from self._scanner.expect("]")

    def _items(self) -> Read[None]:
        scanner, self.in_array = self._scanner, True
        while True:
            yield from self.object()
            yield from scanner.run(_SPARE_BRACES)
            if not (yield from scanner.take(",")) and (yield from scanner.peek()) != "{":
                return
            self._pass_comma()

    def _pass_comma(self) -> None:
        self._scanner.commit()
        self._nesting = self._nesting_type("[")

    def _is_between_calls(self) -> bool:
        """False inside a list in a call's arguments, and after the array has ended."""
        nesting = self._nesting
        return not (nesting.has_closed or (nesting.in_list and len(nesting.open) > 1))

    def until_next(self, markers: Sequence[str], sink: Sink) -> Read[str]:
        """Send the rest of a broken call to `sink`. Returns the marker that ends it, or NEXT."""
        scanner, nesting = self._scanner, self._nesting

        def follow(text: str) -> None:
            nesting.feed(text)
            sink(text)

        while (marker := (yield from scanner.until([*markers, NEXT], follow))) == NEXT:
            if self._is_between_calls() and (yield from scanner.sees(self._next_call)):
                break
            follow(NEXT)
        return marker
