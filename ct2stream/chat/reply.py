"""Turning one request's tokens into its text and its events."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ct2stream.chat.parser import MISTRAL_THINK, THINK, Parser
from ct2stream.chat.response_template import ShippedParser
from ct2stream.chat.tools import Toolset
from ct2stream.events import Event, ReasoningDelta, TextDelta, ToolCall, ToolCallDelta
from ct2stream.text.boundaries import Boundary
from ct2stream.text.decoder import Cutter, UncutDecoder
from ct2stream.text.stops import StopFilter

# The text for plain iteration, and the events. None means that the only event is that text.
Output = tuple[str, Sequence[Event] | None]


@dataclass(eq=False)
class Reply(ABC):
    """Decodes and parses one reply, and keeps what its `Result` needs."""

    decoder: UncutDecoder
    stops: StopFilter
    parser: Parser | ShippedParser
    markers: Mapping[int, str]  # the hidden tokens that the parser must still see
    boundary: Boundary
    toolset: Toolset | None = None

    def __post_init__(self) -> None:
        self.stopped = False
        self.tool_calls: list[ToolCall] = []
        self._written: dict[str, tuple[str, list[str]]] = {}  # each call's name and arguments
        self._one_call = bool(self.toolset and not self.toolset.parallel)
        self._keeps_broken = bool(self.toolset and self.toolset.keeps_broken)
        self._cutter = Cutter(self.boundary)
        self._kind: type[TextDelta | ReasoningDelta] = TextDelta
        self._said: dict[type, list[str]] = {TextDelta: [], ReasoningDelta: []}

    @property
    def stop_string(self) -> str | None:
        return self.stops.found

    @property
    def reasoning(self) -> str | None:
        return "".join(self._said[ReasoningDelta]) or None

    def message(self, text: str) -> dict[str, Any]:
        """The reply as an OpenAI message, to be appended to the history.

        Arguments keep the model's own spelling, so that a template can render the same tokens.
        """
        answer = "".join(self._said[TextDelta]) if self.parser.reasoned else text
        shaped: dict[str, Any] = {"role": "assistant", "content": answer}
        if reasoning := self.reasoning:
            shaped["reasoning_content"] = reasoning
        whole = {call.id for call in self.tool_calls}
        calls = [
            {"id": key, "type": "function", "function": {"name": name, "arguments": "".join(parts)}}
            for key, (name, parts) in self._written.items()
            if key in whole or self._keeps_broken
        ]
        return {**shaped, "tool_calls": calls} if calls else shaped

    @abstractmethod
    def push(self, token_id: int) -> Output:
        """Take one token, and return what is now ready."""

    @abstractmethod
    def flush(self, cut: bool = False) -> Output:
        """Return the held-back output at the reply's end. `cut` is true if it was cut short."""

    def _marker(self, token_id: int) -> str:
        marker = self.markers.get(token_id, "")
        return "" if marker in (*THINK, *MISTRAL_THINK) and self.parser.answering else marker

    def _cut(self, event: Event | None) -> list[Event]:
        """Hold text back until a boundary, another kind of event, or the end, which is None."""
        events = [] if type(event) is self._kind else self._delta("", last=True)
        if isinstance(event, TextDelta | ReasoningDelta):
            self._kind = type(event)
            return events + self._delta(event.text, last=False)
        if isinstance(event, ToolCallDelta):
            self._written.setdefault(event.id, (event.name, []))[1].append(event.arguments)
        return [*events, event] if event else events

    def _delta(self, text: str, last: bool) -> list[Event]:
        if not (text := self._cutter.push(text, last)):
            return []
        self._said[self._kind].append(text)
        return [self._kind(text)]


class WholeReply(Reply):
    """The text is everything that the model wrote. Only the events separate the reasoning."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._text = Cutter(self.boundary)
        self._plain = False  # whether the reply is known to have no reasoning
        self._undecided: list[str] = []  # the text so far, until that is known
        self._early = 0  # how many characters the parser got before the stop filter released them

    def push(self, token_id: int) -> Output:
        return self._output(self.decoder.push(token_id), token_id)

    def flush(self, cut: bool = False) -> Output:
        return self._output(self.decoder.flush(), None)

    def _output(self, characters: str, token_id: int | None) -> Output:
        self.stopped = self.stops.found is not None
        last = self.stopped or token_id is None
        text = self._text.push(characters, last)
        if self._plain:
            return text, None
        marker = "" if token_id is None else self._marker(token_id)
        return text, self._events(text, characters, marker, last)

    def _events(self, text: str, characters: str, marker: str, last: bool) -> list[Event] | None:
        # Text that the stop filter still holds came before the marker, so the parser needs it now.
        if marker:
            characters += self.stops.held
        characters, early = characters[self._early :], max(self._early - len(characters), 0)
        self._early = len(self.stops.held) if marker else early
        parsed = self.parser.push(characters + marker)
        if last:
            parsed += self.parser.flush()
            self._plain = True
        if self.parser.reasoned:
            events = [cut for event in parsed for cut in self._cut(event)]
            return events + self._cut(None) if last else events
        self._undecided.append(text)
        if not (last or self.parser.answering):
            return []
        self._plain = True
        shown = "".join(self._undecided)
        return None if shown == text else [TextDelta(shown)]


class SplitReply(Reply):
    """The text is the answer alone, and stop strings are looked for only there."""

    def push(self, token_id: int) -> Output:
        if self.stopped:
            return "", None
        marker = self._marker(token_id)
        if marker:
            return self._output(self.parser.push(self.decoder.flush() + marker))
        if token_id not in self.decoder.hidden:
            return self._output(self.parser.push(self.decoder.push(token_id)))
        spelling = self.decoder.vocabulary.text([token_id])
        if not (stop := self.stops.ending_with(spelling)):
            return "", None
        self.stops.held = self.stops.held.removesuffix(stop.removesuffix(spelling))
        output = self.flush()
        self.stops.found, self.stopped = stop, True
        return output

    def flush(self, cut: bool = False) -> Output:
        if self.stopped:
            return "", None
        parsed = self.parser.push(self.decoder.flush()) + self.parser.flush(cut)
        return self._output([*parsed, None])

    def _output(self, parsed: Sequence[Event | None]) -> Output:
        events: list[Event] = []
        for event in parsed:
            second = isinstance(event, ToolCallDelta) and event.index > 0
            if second and self._one_call and self._keeps_broken:  # the first call was broken
                self.stopped, event = True, None
            if isinstance(event, TextDelta):
                event = TextDelta(self.stops.push(event.text))
            elif self.stops.held:
                events += self._cut(TextDelta(self.stops.flush()))
            events += self._cut(event)
            if isinstance(event, ToolCall):
                self.tool_calls.append(event)
            self.stopped |= self.stops.found is not None
            self.stopped |= self._one_call and bool(self.tool_calls)
            if self.stopped:
                events += self._cut(None)
                break
        return "".join(event.text for event in events if isinstance(event, TextDelta)), events
