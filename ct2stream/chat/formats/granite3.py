"""Granite 3: `<|tool_call|>[{"name": ..., "arguments": ...}, ...]`."""

from collections.abc import Sequence

from ct2stream.chat.calls import Calls
from ct2stream.chat.formats.base import OBJECT, Format, Layout
from ct2stream.chat.scanner import Read, Scanner


class Granite3(Format):
    opener = "<|tool_call|>"
    aliases = ("<tool_call>",)  # Granite 3.1
    markers = ("</tool_call>",)

    def fits(self, template: str) -> bool:
        return self.opener in template and "<|start_of_role|>" in template

    def read(self, scanner: Scanner, calls: Calls) -> Read[None]:
        return calls.array()

    def write(self, calls: Sequence[str]) -> str:
        return f"{self.opener}[{', '.join(calls)}]"

    def layout(self, template: str) -> Layout:
        return Layout(OBJECT, before=(r" \[",), between=(" ,",), after=(r" \]",))
