"""Hermes, Qwen, Granite 4 and SmolLM3: `<tool_call>{"name": ..., "arguments": ...}</tool_call>`."""

from collections.abc import Sequence

from ct2stream.chat.calls import Calls
from ct2stream.chat.formats.base import OBJECT, Format, Layout
from ct2stream.chat.scanner import Read, Scanner


class Hermes(Format):
    opener = "<tool_call>"
    closer = "</tool_call>"
    markers: tuple[str, ...] = (closer,)

    def fits(self, template: str) -> bool:
        # Qwen3-Coder and GLM put XML between the same tags.
        return self.opener in template and not ("<function=" in template or "<arg_key>" in template)

    def read(self, scanner: Scanner, calls: Calls) -> Read[None]:
        yield from scanner.spaces()
        yield from self.read_calls(scanner, calls)
        scanner.commit()
        yield from scanner.spaces()
        if not (yield from scanner.take(self.closer, or_its_start=True)):
            scanner.rewind()

    def read_calls(self, scanner: Scanner, calls: Calls) -> Read[None]:
        """Read what lies between the opener and the closer."""
        if (yield from scanner.peek()) == "[":
            yield from calls.array()
        else:
            yield from calls.object()

    def write(self, calls: Sequence[str]) -> str:
        return "\n".join(f"{self.opener}\n{call}\n{self.closer}" for call in calls)

    def layout(self, template: str) -> Layout:
        return Layout(OBJECT, after=(" ", self.closer))
