"""One request's tokens to its text and its events."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from ct2stream.chat.parser import Parser
from ct2stream.chat.response_template import ShippedParser
from ct2stream.chat.tags import MISTRAL_THINK, THINK
from ct2stream.chat.tools import Toolset
from ct2stream.events import Event, ReasoningDelta, TextDelta, ToolCall, ToolCallDelta
from ct2stream.text.boundaries import Boundary
from ct2stream.text.decoder import Cutter, UncutDecoder
from ct2stream.text.stops import StopFilter
from ct2stream.text.vocabulary import Vocabulary

# The text that plain iteration gives, and the events. None stands for that text as a TextDelta.
Output = tuple[str, Sequence[Event] | None]


class Reply(ABC):
    """`markers` are the hidden tokens that the parser must see, with their spellings."""

    def __init__(
        self,
        decoder: UncutDecoder,
        parser: Parser | ShippedParser,
        markers: Mapping[int, str],
        boundary: Boundary,
    ) -> None:
        self.stopped = False
        self.tool_calls: list[ToolCall] = []
        self._written: dict[str, tuple[str, list[str]]] = {}  # each call's name and arguments
        self._keeps_broken = False
        self._decoder = decoder
        self._stops = decoder.stops
        self._parser = parser
        self._markers = markers
        self._cutter = Cutter(boundary)
        self._kind: type[TextDelta | ReasoningDelta] = TextDelta
        self._said: dict[type, list[str]] = {TextDelta: [], ReasoningDelta: []}

    @property
    def stop_string(self) -> str | None:
        return self._stops.found

    @property
    def reasoning(self) -> str | None:
        return "".join(self._said[ReasoningDelta]) or None

    def message(self, text: str) -> dict[str, Any]:
        """The reply as OpenAI shapes it, to be appended to the history.

        With each call's arguments as they were written, a template can give back the same tokens.
        """
        answer = "".join(self._said[TextDelta]) if self._parser.reasoned else text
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
        """Return all that is held, when no more tokens will come. `cut` if the model had more."""

    def _marker(self, token_id: int) -> str:
        marker = self._markers.get(token_id, "")
        return "" if marker in (*THINK, *MISTRAL_THINK) and self._parser.answering else marker

    def _cut(self, event: Event | None) -> list[Event]:
        """Deltas wait for a boundary. Any other kind of event is one, and so is the end, None."""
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
    """The text is all that TextDecoder would give. Only the events set reasoning apart."""

    def __init__(
        self,
        decoder: UncutDecoder,
        parser: Parser | ShippedParser,
        markers: Mapping[int, str],
        boundary: Boundary,
    ) -> None:
        super().__init__(decoder, parser, markers, boundary)
        self._text = Cutter(boundary)
        self._plain = False  # whether the reply is known to have no reasoning
        self._undecided: list[str] = []
        self._early = 0

    def push(self, token_id: int) -> Output:
        characters = self._decoder.push(token_id)
        self.stopped = self._stops.found is not None
        text = self._text.push(characters, self.stopped)
        if self._plain:
            return text, None
        return text, self._events(text, characters, self._marker(token_id), self.stopped)

    def flush(self, cut: bool = False) -> Output:
        characters = self._decoder.flush()
        self.stopped = self._stops.found is not None
        text = self._text.push(characters, last=True)
        return text, None if self._plain else self._events(text, characters, "", last=True)

    def _events(self, text: str, characters: str, marker: str, last: bool) -> list[Event] | None:
        # What is held in case a stop follows came before the marker, so the parser has it early.
        if marker:
            characters += self._stops.held
        characters, early = characters[self._early :], max(self._early - len(characters), 0)
        self._early = len(self._stops.held) if marker else early
        parsed = self._parser.push(characters + marker)
        if last:
            parsed += self._parser.flush()
            self._plain = True
        if self._parser.reasoned:
            events = [cut for event in parsed for cut in self._cut(event)]
            return events + self._cut(None) if last else events
        self._undecided.append(text)
        if not (last or self._parser.answering):
            return []
        self._plain = True
        shown = "".join(self._undecided)
        return None if shown == text else [TextDelta(shown)]


class SplitReply(Reply):
    """The text is the answer alone, and stop strings are looked for only there."""

    def __init__(
        self,
        decoder: UncutDecoder,
        parser: Parser | ShippedParser,
        markers: Mapping[int, str],
        boundary: Boundary,
        stops: StopFilter,
        vocabulary: Vocabulary,
        toolset: Toolset | None,
    ) -> None:
        super().__init__(decoder, parser, markers, boundary)
        self._stops = stops
        self._vocabulary = vocabulary
        self._one_call = bool(toolset and not toolset.parallel)
        self._keeps_broken = bool(toolset and toolset.keeps_broken)

    def push(self, token_id: int) -> Output:
        if self.stopped:
            return "", None
        marker = self._marker(token_id)
        if marker:
            return self._output(self._parser.push(self._decoder.flush() + marker))
        if token_id not in self._decoder.hidden:
            return self._output(self._parser.push(self._decoder.push(token_id)))
        spelling = self._vocabulary.bytes(token_id).decode(errors="replace")
        if not spelling or not (stop := self._stops.ending_with(spelling)):
            return "", None
        self._stops.held = self._stops.held.removesuffix(stop.removesuffix(spelling))
        output = self.flush()
        self._stops.found, self.stopped = stop, True
        return output

    def flush(self, cut: bool = False) -> Output:
        if self.stopped:
            return "", None
        parsed = self._parser.push(self._decoder.flush()) + self._parser.flush(cut)
        return self._output([*parsed, None])

    def _output(self, parsed: Sequence[Event | None]) -> Output:
        events: list[Event] = []
        for event in parsed:
            second = isinstance(event, ToolCallDelta) and event.index > 0
            if second and self._one_call and self._keeps_broken:  # the first was a broken one
                self.stopped, event = True, None
            if isinstance(event, TextDelta):
                event = TextDelta(self._stops.push(event.text))
            elif self._stops.held:
                events += self._cut(TextDelta(self._stops.flush()))
            events += self._cut(event)
            if isinstance(event, ToolCall):
                self.tool_calls.append(event)
            self.stopped |= self._stops.found is not None
            self.stopped |= self._one_call and bool(self.tool_calls)
            if self.stopped:
                events += self._cut(None)
                break
        return "".join(event.text for event in events if isinstance(event, TextDelta)), events
