"""Splitting a reply's text into reasoning, tool calls and the answer."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from ct2stream.chat.calls import NEXT, Calls, Schemas
from ct2stream.chat.formats import format_named
from ct2stream.chat.formats.base import Format
from ct2stream.chat.scanner import Mismatch, Read, Scanner, Sink
from ct2stream.chat.tools import Tool, check_tools
from ct2stream.events import Event, ReasoningDelta, TextDelta, ToolCall, ToolCallDelta


class Tags(NamedTuple):
    start: str
    end: str


THINK = Tags("<think>", "</think>")
MISTRAL_THINK = Tags("[THINK]", "[/THINK]")
RESPONSE = Tags("<response>", "</response>")  # Granite 3.3 puts these around its answer


def _joined(events: list[Event]) -> list[Event]:
    """Merge each run of adjacent deltas of one kind into a single delta."""
    if len(events) < 2:
        return events
    joined: list[Event] = []
    for _, group in groupby(events, lambda event: (type(event), getattr(event, "id", None))):
        first, *rest = run = list(group)
        if rest and isinstance(first, ToolCallDelta):
            pieces = [event.arguments for event in run if isinstance(event, ToolCallDelta)]
            first = replace(first, arguments="".join(pieces))
        elif rest and isinstance(first, TextDelta | ReasoningDelta):
            first = type(first)("".join(getattr(event, "text", "") for event in run))
        joined.append(first)
    return joined


class Trimmer:
    """Holds back whitespace until it is known whether text follows it, or a marker."""

    def __init__(self, trim_start: bool) -> None:
        self._trim_start = trim_start
        self._begun = False
        self._held: list[str] = []

    def push(self, text: str) -> str:
        if self._trim_start:
            text = text.lstrip()
        body = text.rstrip()
        if not body:
            self._held.append(text)
            return ""
        held, self._held = "".join(self._held), [text[len(body) :]]
        self._begun, self._trim_start = True, False
        return held + body

    def interrupt(self) -> None:
        """Note that something such as a call splits the text. Only one gap around it is kept."""
        held = "".join(self._held) if self._begun else ""
        self._held = [held]
        self._trim_start = bool(held) or not self._begun

    def flush(self) -> str:
        return "" if self._trim_start else "".join(self._held)


class Parser:
    """A streaming parser for one reply. With no `format`, it does not look for tool calls.

    `thinking` has the tags that may surround reasoning, and `wrapper` those that may surround the
    answer after it. `verbatim` is for an answer under a grammar: no character of it is dropped, and
    calls can only come instead of it.
    """

    def __init__(
        self,
        format: Format | None,
        schemas: Schemas,
        *,
        thinking: Sequence[Tags] = (THINK,),
        wrapper: Tags | None = None,
        in_reasoning: bool = False,
        verbatim: bool = False,
        keep_broken: bool = False,
    ) -> None:
        self.reasoned = in_reasoning
        self.answering = False  # whether it is too late for reasoning
        self._schemas, self._verbatim = schemas, verbatim
        self._events: list[Event] = []
        self._called = self._cut = False
        self._scanner = Scanner()
        self._answer = Trimmer(trim_start=False)
        calls_type = format.calls_type if format else Calls
        self._calls = calls_type(self._scanner, schemas, self._on_call, keep_broken)
        self._steps = self._reply(format, thinking, wrapper)

    def push(self, text: str) -> list[Event]:
        self._scanner.feed(text)
        next(self._steps, None)
        events, self._events = self._events, []
        return _joined(events)

    def flush(self, cut: bool = False) -> list[Event]:
        """`cut` is true if the reply was cut short."""
        self._scanner.ended, self._cut = True, cut
        return self.push("")

    def _reply(
        self, format: Format | None, thinking: Sequence[Tags], wrapper: Tags | None
    ) -> Read[None]:
        scanner = self._scanner
        markers = [*format.starts, *format.markers] if format else []
        if thinking:
            yield from self._reasoning(thinking, format)
        if wrapper and self.reasoned:
            yield from scanner.spaces()
            if (yield from scanner.take(wrapper.start)):
                yield from scanner.spaces()
                scanner.commit()
                markers.append(wrapper.end)
            scanner.rewind()
        self.answering = True
        marker = ""
        if format and (format.bare or self._verbatim):
            yield from scanner.spaces()
            if (yield from scanner.take_any(format.openers)):
                scanner.commit()
                marker = yield from self._read_calls(format, markers)
            elif format.bare:
                marker = yield from self._read_calls(format, markers)
            scanner.rewind()
        if not markers or (self._verbatim and not self._called):
            yield from scanner.until((), lambda text: self._events.append(TextDelta(text)))
            return
        while marker := marker or (yield from scanner.until(markers, self._on_text)):
            if wrapper and marker == wrapper.end:
                self._answer.interrupt()
            if format and marker in format.starts:
                if marker == format.lead:
                    scanner.put_back(marker)
                marker = yield from self._read_calls(format, markers)
            else:
                marker = ""
        if rest := self._answer.flush():
            self._events.append(TextDelta(rest))

    def _reasoning(self, thinking: Sequence[Tags], format: Format | None) -> Read[None]:
        """Read reasoning, which only starts a reply. Tags that appear later are ordinary text."""
        scanner, closers = self._scanner, dict(thinking)
        yield from scanner.spaces()
        start = yield from scanner.take_any(closers)
        ends = [closers[start]] if start else list(closers.values())
        opened = bool(start) or self.reasoned
        if not opened and (self._verbatim or not (yield from scanner.take_any(ends))):
            scanner.rewind()
            return
        self.reasoned = True
        if opened:
            thought = Trimmer(trim_start=True)

            def on_thought(text: str) -> None:
                if text := thought.push(text):
                    self._events.append(ReasoningDelta(text))

            markers = [*ends, *(format.openers if format else ())]
            while (marker := (yield from scanner.until(markers, on_thought))) not in ("", *ends):
                assert format is not None
                on_thought((yield from self._last_calls(format, marker, markers)))
        if self._verbatim:  # the grammar allows up to two line feeds before the answer
            yield from scanner.take("\n")
            yield from scanner.take("\n")
        else:
            yield from scanner.spaces()
        scanner.commit()

    def _last_calls(self, format: Format, opener: str, markers: list[str]) -> Read[str]:
        """Calls within reasoning count if the model ends its reply with them.

        Any other calls are part of the reasoning, and their text is returned. If a broken call
        quotes an opener, the openers are removed from `markers`, so no later call is looked for.
        """
        scanner, tape, events = self._scanner, [opener], list[Event]()
        calls = format.calls_type(scanner, self._schemas, events.append)
        scanner.tape = tape
        while True:
            try:
                yield from format.read(scanner, calls)
                scanner.commit()
            except Mismatch:
                if format.can_quote_calls and format.opener in scanner.uncommitted:
                    markers[:] = set(markers).difference(format.openers)
                scanner.rewind()
            yield from scanner.spaces()
            if not (yield from scanner.take_any(format.openers)):
                break
            scanner.commit()
        is_last = not (yield from scanner.peek()) and not self._cut
        scanner.rewind()
        scanner.tape = None
        whole = {event.id for event in events if isinstance(event, ToolCall)}
        if not (is_last and whole and all(getattr(event, "id", "") in whole for event in events)):
            return "".join(tape)
        self._events += events
        return ""

    def _read_calls(self, format: Format, markers: Sequence[str]) -> Read[str]:
        """Read the calls after an opener. Returns the marker that ended a broken one, if any."""
        calls, reading = self._calls, format.read(self._scanner, self._calls)
        while True:
            try:
                yield from reading
                self._scanner.commit()
            except Mismatch:
                if not calls.unfinished:
                    yield from self._show_start(format)
                self._scanner.rewind()
            send, calls.unfinished = calls.unfinished, None
            sink = self._on_text if send is None else self._rest_of_call(send)
            may_go_on, calls.in_array = calls.in_array, False
            if not may_go_on:
                return (yield from self._scanner.until(markers, sink)) if send else ""
            if (marker := (yield from calls.until_next(markers, sink))) != NEXT:
                return marker
            reading = calls.rest_of_array()

    def _show_start(self, format: Format) -> Read[None]:
        """Emit as text the part of a broken call that would start a call if it were reread."""
        scanner = self._scanner
        if not format.can_quote_calls:
            scanner.rewind()
            if not (format.lead and (yield from scanner.take(format.lead))):
                return
        markers = "|".join(map(re.escape, (*format.openers, *format.markers)))
        self._on_text(re.sub(markers, "", scanner.uncommitted))
        scanner.commit()

    def _rest_of_call(self, send: Sink) -> Sink:
        """Return a sink that sends the rest of a kept, broken call as deltas."""
        self._called = True
        self._answer.interrupt()
        rest = Trimmer(trim_start=False)

        def on_rest(text: str) -> None:
            if text := rest.push(text):
                send(text)

        return on_rest

    def _on_text(self, text: str) -> None:
        if text := self._answer.push(text):
            self._events.append(TextDelta(text))

    def _on_call(self, event: Event) -> None:
        self._events.append(event)
        if isinstance(event, ToolCall):
            self._called = True
            self._answer.interrupt()


class ReplyParser:
    """Turns a reply's text into events as it arrives, in constant time per character.

    `format` is "hermes", "llama3", "mistral", "granite3", "qwen3_coder", "pythonic" or
    "phi4_mini". Calls are looked for only if there are `tools`. `in_reasoning` says that the prompt
    ended within a `<think>` block. The text must include the markers, so decode it with
    `skip_special_tokens=False`.
    """

    __slots__ = ("_parser",)

    def __init__(
        self, format: str, *, tools: Iterable[Tool] = (), in_reasoning: bool = False
    ) -> None:
        calls, toolset = format_named(format), check_tools(tools)
        self._parser: Parser | None = Parser(
            calls if toolset else None,
            toolset.schemas if toolset else {},
            thinking=(THINK, MISTRAL_THINK) if format == "mistral" else (THINK,),
            wrapper=RESPONSE if format == "granite3" else None,
            in_reasoning=in_reasoning,
        )

    def push(self, text: str) -> list[Event]:
        """Take the next piece of text, and return the events that are now certain."""
        if not isinstance(text, str):
            raise TypeError(f"push takes text, not {type(text).__name__}: see TextDecoder")
        if self._parser is None:
            raise ValueError("This parser has been flushed. Make a new one for each reply")
        return self._parser.push(text)

    def flush(self) -> list[Event]:
        """Return the events for all that is held. Call it when no more text will come."""
        parser, self._parser = self._parser, None
        return parser.flush() if parser else []
