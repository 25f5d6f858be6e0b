"""Mistral: `[TOOL_CALLS]name[ARGS]{...}`, or in older models `[TOOL_CALLS]` and a JSON array."""

from ct2stream.chat.calls import TOOL_NAME, Calls
from ct2stream.chat.formats.base import ARGUMENTS, NAME, OBJECT, Format, Layout
from ct2stream.chat.scanner import Mismatch, Read, Scanner

_ID = "[A-Za-z0-9]{9}"


class Mistral(Format):
    opener = "[TOOL_CALLS]"
    markers = ("[CALL_ID]", "[ARGS]")

    def fits(self, template: str) -> bool:
        return self.opener in template

    def read(self, scanner: Scanner, calls: Calls) -> Read[None]:
        yield from scanner.spaces()
        if not (name := (yield from scanner.run(TOOL_NAME))):
            return (yield from calls.array())
        if (yield from scanner.take("[CALL_ID]")):
            yield from scanner.run(TOOL_NAME)
        if not (yield from scanner.take("[ARGS]")) and (yield from scanner.peek()) != "{":
            raise Mismatch
        yield from calls.arguments(name)

    def layout(self, template: str) -> Layout:
        if "[CALL_ID]" in template:
            return Layout((NAME, "[CALL_ID]", _ID, "[ARGS]", ARGUMENTS))
        if "[ARGS]" in template:
            return Layout((NAME, "[ARGS]", ARGUMENTS))
        call = (*OBJECT[:2], rf'( , "id" : "{_ID}")? \}}')
        return Layout(call, before=(r" \[",), between=(" ,",), after=(r" \]",))
