"""Phi-4-mini: `<|tool_call|>[{"name": ..., "arguments": ...}, ...]<|/tool_call|>`."""

from collections.abc import Sequence

from ct2stream.chat.calls import Calls
from ct2stream.chat.formats.base import OBJECT, Layout
from ct2stream.chat.formats.hermes import Hermes
from ct2stream.chat.scanner import Read, Scanner


class Phi4Mini(Hermes):
    opener = "<|tool_call|>"
    closer = "<|/tool_call|>"
    markers = (closer,)
    prompt_markers = ("<|tool_response|>",)
    lead = "functools["  # what vLLM's template for it asks for

    def fits(self, template: str) -> bool:
        return "<|/tool|>" in template or self.lead in template

    def read_calls(self, scanner: Scanner, calls: Calls) -> Read[None]:
        if (yield from scanner.take(self.lead)):
            yield from calls.rest_of_array()
        else:
            yield from super().read_calls(scanner, calls)

    def write(self, calls: Sequence[str]) -> str:
        return f"{self.opener}[{', '.join(calls)}]{self.closer}"

    def layout(self, template: str) -> Layout:
        return Layout(OBJECT, before=(r" \[",), between=(" ,",), after=(r" \] ", self.closer))
