"""Parsing a reply with the `response_template` that its model ships, through transformers."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ct2stream.chat.calls import arguments_text, new_call_id
from ct2stream.chat.parser import Trimmer
from ct2stream.events import Event, ReasoningDelta, TextDelta, ToolCall, ToolCallDelta

_CALLS = "tool_calls"
_REASONING = ("thinking", "reasoning", "reasoning_content")


class ResponseTemplate:
    """Raises ValueError if transformers cannot read `spec`. `special` spells special tokens."""

    def __init__(self, spec: Mapping[str, Any], special: Iterable[str]) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self.with_calls = load_response_template(spec)
        self.without_calls = load_response_template(spec)
        self.has_calls = self.without_calls.fields.pop(_CALLS, None) is not None
        fields = [*self.with_calls.fields.values(), *self.without_calls.fields.values()]
        for field in fields:
            field.optional = True  # a reply can be cut off anywhere
        source = str(spec).replace("\\", "")
        self.markers = {spelling for spelling in special if spelling and spelling in source}
        for field in fields:
            self.markers.update(field.open_literals or (), field.close_literals or ())
        tags = sorted((m for m in self.markers if m.strip()), key=len, reverse=True)
        self.any_marker = re.compile("|".join(map(re.escape, tags)) or "(?!)")

    def begins_reply(self, prompt: str) -> bool:
        return self.with_calls.start_anchor_re.search(prompt) is not None


class ShippedParser:
    """Like Parser, but a call's arguments come in one piece, since they may not be JSON."""

    def __init__(
        self, template: ResponseTemplate, prompt: str, tools: Iterable[dict[str, Any]]
    ) -> None:
        self.reasoned = False
        self.answering = False
        self._template = template
        self._tools = list(tools)
        self._thought, self._answer = Trimmer(trim_start=True), Trimmer(trim_start=False)
        self._unshown = ""
        self._count = 0
        try:
            self._start(prompt)
        except Exception:  # the prompt ends with a broken call
            self._start("")

    def _start(self, prompt: str) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        spec = self._template.with_calls if self._tools else self._template.without_calls
        self._parser = ResponseParser(spec, prefix=prompt, tools=self._tools)

    def push(self, text: str) -> list[Event]:
        self._unshown += text
        try:
            return self._events(self._parser.feed(text))
        except Exception:  # transformers raises errors of several types for a broken call
            return self._recover()

    def flush(self, cut: bool = False) -> list[Event]:
        try:
            events = self._events(self._parser.finalize()[1])
        except Exception:
            events = self._recover()
        rest = self._answer.flush()
        return [*events, TextDelta(rest)] if rest else events

    def _recover(self) -> list[Event]:
        text, self._unshown = self._unshown, ""
        self._start("")
        if calls := self._template.with_calls.fields.get(_CALLS):
            for pattern in filter(None, (calls.open_re, calls.close_re)):
                # Keep what a delimiter captures, such as the tool's name: the model wrote it.
                text = pattern.sub(lambda m: "".join(f"{g} " for g in m.groups() if g), text)
        return self._text(text)

    def _text(self, text: str) -> list[Event]:
        text = self._answer.push(self._template.any_marker.sub("", text))
        self.answering |= bool(text)
        return [TextDelta(text)] if text else []

    def _events(self, regions: list[dict[str, Any]]) -> list[Event]:
        events: list[Event] = []
        unshown = self._unshown
        for region in regions:
            if region["field"] == _CALLS:
                if region["type"] == "region_close":
                    value = region["value"]
                    for call in value if isinstance(value, list) else [value]:
                        events += self._call(call.get("function", call))
                    unshown = ""
            elif region["type"] == "region_chunk":
                unshown = unshown.partition(region["text"])[2]
                if region["field"] not in _REASONING:
                    events += self._text(region["text"])
                    continue
                self.reasoned = True
                self._answer.interrupt()
                if text := self._thought.push(region["text"]):
                    events.append(ReasoningDelta(text))
        self._unshown = unshown
        return events

    def _call(self, function: Mapping[str, Any]) -> list[Event]:
        call = ToolCall(new_call_id(), str(function["name"]), dict(function.get("arguments") or {}))
        delta = ToolCallDelta(self._count, call.id, call.name, arguments_text(call.arguments))
        self._count += 1
        self._answer.interrupt()
        return [delta, call]
